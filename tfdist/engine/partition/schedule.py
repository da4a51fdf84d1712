"""Puts a step's nodes into as few stages as its exchanges allow."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tfdist.engine.partition.nodes import Node, Place, Value

_EXCHANGES = Place.SUM, Place.GATHER
_MOST_ROUNDS_TO_RECOMPUTE = 8


class NotDivisibleError(Exception):
    """The step needs these operations to run on the whole batch."""


@dataclasses.dataclass(eq=False)
class Stage:
    """Nodes that run as one function on one replica."""

    nodes: list[Node] = dataclasses.field(default_factory=list)
    inputs: list[Value] = dataclasses.field(default_factory=list)
    outputs: list[Value] = dataclasses.field(default_factory=list)

    def run(self, handle: Callable[[tf.Tensor], tf.Tensor], *tensors: tf.Tensor) -> list[tf.Tensor]:
        """Adds the nodes to the current graph. `handle` translates what the trace captured."""
        values = dict(zip(self.inputs, tensors, strict=True))
        for node in self.nodes:
            inputs = (values[each] for each in node.inputs)
            outputs = node.compute(*inputs) if node.compute else [handle(node.given)]
            values |= {Value(node.stands_for or node, at): t for at, t in enumerate(outputs)}
        return [values[each] for each in self.outputs]


@dataclasses.dataclass
class Round:
    """A stage for each micro-batch, an exchange, and then a stage for the whole batch.

    Attributes:
        lead: What the first replica of each worker does then.
        follower: What the others do, which is to keep their variables the same as its.
        all_follow: Whether the first replica runs `follower` too, and `lead` has only the rest.
    """

    part: Stage = dataclasses.field(default_factory=Stage)
    sums: list[Node] = dataclasses.field(default_factory=list)
    gathers: list[Node] = dataclasses.field(default_factory=list)
    lead: Stage = dataclasses.field(default_factory=Stage)
    follower: Stage = dataclasses.field(default_factory=Stage)
    all_follow: bool = False


class Schedule:
    """The rounds of one step. Round `n` has the times `2n - 1` and `2n`. The first has no parts."""

    def __init__(self, nodes: Sequence[Node], outputs: Sequence[Value], saves_memory: bool) -> None:
        """With `saves_memory`, a later stage computes activations again, and none are kept."""
        roots = [node for node in nodes if node.must_run]
        self.nodes = needed(nodes, [*roots, *(each.node for each in outputs)])
        self._next_write: dict[Node, Node] = {}
        end = self._set_times()
        self.rounds = [Round() for _ in range(end // 2 + 1)]
        # With many rounds, computing again would take a time that grows with their square.
        self.recomputes = saves_memory and len(self.rounds) <= _MOST_ROUNDS_TO_RECOMPUTE
        for node in self.nodes:
            if node.place in _EXCHANGES:
                own = self.rounds[node.time // 2]
                (own.sums if node.place is Place.SUM else own.gathers).append(node)
        self._places = {node: place for place, node in enumerate(self.nodes)}
        self._alone: set[Node] = set()  # What only the first replica of a worker can compute.
        for node in self.nodes:
            is_alone = not node.is_shared or not self._alone.isdisjoint(node.sources)
            if is_alone and node.place not in (Place.PART, Place.SUM):
                self._alone.add(node)
        self._wanted: dict[int, dict[Value, None]] = collections.defaultdict(dict)
        for each in outputs:
            self._wanted[each.node.time][each] = None
        for number in reversed(range(len(self.rounds))):
            self._fill(self.rounds[number], 2 * number, roots)

    def stages(self) -> Iterator[Stage]:
        for each in self.rounds:
            yield from (each.part, each.lead, each.follower)

    def _set_times(self) -> int:
        """Finds the fewest rounds, and then runs each node as late as it can."""
        before: dict[Node, list[Node]] = {}
        latest_write: dict[int, Node] = {}
        readers: dict[int, list[Node]] = collections.defaultdict(list)
        for node in self.nodes:
            writers = (latest_write.get(each) for each in (*node.reads, *node.writes))
            before[node] = [*node.sources, *filter(None, writers)]
            for resource in node.reads:
                readers[resource].append(node)
            for resource in node.writes:
                for reader in readers.pop(resource, ()):
                    before[node].append(reader)
                    self._next_write.setdefault(reader, node)
                latest_write[resource] = node
            earliest = max((each.time for each in before[node]), default=0)
            node.time = earliest + (earliest % 2 != (node.place is Place.PART))
        end = max((node.time + node.time % 2 for node in self.nodes), default=0)
        latest = dict.fromkeys(self.nodes, end)
        for node in reversed(self.nodes):
            node.time = latest[node] - (latest[node] % 2 != (node.place is Place.PART))
            for each in before[node]:
                latest[each] = min(latest[each], node.time)
        return end

    def _fill(self, round_: Round, time: int, roots: list[Node]) -> None:
        """Later rounds are filled already, so it is known what they need of this one."""
        own = [node for node in roots if node.time == time]

        leads_own = {each for node in own if not node.is_shared for each in node.writes}

        def follows(node: Node) -> bool:
            is_possible = node not in self._alone or (
                (node.is_update or not node.is_pure) and node.is_shared
            )
            return (
                is_possible
                and self._can_run(node, time)
                and not (node.is_pure and leads_own.intersection(node.reads))
            )

        shared = [node for node in own if node.writes and node.is_shared]
        round_.follower = self._stage(shared, [], follows)
        for node in own:
            if node.writes and not node.is_shared:
                self._copy_writes(node, round_)

        def leads(node: Node) -> bool:
            return self._can_run(node, time) and (
                node.time == time or node not in self._alone or node.is_cheap
            )

        round_.lead = self._stage(own, list(self._wanted[time]), leads)
        if round_.follower.nodes:  # XLA may round otherwise in a program that does more.
            rest = self._stage([n for n in own if n not in shared], round_.lead.outputs, leads)
            if self._may_precede(rest, round_.follower):
                round_.lead, round_.all_follow = rest, True
        if not time:
            return

        def is_part(node: Node) -> bool:
            if node.place is not Place.PART:
                return node not in self._alone and self._can_run(node, time - 1)
            again = node.is_cheap or (self.recomputes and not node.is_small)
            return node.time == time - 1 or (again and self._can_run(node, time - 1))

        sent = [each for node in (*round_.sums, *round_.gathers) for each in node.inputs]
        checks = [node for node in roots if node.time == time - 1]
        round_.part = self._stage(checks, [*sent, *self._wanted[time - 1]], is_part)

    def _may_precede(self, stage: Stage, other: Stage) -> bool:
        """Whether `stage` only reads the variables that `other` writes, and before it does."""
        writes = (node for node in reversed(other.nodes) if node.writes)
        first = {each: self._places[node] for node in writes for each in node.writes}
        used = {each for node in other.nodes for each in (*node.reads, *node.writes)}
        return all(
            used.isdisjoint(node.writes)
            and all(self._places[node] < first[each] for each in node.reads if each in first)
            for node in stage.nodes
        )

    def _copy_writes(self, node: Node, round_: Round) -> None:
        """Where only the lead can write a replicated variable, the others get its new value."""
        for handle in node.inputs:
            if (spec := handle.node.holds_replicated) is not None:
                read = Node(
                    Place.WHOLE, _reader(spec), [handle], spec=spec, time=node.time, is_pure=False
                )
                write = Node(Place.WHOLE, _write, [handle, Value(read)], time=node.time)
                self._places[read] = len(self._places)
                self._wanted[node.time][Value(read)] = None
                round_.follower.inputs.append(Value(read))
                round_.follower.nodes += [handle.node, write]

    def _can_run(self, node: Node, time: int) -> bool:
        if node.place in _EXCHANGES or node.time > time:
            return False
        if node.time == time:
            return True
        write = self._next_write.get(node)
        return node.is_pure and (write is None or time <= write.time)

    def _stage(
        self, roots: list[Node], outputs: list[Value], runs: Callable[[Node], bool]
    ) -> Stage:
        outputs = list(dict.fromkeys(outputs))
        chosen: set[Node] = set()
        inputs: dict[Value, None] = {}
        waiting = list(roots)

        def need(value: Value) -> None:
            node = value.node
            is_argument = node.compute is None and not isinstance(node.given, tf.Tensor)
            if not is_argument and (node.compute is None or runs(node)):
                waiting.append(node)
                return
            if (
                node.operation is not None
                and node.compute
                and node.operation.outputs[value.position].dtype == tf.variant
            ):
                raise NotDivisibleError(node.operation)
            inputs[value] = None
            if not is_argument and node.place not in _EXCHANGES:
                self._wanted[node.time][value] = None

        for each in outputs:
            need(each)
        while waiting:
            if (node := waiting.pop()) not in chosen:
                chosen.add(node)
                waiting += node.follows
                for each in node.inputs:
                    need(each)
        return Stage(sorted(chosen, key=self._places.__getitem__), list(inputs), outputs)


def needed(nodes: Sequence[Node], roots: Iterable[Node]) -> list[Node]:
    """Those of `nodes` that `roots` need, in their order."""
    found = set(roots)
    for node in reversed(nodes):
        if node in found:
            found.update(node.sources)
    return [node for node in nodes if node in found]


def _reader(spec: tf.TensorSpec) -> Callable[..., Any]:
    return lambda handle: [tf.raw_ops.ReadVariableOp(resource=handle, dtype=spec.dtype)]


def _write(handle: tf.Tensor, value: tf.Tensor) -> list[tf.Tensor]:
    tf.raw_ops.AssignVariableOp(resource=handle, value=value)
    return []
