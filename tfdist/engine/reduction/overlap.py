"""Cuts a large model's backward pass into legs, so that gradients travel while it goes on."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import tensorflow as tf

from tfdist.engine.analysis import rules
from tfdist.engine.partition.nodes import Node, Place, Value
from tfdist.engine.partition.schedule import Stage
from tfdist.feeds.blocks import Tensors
from tfdist.strategies.replicas import Replicas

# A leg costs a launch, so it must send at least so many bytes. GPUs of one host have fast links.
_LEAST_BETWEEN_WORKERS, _LEAST_BETWEEN_GPUS = 2 << 20, 64 << 20
_MOST_LEGS = 8
_FREE_UNDER_XLA = {*rules.ELEMENTWISE, *rules.RANDOM, "Identity", "Reshape", "StopGradient"}


def legs(
    stage: Stage, sums: Sequence[Node], replicas: Replicas, xla: bool
) -> list[tuple[Stage, Sequence[Node]]]:
    """Stages that do the work of `stage` in turn, each with the sums whose parts it completes."""
    least = _LEAST_BETWEEN_WORKERS if replicas.workers.count > 1 else _LEAST_BETWEEN_GPUS
    count = min(sum(map(_bytes, sums)) // least, _MOST_LEGS)
    if count < 2 or not replicas.sends_aside or any(map(_cannot_leave, stage.nodes)):
        return [(stage, sums)]
    groups = _in_order_of_completion(stage, sums, count)
    return list(zip(_cut(stage, groups, _repeated(stage, xla)), groups, strict=True))


def _in_order_of_completion(stage: Stage, sums: Sequence[Node], count: int) -> list[list[Node]]:
    """At most `count` groups of similar size."""
    ready: dict[Node, int] = {}
    for place, node in enumerate(stage.nodes):
        earlier = max((ready.get(each, 0) for each in node.sources), default=0)
        ready[node] = place if node.is_heavy else earlier
    groups: list[list[Node]] = [[]]
    left = sum(map(_bytes, sums))
    enough, size = left / count, 0
    for node in sorted(sums, key=lambda node: ready[node.inputs[0].node]):
        if size >= enough and left >= enough / 2:
            groups, size = [*groups, []], 0
        groups[-1].append(node)
        size, left = size + _bytes(node), left - _bytes(node)
    return groups


def _repeated(stage: Stage, xla: bool) -> set[Node]:
    """The nodes that a later leg computes again, since keeping their outputs would cost more.

    XLA never stores what follows element by element from one other tensor, such as the pieces of
    an activation function.
    """
    repeated: set[Node] = set()
    kept: dict[Node, set[Value]] = {}  # The large tensors from which each follows.
    for node in stage.nodes:
        if node.is_cheap or node.place is not Place.PART:
            kept[node] = set()
        elif xla and node.operation and node.operation.type in _FREE_UNDER_XLA:
            large = (each for each in node.inputs if not _is_one_value_a_row(each))
            found = {origin for each in large for origin in kept.get(each.node, {each})}
            kept |= {node: found} if len(found) <= 1 else {}
        if node in kept and not node.measures:
            repeated.add(node)
    return repeated


def _cut(stage: Stage, groups: Sequence[Sequence[Node]], repeated: set[Node]) -> list[Stage]:
    members, places = set(stage.nodes), {node: at for at, node in enumerate(stage.nodes)}
    homes: dict[Node, Stage] = {}
    outlines: dict[Node, Value] = {}
    cut = [Stage(outputs=[node.inputs[0] for node in group]) for group in groups]
    sent = {each for leg in cut for each in leg.outputs}
    last_outputs = [each for each in stage.outputs if each not in sent]
    cut[-1].outputs += last_outputs
    for leg in cut:
        own, inputs, restored = set[Node](), dict[Value, None](), dict[Node, Node]()
        waiting = list(leg.outputs)
        if leg is cut[-1]:
            waiting += [Value(node) for node in stage.nodes if node.must_run and node not in homes]
        while waiting:
            value = waiting.pop()
            if (node := value.node) in own or node in restored:
                continue
            if node in members and (node in repeated or node not in homes):
                own.add(node)
                waiting += [*node.inputs, *(Value(n) for n in node.follows if n not in homes)]
                continue
            if node in members and node.measures:
                if node not in outlines:
                    outlines[node] = Value(Node(Place.PART, _outline, [value]))
                    homes[node].nodes.append(outlines[node].node)
                value = outlines[node]
                restored[node] = Node(Place.PART, _size_like(node.spec), [value], stands_for=node)
            inputs[value] = None
            if node in members and value not in homes[node].outputs:
                homes[node].outputs.append(value)
        leg.nodes = [*restored.values(), *sorted(own, key=places.__getitem__)]
        leg.inputs = list(inputs)
        homes = dict.fromkeys(own, leg) | homes
    return cut


def _outline(size: tf.Tensor) -> Tensors:
    """An empty tensor whose shape tells `size`. XLA knows shapes, but must fetch values."""
    return [tf.zeros(tf.concat([tf.reshape(size, [-1]), [0]], 0))]


def _size_like(spec: tf.TensorSpec) -> Callable[[tf.Tensor], Tensors]:
    return lambda outline: [tf.shape(outline, spec.dtype)[slice(-1) if spec.shape.rank else 0]]


def _is_one_value_a_row(value: Value) -> bool:
    shape = spec.shape if (spec := value.spec) else tf.TensorShape(None)
    return shape.rank is not None and (shape.rank < 2 or shape[-1] == 1)


def _cannot_leave(node: Node) -> bool:
    """Whether it makes the lists in which a loop or a branch keeps values for its gradient."""
    return any(t.dtype == tf.variant for t in (node.operation.outputs if node.operation else ()))


def _bytes(node: Node) -> int:
    return int(node.spec.shape.num_elements() * node.spec.dtype.size) if node.spec else 0
