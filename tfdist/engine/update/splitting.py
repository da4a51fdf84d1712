"""Finds the tensors of an update that can be computed shard by shard, and computes them so."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import tensorflow as tf

from tfdist.engine.analysis import rules
from tfdist.engine.compiler import replaying
from tfdist.engine.reduction.bucket import as_shards
from tfdist.engine.update.pure import PureFunction, needed
from tfdist.internals import operations

_ELEMENTWISE = set(rules.ELEMENTWISE) - {"BiasAdd", "Bitcast", "Select"}  # Those align otherwise.
_KEEP_ORDER = "EnsureShape", "ExpandDims", "Reshape", "Squeeze"


class Total(NamedTuple):
    """How one number follows from a whole tensor, such as a norm from a gradient."""

    combine: Callable[[tf.Tensor], tf.Tensor]
    neutral: float
    term: Callable[[tf.Tensor], tf.Tensor] = tf.identity


_TOTALS = {
    "Sum": Total(tf.reduce_sum, 0),
    "L2Loss": Total(tf.reduce_sum, 0, lambda each: tf.square(each) / 2),
    "Max": Total(tf.reduce_max, -float("inf")),
    "All": Total(tf.reduce_min, 1),
    "Any": Total(tf.reduce_max, 0),
}


@dataclasses.dataclass
class Split:
    """What is sharded in an update. Of each such tensor, a replica has one flat run of elements.

    Attributes:
        gradients: The places of the arguments that come as shards.
        state: The numbers of the variables that are stored as shards.
        sharded: The ids of all tensors that exist only as shards.
        totals: The operations whose result takes all shards, for each exchange in turn.
    """

    function: PureFunction
    gradients: set[int]
    state: set[int]
    sharded: Collection[int]
    totals: list[list[tf.Operation]]


def split(function: PureFunction, gradients: set[int], may_store: Collection[int]) -> Split:
    """Follows `gradients`, and drops those that reach an operation which needs a whole tensor."""
    state: dict[int, frozenset[int]] = {}
    while True:
        # For each sharded tensor, the gradients that make it so.
        causes = {id(function.arguments[at]): frozenset([at]) for at in gradients}
        causes |= {id(function.before[at]): found for at, found in state.items()}
        totals, whole = [], set[int]()
        for operation in function.members:
            given = [each for each in operation.inputs if id(each) in causes]
            found = frozenset().union(*(causes[id(each)] for each in given))
            if given and _keeps_shards(operation, given):
                causes[id(operation.outputs[0])] = found
            elif operation.type in _TOTALS and operation.outputs[0].shape.num_elements() == 1:
                totals += [operation] * bool(given)
            else:
                whole |= found
        after = ((at, causes.get(id(value))) for at, value in function.after.items())
        stored = {at: found for at, found in after if found and at in may_store}
        if not whole and stored == state:
            return Split(function, gradients, set(state), causes, _in_turn(function, totals))
        gradients, state = gradients - whole, {} if whole else stored


def _keeps_shards(operation: tf.Operation, sharded: Sequence[tf.Tensor]) -> bool:
    if operation.type in _KEEP_ORDER:
        return bool(operation.outputs[0].shape.is_fully_defined())
    return operation.type in _ELEMENTWISE and all(
        each.shape.is_fully_defined() and each.shape == operation.outputs[0].shape
        for each in sharded
    )


def _in_turn(function: PureFunction, totals: Sequence[tf.Operation]) -> list[list[tf.Operation]]:
    """Totals share an exchange, unless one needs another."""
    exchanges: dict[tf.Operation, int] = {}  # How many it takes until its result is known.
    counted = set(totals)
    for operation in function.members:
        before = max((exchanges.get(each.op, 0) for each in operation.inputs), default=0)
        exchanges[operation] = before + (operation in counted)
    turns = sorted({exchanges[each] for each in totals})
    return [[each for each in totals if exchanges[each] == turn] for turn in turns]


class Shard:
    """One replica's share of an update, as it is added to the current graph.

    Attributes:
        values: The tensors so far, by the ids of those in the pure function.
    """

    def __init__(self, found: Split, number: tf.Tensor, count: int) -> None:
        self._split, self._number, self._count = found, number, count
        self.values: dict[int, tf.Tensor] = {}
        self._known: list[tf.Operation] = []

    def compute(self, wanted: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        for operation in needed(self._split.function.members, wanted, self._known):
            output = operation.outputs[0]
            if id(output) not in self._split.sharded:
                replaying.replay([operation], self.values)
            elif operation.type in _KEEP_ORDER:
                self.values[id(output)] = self.values[id(operation.inputs[0])]
            else:
                given = [self._operand(each, output.shape) for each in operation.inputs]
                self.values[id(output)] = operations.copied(operation, given).outputs[0]
        return list(map(self._value, wanted))

    def contribution(self, totals: Sequence[tf.Operation]) -> tf.Tensor:
        """This shard's part of each total."""
        parts = []
        for each, own in zip(totals, self.compute([t.inputs[0] for t in totals]), strict=True):
            total, size = _TOTALS[each.type], each.inputs[0].shape.num_elements()
            terms = total.term(own if own.dtype == tf.float64 else tf.cast(own, tf.float32))
            if (length := own.shape[0]) * self._count > size:  # The padding counts for nothing.
                is_real = tf.range(length, dtype=tf.int64) < size - self._number * length
                terms = tf.where(is_real, terms, tf.constant(total.neutral, terms.dtype))
            parts.append(tf.cast(total.combine(terms), tf.float64))
        return tf.stack(parts)

    def learn(self, totals: Sequence[tf.Operation], contributions: Sequence[tf.Tensor]) -> None:
        """Takes the `contribution` of every shard."""
        columns = tf.unstack(tf.stack(contributions, 1))
        for each, parts in zip(totals, columns, strict=True):
            (output,), total = each.outputs, _TOTALS[each.type].combine(parts)
            self.values[id(output)] = tf.reshape(tf.cast(total, output.dtype), output.shape)
        self._known += totals

    def _operand(self, tensor: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
        value = self._value(tensor)
        if id(tensor) in self._split.sharded:
            return value
        if tensor.shape.num_elements() == 1:
            return tf.reshape(value, [])
        return tf.gather(as_shards(tf.broadcast_to(value, shape), self._count), self._number)

    def _value(self, tensor: tf.Tensor) -> tf.Tensor:
        if id(tensor) not in self.values:  # A constant.
            replaying.replay([tensor.op], self.values)
        return self.values[id(tensor)]
