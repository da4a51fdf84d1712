"""Sums a few thousand rows in two rounds, as for the gradient of a bias."""

from __future__ import annotations

import functools

import numpy as np
import tensorflow as tf

from tfdist.engine.analysis.facts import Devices, StepOptions
from tfdist.engine.rewrites.base import Substitute
from tfdist.internals.tf_api import behind_barrier

# XLA splits longer columns by itself, and shorter ones are soon done.
_FEWEST_ROWS, _MOST_ROWS, _PARTS = 1024, 4096, 32


class ColumnSum:
    """Replaces a sum over a sequence's rows and positions, which would leave most of a GPU idle."""

    operations = "BiasAddGrad", "Sum"
    reason = "Sums over some thousands of positions take two rounds, which fill the GPU."

    def applies(self, devices: Devices, options: StepOptions, xla: bool) -> bool:
        return xla and not devices.on_cpu

    def substitute(self, operation: tf.Operation) -> Substitute | None:
        summed, shape = operation.inputs[0], operation.outputs[0].shape
        if operation.type == "Sum":
            is_leading = np.array_equal(tf.get_static_value(operation.inputs[1]), [0, 1])
        else:
            is_leading = operation.get_attr("data_format") == b"NHWC" and summed.shape.rank == 3
        is_wide = (shape.num_elements() or 0) >= 128 and summed.dtype.size <= 4
        fits = is_leading and is_wide and summed.dtype.is_floating
        return _sum(tuple(shape)) if fits else None


@functools.cache
def _sum(shape: tuple[int, ...]) -> Substitute:
    def column_sum(tensor: tf.Tensor, *_: tf.Tensor) -> tf.Tensor:
        rows, columns = tf.shape(tensor)[0] * tf.shape(tensor)[1], int(np.prod(shape))
        splits = (rows >= _FEWEST_ROWS) & (rows <= _MOST_ROWS) & (rows % _PARTS == 0)
        parts = tf.where(splits, _PARTS, 1)
        wide = tf.reshape(tf.cast(tensor, tf.float32), [parts, rows // parts, columns])
        total = tf.reduce_sum(behind_barrier(tf.reduce_sum(wide, 1)), 0)
        return tf.reshape(tf.cast(total, tensor.dtype), shape)

    return column_sum
