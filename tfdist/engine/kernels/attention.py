"""Attention and its gradients on tensors: what surrounds the programs in `programs.attention`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from tfdist.engine.kernels.building import Program

WIDEST_HEAD = 256
_TILE, _BLOCKS = 64, 1024


@dataclasses.dataclass(frozen=True)
class Attention:
    """`gain * dropout(softmax(scale * q @ k)) @ v`, over the keys that all masks allow.

    Both methods take q, k and v as [row, position, head, width], and then `factors`: the scale,
    the gain and the rate of dropout. With dropout, random words follow, as [row, head, position]
    for the queries and then the keys. Last come masks that broadcast to [row, head, query, key].

    Attributes:
        averages_empty_rows: Whether a query that may see no key gets the mean of the values, as
            from a plain softmax. Otherwise it gets zeros.
    """

    dtype: str
    width: int
    value_width: int
    drops: bool
    averages_empty_rows: bool
    rounds_float32: bool  # Whether TensorFloat-32 is allowed.

    def programs(self) -> tuple[Program, Program]:
        precision = "tf32" if self.rounds_float32 else "tf32x3"
        constants = {"WIDTH": self.width, "VALUE_WIDTH": self.value_width, "DROPS": self.drops}
        fixed = *constants.items(), ("PRECISION", precision)
        shared = *[self.dtype] * 3, "int64", *["int32"] * 4, "float32"
        forward = *shared, self.dtype, "float32"
        backward = *shared, "int32", "float32", "float32", *[self.dtype] * 4
        return (
            Program("attention.forward", forward, fixed, 4, 2, _BLOCKS),
            Program("attention.backward", backward, fixed, 4, 3, _BLOCKS),
        )

    def forward(self, *tensors: tf.Tensor) -> list[tf.Tensor]:
        """Returns the output, and the logarithm of each softmax's total for `backward`."""
        shared, _, _ = self._arguments(*tensors)
        rows, queries, heads, _ = tf.unstack(tf.shape(shared[0]), 4)
        shapes = [rows, queries, heads, self.value_width], [rows, heads, queries]
        out, log_totals = self.programs()[0].launch(shared, shapes)
        # With the axes in the output's order. XLA drops this, and the transposition back.
        log_totals = tf.transpose(log_totals, [0, 2, 1])
        return [_like(out, tensors[0], self.value_width), _like(log_totals, tensors[0])]

    def backward(
        self, gradient: tf.Tensor, out: tf.Tensor, log_totals: tf.Tensor, *tensors: tf.Tensor
    ) -> list[tf.Tensor]:
        """Returns the gradients of q, k and v."""
        shared, query_spans, is_averaged = self._arguments(*tensors)
        means = tf.reduce_sum(tf.cast(out, tf.float32) * tf.cast(gradient, tf.float32), -1)
        means = tf.math.divide_no_nan(tf.transpose(means, [0, 2, 1]), tensors[3][1])
        inputs = [*shared, query_spans, tf.transpose(log_totals, [0, 2, 1]), means, gradient]
        of_q, *others = self.programs()[1].launch(inputs, list(map(tf.shape, shared[:3])))
        of_q = tf.where(is_averaged, tf.zeros([], of_q.dtype), of_q)
        return [_like(a, b, b.shape[3]) for a, b in zip([of_q, *others], tensors, strict=False)]

    def _arguments(
        self, q: tf.Tensor, k: tf.Tensor, v: tf.Tensor, factors: tf.Tensor, *rest: tf.Tensor
    ) -> tuple[list[tf.Tensor], tf.Tensor, tf.Tensor]:
        """Those of both programs, the spans of queries, and which queries take the mean."""
        rows, _, heads, _ = tf.unstack(tf.reduce_max([tf.shape(t) for t in (q, k, v)], 0), 4)
        q, k, v = (tf.broadcast_to(t, [rows, tf.shape(t)[1], heads, t.shape[3]]) for t in (q, k, v))
        queries, keys = tf.shape(q)[1], tf.shape(k)[1]
        noise, masks = [tf.zeros([1], tf.int32)] * 2, rest[self.drops :]
        if self.drops:
            words = tf.bitcast(tf.broadcast_to(rest[0], [rows, heads, queries + keys]), tf.int32)
            noise = tf.split(words | 1, [queries, keys], 2)
        allowed, exists = _allowed(masks, queries, keys)
        is_averaged = tf.constant(False)
        if self.averages_empty_rows and masks:
            # A query of zeros weighs all keys alike.
            is_empty = ~tf.reduce_any(allowed, -1, keepdims=True)
            allowed |= is_empty & exists
            is_averaged = tf.transpose(is_empty[:, :, :queries], [0, 2, 1, 3])
            q = tf.where(is_averaged, tf.zeros([], q.dtype), q)
        bits, key_spans, query_spans = _packed(allowed)
        mask_rows, mask_heads = tf.unstack(tf.shape(allowed)[:2], 2)
        strides = tf.minimum(mask_rows - 1, 1) * mask_heads, tf.minimum(mask_heads - 1, 1)
        threshold = tf.cast(tf.cast(factors[2], tf.float64) * (2**32 - 1) - 2**31, tf.int32)
        sizes = tf.stack([rows, queries, keys, heads, *strides, threshold])
        return [q, k, v, bits, key_spans, *noise, sizes, factors], query_spans, is_averaged


def _like(tensor: tf.Tensor, model: tf.Tensor, *width: int) -> tf.Tensor:
    return tf.ensure_shape(tensor, [*model.shape[:3], *width])


def _allowed(
    masks: Sequence[tf.Tensor], queries: tf.Tensor, keys: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """All masks together, filled up to whole tiles, and which of those places exist."""
    lengths = [-(-each // _TILE) * _TILE for each in (queries, keys)]
    exists = (tf.range(lengths[0]) < queries)[:, None] & (tf.range(lengths[1]) < keys)
    allowed = exists[None, None]
    for mask in masks:
        missing = tf.where(tf.shape(mask)[2:] == 1, 0, lengths - tf.shape(mask)[2:])
        allowed &= tf.pad(mask, [[0, 0], [0, 0], [0, missing[0]], [0, missing[1]]])
    return allowed, exists


def _packed(allowed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """A mask as bits, and the spans of tiles that each tile of queries or of keys has to visit."""
    queries, keys = tf.unstack(tf.shape(allowed)[2:] // _TILE, 2)
    tiles = tf.cast(tf.reshape(allowed, [-1, queries, _TILE, keys, _TILE]), tf.int64)
    bits = tf.reduce_sum(tf.bitwise.left_shift(tiles, tf.range(_TILE, dtype=tf.int64)), -1)
    bits = tf.transpose(bits, [0, 3, 1, 2])
    is_used = tf.reduce_any(bits != 0, -1)
    return bits, _spans(is_used, axis=1), _spans(is_used, axis=2)


def _spans(is_used: tf.Tensor, axis: int) -> tf.Tensor:
    count = tf.shape(is_used)[axis]
    places = tf.expand_dims(tf.range(count)[None], 3 - axis)
    first = tf.reduce_min(tf.where(is_used, places, count), axis)
    return tf.stack([first, tf.reduce_max(tf.where(is_used, places + 1, 0), axis)], -1)
