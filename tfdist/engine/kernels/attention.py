"""Attention and its gradients on tensors: what surrounds the programs in `programs.attention`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import tensorflow as tf

from tfdist.engine.kernels.building import Program

WIDEST_HEAD = 256
_OWN, _VISITED, _BLOCKS = 64, 64, 1024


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

    def programs(self) -> tuple[Program, ...]:
        """For the output, for the queries' gradient, and for the keys' and values'."""
        precision = "tf32" if self.rounds_float32 else "tf32x3"
        constants = {"WIDTH": self.width, "VALUE_WIDTH": self.value_width, "DROPS": self.drops}
        own = (self.dtype,)
        shared = *own * 3, "int32", "int32", "float32", "int32", "int64", "int32"
        arrays = {
            "forward": (*shared, *own, "float32"),
            "to_queries": (*shared, "float32", "float32", *own * 2),
            "to_keys": (*shared, "float32", "float32", *own * 3),
        }
        fixed = ("OWN", _OWN), *constants.items(), ("PRECISION", precision)
        # Where 168 registers do, three blocks share a multiprocessor and hide each other's loads.
        is_small = max(self.width, self.value_width) * tf.as_dtype(self.dtype).size <= 128
        programs = [Program(f"attention.{n}", a, fixed, 4, 2, _BLOCKS) for n, a in arrays.items()]
        lean = [dataclasses.replace(each, stages=1, registers=168) for each in programs[:2]]
        return (*lean, programs[2]) if is_small else tuple(programs)

    def forward(self, *tensors: tf.Tensor) -> list[tf.Tensor]:
        """Returns the output, and the logarithm of each softmax's total for `backward`."""
        shared, allowed, _ = self._arguments(*tensors)
        rows, queries, heads, _ = tf.unstack(tf.shape(shared[0]), 4)
        shapes = [rows, queries, heads, self.value_width], [rows, heads, queries]
        out, log_totals = _launch(self.programs()[0], shared, allowed, [], shapes)
        # With the axes in the output's order. XLA drops this, and the transposition back.
        log_totals = tf.transpose(log_totals, [0, 2, 1])
        return [_like(out, tensors[0], self.value_width), _like(log_totals, tensors[0])]

    def backward(
        self, gradient: tf.Tensor, out: tf.Tensor, log_totals: tf.Tensor, *tensors: tf.Tensor
    ) -> list[tf.Tensor]:
        """Returns the gradients of q, k and v."""
        shared, allowed, is_averaged = self._arguments(*tensors)
        means = tf.reduce_sum(tf.cast(out, tf.float32) * tf.cast(gradient, tf.float32), -1)
        means = tf.math.divide_no_nan(means, tensors[3][1])
        more = [*(tf.transpose(each, [0, 2, 1]) for each in (log_totals, means)), gradient]
        (_, to_queries, to_keys), shapes = self.programs(), list(map(tf.shape, shared[:3]))
        (of_q,) = _launch(to_queries, shared, allowed, more, shapes[:1])
        of_q = tf.where(is_averaged, tf.zeros([], of_q.dtype), of_q)
        others = _launch(to_keys, shared, tf.transpose(allowed, [0, 1, 3, 2]), more, shapes[1:])
        return [_like(a, b, b.shape[3]) for a, b in zip([of_q, *others], tensors, strict=False)]

    def _arguments(
        self, q: tf.Tensor, k: tf.Tensor, v: tf.Tensor, factors: tf.Tensor, *rest: tf.Tensor
    ) -> tuple[list[tf.Tensor], tf.Tensor, tf.Tensor]:
        """Those that all programs take first, the whole mask, and which queries take the mean."""
        rows, _, heads, _ = tf.unstack(tf.reduce_max([tf.shape(t) for t in (q, k, v)], 0), 4)
        q, k, v = (tf.broadcast_to(t, [rows, tf.shape(t)[1], heads, t.shape[3]]) for t in (q, k, v))
        queries, keys = tf.shape(q)[1], tf.shape(k)[1]
        noise, masks = [tf.zeros([1], tf.int32)] * 2, rest[self.drops :]
        if self.drops:
            words = tf.bitcast(tf.broadcast_to(rest[0], [rows, heads, queries + keys]), tf.int32)
            noise = tf.split(words | 1, [queries, keys], 2)
        # From ranges, since XLA would spend seconds on packing a constant while it compiles.
        everything = (tf.range(queries)[None, None, :, None] + tf.range(keys)) >= 0
        allowed = functools.reduce(tf.logical_and, masks, everything)
        is_averaged = tf.constant(False)
        if self.averages_empty_rows and masks:
            # A query of zeros weighs all keys alike.
            is_empty = ~tf.reduce_any(allowed, -1, keepdims=True)
            allowed, is_averaged = allowed | is_empty, tf.transpose(is_empty, [0, 2, 1, 3])
            q = tf.where(is_averaged, tf.zeros([], q.dtype), q)
        return [q, k, v, *noise, factors], allowed, is_averaged


def _like(tensor: tf.Tensor, model: tf.Tensor, *width: int) -> tf.Tensor:
    return tf.ensure_shape(tensor, [*model.shape[:3], *width])


def _launch(
    program: Program,
    shared: Sequence[tf.Tensor],
    allowed: tf.Tensor,
    more: Sequence[tf.Tensor],
    shapes: Sequence[Sequence[tf.Tensor | int]],
) -> list[tf.Tensor]:
    """`allowed` is [row, head, a block's own position, a visited one]."""
    mask_rows, mask_heads, length, other_length = tf.unstack(tf.shape(allowed), 4)
    rows, _, heads, _ = tf.unstack(tf.shape(shared[0]), 4)
    strides = tf.minimum(mask_rows - 1, 1) * mask_heads, tf.minimum(mask_heads - 1, 1)
    threshold = tf.cast(tf.cast(shared[-1][2], tf.float64) * (2**32 - 1) - 2**31, tf.int32)
    sizes = tf.stack([rows, heads, length, other_length, *strides, threshold])
    return program.launch([*shared, sizes, *_packed(allowed), *more], shapes)


def _packed(allowed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """A mask as bits, and the span of visits that each block has to make.

    A span says where the visits begin, where a run of tiles without any gap in the mask begins
    and ends, and where the visits end.
    """
    length, other_length = tf.unstack(tf.shape(allowed)[2:], 2)
    blocks, visits = -(-length // _OWN), -(-other_length // _VISITED)
    missing = [[0, 0], [0, 0], [0, blocks * _OWN - length], [0, visits * _VISITED - other_length]]
    filled = tf.pad(allowed, missing)
    tiles = tf.cast(tf.reshape(filled, [-1, blocks, _OWN, visits, _VISITED]), tf.int64)
    bits = tf.reduce_sum(tf.bitwise.left_shift(tiles, tf.range(_VISITED, dtype=tf.int64)), -1)
    is_used, is_full = tf.reduce_any(bits != 0, 2), tf.reduce_all(bits == -1, 2)
    places = tf.range(visits)

    def first(condition: tf.Tensor) -> tf.Tensor:
        return tf.reduce_min(tf.where(condition, places, visits), -1, keepdims=True)

    last = tf.reduce_max(tf.where(is_used, places + 1, 0), -1, keepdims=True)
    first_full = first(is_full)
    spans = first(is_used), first_full, first(~is_full & (places > first_full)), last
    return tf.transpose(bits, [0, 3, 1, 2]), tf.stack(spans, -1)
