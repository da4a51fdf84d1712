"""Ragged and sparse predictions as strings for each row, which are collected like any output."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

_STRINGS_OF_A_PART = 3  # What TensorFlow makes of one row of a sparse tensor.


def as_rows(value: tf.RaggedTensor | tf.SparseTensor) -> tf.Tensor:
    """Returns [row, string]. A ragged tensor has a part for each axis, and its values."""
    if isinstance(value, tf.SparseTensor):
        return tf.io.serialize_many_sparse(tf.sparse.reorder(value))
    lengths = [value.row_lengths(1 + axis) for axis in range(value.ragged_rank)]
    parts = [tf.RaggedTensor.from_tensor(lengths[0][:, None]), *lengths[1:], value]
    flat = (part.merge_dims(1, -1).to_sparse() for part in parts)
    return tf.concat(list(map(tf.io.serialize_many_sparse, flat)), axis=1)


def from_rows(rows: np.ndarray, spec: tf.TypeSpec) -> Any:
    """The inverse of `as_rows`, for any rows. One that is blank comes back empty."""
    rows = rows.copy()
    if (is_blank := rows[:, 0] == b"").any():
        rows[is_blank] = as_rows(_empty_row(spec)).numpy()
    with tf.device("CPU:0"):
        if isinstance(spec, tf.SparseTensorSpec):
            return tf.io.deserialize_many_sparse(rows, spec.dtype)
        dtypes = [spec.row_splits_dtype] * spec.ragged_rank + [spec.dtype]
        parts = np.split(rows, rows.shape[1] // _STRINGS_OF_A_PART, axis=1)
        *lengths, values = (
            each.values for each in map(tf.io.deserialize_many_sparse, parts, dtypes)
        )
        values = tf.reshape(values, [-1, *spec.shape[1 + spec.ragged_rank :]])
        return tf.RaggedTensor.from_nested_row_lengths(values, lengths)


def _empty_row(spec: tf.TypeSpec) -> Any:
    if isinstance(spec, tf.SparseTensorSpec):
        rank = spec.shape.rank
        return tf.SparseTensor(tf.zeros([0, rank], tf.int64), tf.zeros([0], spec.dtype), [1] * rank)
    lengths = [tf.zeros([int(not axis)], spec.row_splits_dtype) for axis in range(spec.ragged_rank)]
    return tf.RaggedTensor.from_nested_row_lengths(tf.zeros([0], spec.dtype), lengths)
