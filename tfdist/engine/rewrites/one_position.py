"""Keeps XLA from laying a whole model's tensors out for the sake of `x[:, 0]`."""

from __future__ import annotations

import functools

import tensorflow as tf

from tfdist.engine.analysis.facts import Devices, StepOptions
from tfdist.engine.rewrites.base import Substitute
from tfdist.internals.tf_api import behind_barrier

_MASKS = "begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask"


class OnePosition:
    """Flattens one position of a sequence, or its gradient, on the way.

    Otherwise XLA may store it with the rows last, and then every tensor that it came from.
    """

    operations = "StridedSlice", "StridedSliceGrad"
    reason = "A slice of one position keeps its tensor's order in memory."

    def applies(self, devices: Devices, options: StepOptions, xla: bool) -> bool:
        return xla and not devices.on_cpu

    def substitute(self, operation: tf.Operation) -> Substitute | None:
        is_gradient = operation.type == "StridedSliceGrad"
        whole = operation.outputs[0] if is_gradient else operation.inputs[0]
        masks = tuple(map(operation.get_attr, _MASKS))
        is_fixed = all(tf.get_static_value(each) is not None for each in operation.inputs[1:4])
        picks = whole.shape.rank == 3 and whole.dtype.is_floating and masks[-1] == 0b10
        return _sliced(is_gradient, masks) if picks and is_fixed else None


@functools.cache
def _sliced(is_gradient: bool, values: tuple[int, ...]) -> Substitute:
    masks = dict(zip(_MASKS, values, strict=True))

    def flattened(tensor: tf.Tensor) -> tf.Tensor:
        return tf.reshape(behind_barrier(tf.reshape(tensor, [-1])), tf.shape(tensor))

    def position(*inputs: tf.Tensor) -> tf.Tensor:
        return flattened(tf.strided_slice(*inputs, **masks))

    def gradient(*inputs: tf.Tensor) -> tf.Tensor:
        bounds = dict(zip(("shape", "begin", "end", "strides"), inputs, strict=False))
        return tf.raw_ops.StridedSliceGrad(dy=flattened(inputs[4]), **bounds, **masks)

    return gradient if is_gradient else position
