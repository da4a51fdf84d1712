"""How a divided step's sums travel, and where its optimizer's state lies."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

import keras

from tfdist.engine.partition.program import DividedProgram
from tfdist.engine.reduction.traffic import PackedRound, packed_rounds
from tfdist.engine.update.chaining import Chain
from tfdist.engine.update.sharded import NotShardedError, ShardedUpdate
from tfdist.engine.variables import ReplicaVariables


@dataclasses.dataclass
class Layout:
    """The rounds of a program, as one worker's replicas carry them out.

    Attributes:
        updates: For each round, what takes the place of its follower, if anything.
        obstacle: Why an update is not sharded.
        chain: What joins an update to the next step, where that pays.
    """

    rounds: list[PackedRound]
    updates: list[ShardedUpdate | None]
    obstacle: str | None
    chain: Chain | None

    @property
    def sharded(self) -> list[keras.Variable]:
        return [variable for each in self.updates if each for variable in each.state]


def lay_out(
    program: DividedProgram,
    variables: ReplicaVariables,
    state: Collection[keras.Variable],
    xla: bool,
    chains: bool,
) -> Layout:
    """`state` are the optimizers' variables that may be sharded."""
    schedule, updates, obstacle = program.schedule, list[ShardedUpdate | None](), None
    for each in schedule.rounds:
        update = None
        if state and any(node.is_update for node in each.follower.nodes):
            try:
                update = ShardedUpdate(schedule, each, variables, state, xla)
            except NotShardedError as error:
                obstacle = str(error)
        updates.append(update)
    scattered = {node for each in updates if each for node in each.scattered}
    rounds = packed_rounds(schedule.rounds, variables.replicas, scattered, xla)
    return Layout(rounds, updates, obstacle, Chain.of(rounds) if chains and not scattered else None)
