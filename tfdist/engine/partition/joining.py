"""The nodes that put the micro-batches' parts of a tensor together, and that cut a whole apart."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import tensorflow as tf

from tfdist.engine.analysis.forms import Kind
from tfdist.engine.partition.builder import Builder
from tfdist.engine.partition.nodes import Node, Place, Value

type Change = Callable[[tf.Tensor], tf.Tensor]
type Lengths = Sequence[int | None]

_REDUCTIONS = {Kind.MAX: (tf.reduce_max, tf.reduce_any), Kind.MIN: (tf.reduce_min, tf.reduce_all)}


def gathered(
    builder: Builder, part: Value, like: tf.Tensor, lengths: Lengths, axis: int, layers: int
) -> Value:
    """Joins rows. They travel with their axis first, and within that their layers."""
    rank = len(lengths)

    def rows_first(each: tf.Tensor) -> tf.Tensor:
        each = _to_front(each, rank, axis)
        if layers == 1:
            return each
        return _to_front(
            tf.reshape(each, tf.concat([[layers, -1], tf.shape(each)[1:]], 0)), rank + 1, 1
        )

    def rows_back(each: tf.Tensor) -> tf.Tensor:
        if layers > 1:
            layered = _to_front(each, rank + 1, 1)
            each = tf.reshape(layered, tf.concat([[-1], tf.shape(layered)[2:]], 0))
        return (
            tf.transpose(each, [*range(1, axis + 1), 0, *range(axis + 1, rank)]) if axis else each
        )

    sent = [None, *[layers] * (layers > 1), *lengths[:axis], *lengths[axis + 1 :]]
    whole = _send(
        builder, Place.GATHER, part, tf.TensorSpec(sent, like.dtype), like, rows_first, rows_back
    )
    whole.node.sources[0].joins_rows = True
    return whole


def reduced(builder: Builder, part: Value, like: tf.Tensor, lengths: Lengths, kind: Kind) -> Value:
    """Combines parts that have no rows. Only sums of a fixed shape can be all-reduced."""
    dtype = like.dtype
    if kind in (Kind.SUM, Kind.MEAN):
        dtype = tf.int64 if dtype.is_integer else tf.float32 if dtype.size < 4 else dtype
    if kind is Kind.MEAN:
        part = builder.apply(
            Place.PART,
            lambda t, share: tf.cast(t, dtype) * tf.cast(share, dtype),
            part,
            builder.share,
        )
    if kind in (Kind.SUM, Kind.MEAN) and None not in lengths:
        return _send(builder, Place.SUM, part, tf.TensorSpec(lengths, dtype), like, _same, _same)

    def combine(stacked: tf.Tensor) -> tf.Tensor:
        if kind in _REDUCTIONS:
            return _REDUCTIONS[kind][stacked.dtype == tf.bool](stacked, 0)
        return tf.reduce_sum(stacked, 0) if kind in (Kind.SUM, Kind.MEAN) else stacked[0]

    spec = tf.TensorSpec([None, *lengths], dtype)
    return _send(builder, Place.GATHER, part, spec, like, lambda each: each[None], combine)


def cut(
    builder: Builder, whole: Value, like: tf.Tensor, axis: int, layers: int, width: int | None
) -> Value:
    """Takes a micro-batch's rows. A group takes `width` places in a layer, if that is known."""

    def own_rows(
        each: tf.Tensor, start: tf.Tensor, groups: tf.Tensor, total: tf.Tensor
    ) -> tf.Tensor:
        layer = tf.shape(each)[axis] // layers
        places = width or layer // total
        firsts = tf.range(layers) * layer + start * places
        # Unlike a slice, this has a shape that XLA knows wherever it starts.
        indices = tf.reshape(firsts[:, None] + tf.range(groups * places), [-1])
        return tf.ensure_shape(tf.gather(each, indices, axis=axis), like.shape)

    return builder.apply(
        Place.PART, own_rows, whole, builder.start, builder.groups, builder.batch_groups
    )


def from_own_start(builder: Builder, places: Value, count: Value) -> Value:
    """Counts places in flattened rows, of which a micro-batch has `count`, from its first row."""

    def shifted(each: tf.Tensor, *numbers: tf.Tensor) -> tf.Tensor:
        own, start, groups = (tf.cast(number, each.dtype) for number in numbers)
        return each - own // groups * start

    return builder.apply(Place.PART, shifted, places, count, builder.start, builder.groups)


def _send(
    builder: Builder,
    place: Place,
    part: Value,
    spec: tf.TensorSpec,
    like: tf.Tensor,
    before: Change,
    after: Change,
) -> Value:
    sent = builder.apply(Place.PART, lambda each: _as(before(each), spec), part)
    received = builder.add(
        Node(place, None, [sent], like.op, spec=spec, is_shared=place is Place.SUM)
    )
    whole = builder.apply(Place.WHOLE, lambda each: _as(after(each), like), received)
    whole.node.spec = tf.TensorSpec(like.shape, like.dtype)
    return whole


def _as(tensor: tf.Tensor, like: tf.Tensor | tf.TensorSpec) -> tf.Tensor:
    tensor = tf.cast(tensor, like.dtype)
    tensor.set_shape(like.shape)
    return tensor


def _same(tensor: tf.Tensor) -> tf.Tensor:
    return tensor


def _to_front(tensor: tf.Tensor, rank: int, axis: int) -> tf.Tensor:
    tensor = tf.ensure_shape(tensor, [None] * rank)
    return tf.transpose(tensor, [axis, *range(axis), *range(axis + 1, rank)]) if axis else tensor
