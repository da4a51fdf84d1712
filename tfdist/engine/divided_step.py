"""A step that runs a batch as micro-batches, round by round."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfdist.engine.analysis.effects import acts_outside
from tfdist.engine.compiler.stages import StageRunner
from tfdist.engine.layout import Layout
from tfdist.engine.partition.nodes import Node, Place, Value
from tfdist.engine.partition.program import DividedProgram
from tfdist.engine.reduction import reducer
from tfdist.engine.reduction.bucket import Bucket
from tfdist.engine.reduction.traffic import PackedRound, PackedStage
from tfdist.engine.step import MicroBatch, Work
from tfdist.engine.update.sharded import ShardedUpdate
from tfdist.feeds.blocks import Tensors


class DividedStep:
    """Has each replica run its micro-batches' stages, and the reducer carry out the exchanges."""

    def __init__(
        self,
        program: DividedProgram,
        layout: Layout,
        run: StageRunner,
        dtypes: Sequence[tf.DType],
        is_chief: bool,
    ) -> None:
        self._rounds, self._updates, self._run = layout.rounds, layout.updates, run
        self.returns_rows, self._outputs = program.returns_rows, program.outputs
        self._dtypes, self._is_chief = list(dtypes), is_chief
        self._chain = layout.chain
        self._postponed: dict[int, Tensors] = {}  # The arguments of each replica's last update.

    def __call__(self, work: Work) -> Tensors:
        state = _State(work)
        for each, update in zip(self._rounds, self._updates, strict=True):
            self._run_parts(each, state)
            self._run_wholes(each, update, state)
        if not self.output_dtypes(bool(work.micro_batches)):
            return []
        if not self.returns_rows:
            return [state.find(each, 0) for each in self._outputs]
        return work.variables.replicas.predictions(
            [[own[each] for each in self._outputs] for own in state.parts]
        )

    def output_dtypes(self, has_rows: bool) -> list[tf.DType]:
        return self._dtypes if (has_rows if self.returns_rows else self._is_chief) else []

    def rehearse(self, work: Work) -> Tensors:
        state = _State(work)
        for each in self._rounds:
            nodes = (node for leg in each.legs for node in leg.stage.nodes)
            if any(node.operation and acts_outside(node.operation) for node in nodes):
                break  # Its made-up rows must not reach the user's code.
            self._run_parts(each, state)
            if each.lead.stage.nodes or any(leg.sent for leg in each.legs):
                break
        return tf.nest.flatten([list(own.values()) for own in (*state.parts, *state.wholes)])

    def end_call(self) -> None:
        """Does nothing, since the replicas never differ."""

    def _run_parts(self, round_: PackedRound, state: _State) -> None:
        """Replicas run side by side, and each takes its micro-batches in turn."""
        work, replicas = state.work, state.work.variables.replicas
        sums: dict[int, dict[Bucket[Node], tf.Tensor]] = collections.defaultdict(dict)
        previous: dict[int, Tensors] = collections.defaultdict(list)
        for m, own in zip(work.micro_batches, state.parts, strict=True):
            total, kept = sums[m.replica], []
            for leg in round_.legs:
                with (
                    tf.device(replicas.devices[m.replica]),
                    tf.control_dependencies(previous[m.replica]),
                ):
                    results = self._stage(leg, state, m.replica, own)
                    kept, parts = results[: len(leg.outputs)], results[len(leg.outputs) :]
                    own |= zip(leg.outputs, kept, strict=True)
                    # Adding before the next micro-batch starts keeps only one result in memory.
                    for bucket, part in zip(
                        leg.sent, replicas.counted(m.share, parts), strict=True
                    ):
                        total[bucket] = total[bucket] + part if bucket in total else part
                previous[m.replica] = [*(total[each] for each in leg.sent), *kept]
        for leg in round_.legs:
            packed: dict[Bucket[Node], Tensors] = {bucket: [] for bucket in leg.sent}
            for (replica, device), bucket in itertools.product(enumerate(replicas.devices), packed):
                with tf.device(device):
                    total = sums[replica]
                    packed[bucket].append(total[bucket] if total else bucket.zeros())
            for bucket, terms in reducer.reduce(replicas, packed).items():
                for own, each in zip(state.wholes, terms, strict=True):
                    own[bucket] = each
        slices = [[own[node.inputs[0]] for node in round_.gathers] for own in state.parts]
        joined = replicas.gather_each(slices, [node.spec for node in round_.gathers])
        state.wholes[0] |= zip(map(Value, round_.gathers), joined, strict=True)

    def _run_wholes(self, round_: PackedRound, update: ShardedUpdate | None, state: _State) -> None:
        lead, follower, replicas = round_.lead, round_.follower, range(len(state.wholes))
        state.wholes[0] |= zip(lead.outputs, self._stage(lead, state, 0, {}), strict=True)
        given = [state.arguments(follower, replica, {}) for replica in replicas]
        if update:
            update(self._run, follower, given)
        elif state.work.is_followed and self._chain and self._chain.update is follower:
            self._postponed = dict(enumerate(given))
        else:
            for replica in replicas[not round_.all_follow :]:
                self._stage(follower, state, replica, {})

    def _stage(
        self, stage: PackedStage, state: _State, replica: int, own: dict[Any, tf.Tensor]
    ) -> Tensors:
        arguments = state.arguments(stage, replica, own)
        if self._chain and self._chain.leg is stage and replica in self._postponed:
            arguments = [*self._postponed.pop(replica), *arguments]
            return self._run(self._chain, state.work.variables, replica, arguments)
        if not stage.stage.nodes and not stage.sent:
            return stage.run(lambda handle: handle, *arguments)
        return self._run(stage.run, state.work.variables, replica, arguments)


class _State:
    """The tensors that the stages of one step have left so far."""

    def __init__(self, work: Work) -> None:
        self.work = work
        self.parts = list(map(_given, work.micro_batches))
        self.wholes: list[dict[Any, Any]] = [
            {"batch rows": rows, "factors": factors, "batch key": work.key}
            for rows, factors in zip(work.rows, work.factors, strict=True)
        ]

    def arguments(self, stage: PackedStage, replica: int, own: dict[Any, tf.Tensor]) -> Tensors:
        """`own` has what belongs to the micro-batch, if the stage is for one."""
        given = [
            own[each if each.node.given is None else each.node.given]
            if each.node.place is Place.PART
            else self.find(each, replica)
            for each in stage.inputs
        ]
        return [*given, *(term for each in stage.received for term in self.wholes[replica][each])]

    def find(self, value: Value, replica: int) -> tf.Tensor:
        """A replica's own copy of a whole tensor, or else the first replica's."""
        name = value if value.node.given is None else value.node.given
        return self.wholes[replica if name in self.wholes[replica] else 0][name]


def _given(m: MicroBatch) -> dict[Any, tf.Tensor]:
    return {"key": m.key, "share": m.share, "start": m.start, **dict(enumerate(m.data))}
