"""The nodes that give the shape of a whole tensor, where only its parts exist."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from tfdist.engine.analysis.axes import RowAxes
from tfdist.engine.analysis.forms import Form
from tfdist.engine.analysis.sizes import FEW
from tfdist.engine.partition.builder import Builder
from tfdist.engine.partition.nodes import Place, Value


def measured(builder: Builder, value: Value, output: tf.Tensor) -> Value:
    """Does to `value` what gave `output`, such as taking the shape."""
    function = {"Size": tf.size, "Rank": lambda t, _: tf.rank(t)}.get(output.op.type, tf.shape)
    size = builder.cheap(value.node.place, lambda each: function(each, output.dtype), value)
    size.node.measures, size.node.spec = True, tf.TensorSpec(output.shape, output.dtype)
    return size


def by_formula(builder: Builder, axes: RowAxes, output: tf.Tensor, form: Form) -> Value | None:
    """For lengths that the number of rows fixes. No tensor need be computed to measure those."""
    few, many = form.sizes[FEW].value, form.value
    if many is None or not np.all((few == many) | axes.sizer.is_proportional(few, many)):
        return None
    fixed, for_each_group = many * (few == many), many * (few != many) // axes.groups
    if not for_each_group.any():
        return builder.cheap(Place.WHOLE, lambda: tf.constant(fixed, output.dtype))

    def formula(groups: tf.Tensor) -> tf.Tensor:
        base, slope = (tf.constant(each, output.dtype) for each in (fixed, for_each_group))
        return base + slope * tf.cast(groups, output.dtype)

    return builder.cheap(Place.WHOLE, formula, builder.batch_groups)


def scaled_up(builder: Builder, own: Value, follows_rows: np.ndarray | bool) -> Value:
    """The whole's size, as a micro-batch works it out from that of its `own` part."""

    def scaled(size: tf.Tensor, groups: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
        whole = size // tf.cast(groups, size.dtype) * tf.cast(total, size.dtype)
        return tf.where(follows_rows, whole, size)

    return builder.cheap(Place.PART, scaled, own, builder.groups, builder.batch_groups)
