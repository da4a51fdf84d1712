"""Speeds up a head with thousands of classes: its three products, and the loss between them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import tensorflow as tf

from tfdist.engine.fusions.base import Match, row_wise_call
from tfdist.engine.fusions.patterns import other_input, readers
from tfdist.engine.fusions.twin import Replacement

_FEWEST_CLASSES, _TILE = 4096, 128
_KEEP_CLASSES = "AddV2", "BiasAdd", "Cast", "Identity", "Reshape"


class ManyClasses:
    """Replaces sparse cross-entropy by formulas that XLA fuses, and fills the classes up to tiles.

    Where float32 may round as TensorFloat-32 does, the products take float16. That has as many
    digits and is twice as fast, and a power of two brings each factor into its range.
    """

    work, anchor = "cross-entropy", "SparseSoftmaxCrossEntropyWithLogits"

    def match(self, anchor: tf.Operation, live: Collection[tf.Operation]) -> Match | None:
        source = anchor.inputs[0].op
        while source.type in _KEEP_CLASSES:
            source = source.inputs[0].op
        if source.type != "MatMul" or source.get_attr("transpose_a"):
            return None
        table, axis = source.inputs[1], int(not source.get_attr("transpose_b"))
        known = table.shape.is_fully_defined() and table.dtype.size <= 4
        if not known or table.shape[axis] < _FEWEST_CLASSES:
            return None
        loss = functools.partial(row_wise_call, _cross_entropy, like=[0, 0])
        replacements = [
            Replacement(anchor.inputs, anchor.outputs, lambda *given: loss(given)),
            _product(source, (None, axis), (None, table.shape[axis])),
            *_gradients(anchor.outputs[1], source, axis, live),
        ]
        return Match(replacements)


def _cross_entropy(logits: tf.Tensor, labels: tf.Tensor) -> list[tf.Tensor]:
    """The losses and their gradients. A label out of range gives NaN, as on any GPU."""
    wide, classes = tf.cast(logits, tf.float32), tf.shape(logits, labels.dtype)[1]
    is_label = tf.range(classes) == labels[:, None]
    shifted = wide - tf.reduce_max(wide, 1, keepdims=True)
    total = tf.where((labels >= 0) & (labels < classes), tf.reduce_sum(tf.exp(shifted), 1), np.nan)
    losses = tf.math.log(total) - tf.reduce_sum(tf.where(is_label, shifted, 0.0), 1)
    gradients = tf.exp(shifted) * (1 / total)[:, None] - tf.cast(is_label, tf.float32)
    return [tf.cast(each, logits.dtype) for each in (losses, gradients)]


def _gradients(
    of_losses: tf.Tensor, forward: tf.Operation, axis: int, live: Collection[tf.Operation]
) -> Iterator[Replacement]:
    """The products that take the logits' gradient, unless more than this loss adds to it."""
    x, table = forward.inputs
    for scaling in (each for each in readers(of_losses, live) if each.type == "Mul"):
        weights, waiting = other_input(scaling, of_losses), list(scaling.outputs)
        while waiting:
            for user in readers(gradient := waiting.pop(), live):
                if user.type in ("Cast", "Reshape") or _sums_nothing(user):
                    waiting += user.outputs
                elif user.type == "MatMul":
                    partner = other_input(user, gradient)
                    axes = [1 if t is gradient else None if t is x else axis for t in user.inputs]
                    if partner is x or partner is table:
                        shape = table.shape if partner is x else (None, table.shape[1 - axis])
                        yield _product(user, axes, shape, (gradient, weights))


def _sums_nothing(operation: tf.Operation) -> bool:
    """Whether it is the gradient of an addition, for a term that has the logits' shape."""
    users = operation.outputs[0].consumers() if operation.type == "Sum" else ()
    shapes = [operation.inputs[0].shape, *(each.outputs[0].shape for each in users)]
    return len(shapes) == 2 and shapes[0].rank and shapes[0].as_list() == shapes[1].as_list()


def _product(
    operation: tf.Operation,
    axes: Sequence[int | None],
    shape: Sequence[int | None],
    bounded: tuple[tf.Tensor, ...] = (),
) -> Replacement:
    """`bounded` has an input, and a far smaller tensor whose largest number bounds its numbers."""
    halves = tf.config.experimental.tensor_float_32_execution_enabled()
    turned = operation.get_attr("transpose_a"), operation.get_attr("transpose_b")
    bounds = [bounded[1] if bounded and t is bounded[0] else t for t in operation.inputs]
    product = _WideProduct(turned, tuple(axes), tuple(shape), halves)

    def multiplied(*given: tf.Tensor) -> list[tf.Tensor]:
        return row_wise_call(product.apply, given, like=[0])

    return Replacement([*operation.inputs, *bounds], operation.outputs, multiplied)


@dataclasses.dataclass(frozen=True)
class _WideProduct:
    """A matrix product in which each factor may have an axis of classes."""

    turned: tuple[bool, bool]
    axes: tuple[int | None, ...]
    shape: tuple[int | None, ...]  # Of the result.
    halves: bool

    def apply(self, a: tf.Tensor, b: tf.Tensor, *bounds: tf.Tensor) -> list[tf.Tensor]:
        factors, unit = [], tf.ones([], a.dtype)
        for factor, axis, bound in zip((a, b), self.axes, bounds, strict=True):
            if self.halves and a.dtype == tf.float32:
                own = _power_of_two_below(tf.cast(tf.reduce_max(tf.abs(bound)), tf.float32) / 2**14)
                factor, unit = tf.cast(factor * (1 / own), tf.float16), unit * own
            missing = [-tf.shape(factor)[at] % _TILE if at == axis else 0 for at in range(2)]
            factors.append(tf.pad(factor, [[0, each] for each in missing]))
        x, y = factors
        adj_x, adj_y = self.turned
        result = tf.raw_ops.BatchMatMulV3(x=x, y=y, Tout=a.dtype, adj_x=adj_x, adj_y=adj_y)
        return [tf.ensure_shape(result[: self.shape[0], : self.shape[1]] * unit, self.shape)]


def _power_of_two_below(number: tf.Tensor) -> tf.Tensor:
    exponent = tf.bitcast(tf.maximum(number, 1e-30), tf.int32) & 0x7F800000
    return tf.bitcast(exponent, tf.float32)
