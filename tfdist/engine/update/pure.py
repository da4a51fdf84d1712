"""Turns a function that changes variables into one that takes and returns their values."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from tfdist.engine.analysis import effects
from tfdist.engine.compiler import replaying
from tfdist.internals import graphs, operations

type Held = dict[int, tf.Tensor]  # The value of each variable so far, by its number.


class NotPureError(Exception):
    """An operation of this type has an effect that cannot be told by values."""


def _scattering(function: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    return lambda old, places, rows: function(old, places[..., None], rows)


_WRITES: dict[str, Callable[..., tf.Tensor]] = {
    "AssignVariableOp": lambda old, new: tf.ensure_shape(new, old.shape),
    "AssignAddVariableOp": tf.add,
    "AssignSubVariableOp": tf.subtract,
    "ResourceScatterAdd": _scattering(tf.tensor_scatter_nd_add),
    "ResourceScatterSub": _scattering(tf.tensor_scatter_nd_sub),
    "ResourceScatterUpdate": _scattering(tf.tensor_scatter_nd_update),
}


@dataclasses.dataclass
class PureFunction:
    """A graph with no variables and no branches. Both sides of a branch run, and one is picked.

    Attributes:
        before: What stands for each variable's value, in the order of `handles`.
        after: The new values, by the same numbers, of the variables that may change.
    """

    members: list[tf.Operation]
    arguments: list[tf.Tensor]
    handles: list[tf.Tensor]
    before: list[tf.Tensor]
    after: Held


def as_pure(function: Any) -> PureFunction:
    """Takes a concrete function that returns nothing, and has captured only variables."""
    arguments, captured = (
        replaying.arguments_of(function),
        list(graphs.captured_variables(function)),
    )
    if len(captured) != len(function.captured_inputs):
        raise NotPureError("a look-up table")
    after: Held = {}

    def pure(*tensors: tf.Tensor) -> None:
        before = dict(enumerate(tensors[len(arguments) :]))
        held = dict(before)
        _follow(function.graph, [*tensors[: len(arguments)], *before], held)
        after.update({at: value for at, value in held.items() if value is not before[at]})

    specs = [*replaying.specs_of(arguments), *(spec for _, spec in captured)]
    twin = graphs.traced(pure, specs)
    inputs, count = replaying.arguments_of(twin), len(arguments)
    members = needed(replaying.working_operations(twin), after.values(), ())
    return PureFunction(members, inputs[:count], function.captured_inputs, inputs[count:], after)


def needed(
    members: Sequence[tf.Operation], outputs: Iterable[tf.Tensor], known: Iterable[tf.Operation]
) -> list[tf.Operation]:
    """Those of `members` that it takes to get from the results of `known` to `outputs`."""
    wanted, skipped, found = {each.op for each in outputs}, set(known), []
    for operation in reversed(members):
        if operation in wanted and operation not in skipped:
            found.append(operation)
            wanted.update(each.op for each in operation.inputs)
    return found[::-1]


def _follow(graph: Any, inputs: Sequence[Any], held: Held) -> list[Any]:
    """Copies a graph's work into the current one. A number stands for each handle."""
    values = dict(zip(map(id, graph.inputs), inputs, strict=True))
    for operation in operations.in_order(graph):
        if operation.type not in ("NoOp", "Placeholder"):
            results = _results(operation, [values[id(t)] for t in operation.inputs], held)
            values |= zip(map(id, operation.outputs), results, strict=True)
    return [values[id(each)] for each in graph.outputs]


def _results(operation: tf.Operation, given: list[Any], held: Held) -> Sequence[Any]:
    kind, bodies = operation.type, operations.bodies_of(operation)
    if effects.only_hands_on(operation):
        return given
    if kind == "ReadVariableOp":
        return [held[given[0]]]
    if kind == "ResourceGather" and not operation.get_attr("batch_dims"):
        return [tf.gather(held[given[0]], given[1])]
    if kind in _WRITES:
        held[given[0]] = _WRITES[kind](held[given[0]], *given[1:])
        return []
    if kind in effects.CALLS:
        return _follow(bodies["f"], given, held)
    if kind in ("If", "StatelessIf"):
        pick, otherwise = functools.partial(_picked, given[0]), dict(held)
        first = _follow(bodies["then_branch"], given[1:], held)
        second = _follow(bodies["else_branch"], given[1:], otherwise)
        held |= {at: pick(value, otherwise[at]) for at, value in held.items()}
        return list(map(pick, first, second))
    if operation.op_def.is_stateful or not operations.has_xla_kernel(kind):
        raise NotPureError(kind)
    return list(operations.copied(operation, given).outputs)


def _picked(condition: tf.Tensor, first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    if first is second:
        return first
    if not first.shape.is_fully_defined() or first.shape != second.shape:
        raise NotPureError("a branch whose sides differ in shape")
    return tf.where(condition, first, second)
