"""Keeps XLA from laying a whole model's tensors out for the sake of one sum over the rows."""

from __future__ import annotations

import functools

import tensorflow as tf

from tfdist.engine.analysis.facts import Devices, StepOptions
from tfdist.engine.rewrites.base import Substitute
from tfdist.internals.tf_api import behind_barrier


class RowSum:
    """Flattens sequences before their rows are summed, as for a position embedding's gradient.

    From 32 rows on, XLA would store them with the rows last, and all tensors that led to them.
    """

    operations = ("Sum",)
    reason = "A sum over the rows leaves the order of other tensors in memory alone."

    def applies(self, devices: Devices, options: StepOptions, xla: bool) -> bool:
        return xla and not devices.on_cpu

    def substitute(self, operation: tf.Operation) -> Substitute | None:
        shape, (total,) = operation.inputs[0].shape, operation.outputs
        if shape.rank != 3 or not total.dtype.is_floating or not shape[1:].is_fully_defined():
            return None
        # In a gradient, only the reshaping that follows tells which axes are summed.
        results = [total, *(e.outputs[0] for e in total.consumers() if e.type == "Reshape")]
        is_row = any(each.shape.num_elements() == shape[1:].num_elements() for each in results)
        return _sum(operation.get_attr("keep_dims")) if is_row and 1 not in shape[1:] else None


@functools.cache
def _sum(keepdims: bool) -> Substitute:
    def row_sum(tensor: tf.Tensor, axes: tf.Tensor) -> tf.Tensor:
        flat = behind_barrier(tf.reshape(tensor, [-1]))
        return tf.reduce_sum(tf.reshape(flat, tf.shape(tensor)), axes, keepdims)

    return row_sum
