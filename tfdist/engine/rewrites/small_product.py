"""Computes a small matrix product as a sum of products."""

from __future__ import annotations

import functools
import math

import tensorflow as tf

from tfdist.engine.analysis.facts import Devices, StepOptions
from tfdist.engine.rewrites.base import Substitute

# In a product. Tensor cores soon win, unless one side is too short to fill their tiles.
_MOST_MULTIPLICATIONS, _MOST_IF_THIN, _THIN = 1 << 19, 1 << 21, 16


class SmallProduct:
    """Replaces a small `MatMul`, which XLA would tune for a GPU for seconds, and to no gain."""

    operations = ("MatMul",)
    reason = "Small matrix products become sums of products, which XLA need not tune."

    def applies(self, devices: Devices, options: StepOptions, xla: bool) -> bool:
        return xla and not devices.on_cpu

    def substitute(self, operation: tf.Operation) -> Substitute | None:
        turned = operation.get_attr("transpose_a"), operation.get_attr("transpose_b")
        a, b = (each.shape.with_rank(2).as_list() for each in operation.inputs)
        least = math.prod(side or 1 for side in (*a, b[0 if turned[1] else 1]))
        small = least <= _MOST_IF_THIN and operation.outputs[0].dtype == tf.float32
        return _product(*turned) if small else None


@functools.cache
def _product(transpose_a: bool, transpose_b: bool) -> Substitute:
    def product(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
        a, b = tf.transpose(a) if transpose_a else a, tf.transpose(b) if transpose_b else b
        # XLA knows the number of rows when it compiles, and keeps only one branch.
        rows, (inner, columns) = tf.shape(a, tf.int64)[0], tf.unstack(tf.shape(b, tf.int64), 2)
        thin = tf.minimum(tf.minimum(rows, inner), columns) <= _THIN
        count = rows * inner * columns
        return tf.cond(
            (count <= _MOST_MULTIPLICATIONS) | (thin & (count <= _MOST_IF_THIN)),
            lambda: tf.reduce_sum(a[:, :, None] * b, axis=1),
            lambda: tf.matmul(a, b),
        )

    return product
