"""Ragged and sparse inputs, packed into one array so that they are cut and sent like any other.

Each row becomes a few strings of bytes: its values, and its indices or lengths. That needs no
padding. The model's step unpacks them, and so gets the tensors that Keras would give it.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfdist.data.examples import delivered, like, objects

# Items of all rows, and where each row's start and end.
type _Part = tuple[np.ndarray, np.ndarray]


class Packed(NamedTuple):
    """A ragged or sparse tensor as [row, part] of bytes. A subclass's `spec` tells which."""

    rows: Any


def is_composite(value: Any) -> bool:
    return isinstance(value, tf.RaggedTensor | tf.SparseTensor) or hasattr(value, "tocoo")


def packed(value: Any, shape: tf.TensorShape | None = None) -> Packed:
    """Packs a ragged tensor, a sparse one or a SciPy matrix. `shape` may leave lengths open."""
    spec, parts = _ragged(value) if isinstance(value, tf.RaggedTensor) else _sparse(value, shape)
    values, bounds = parts.pop()
    if values.dtype == object:
        sizes = np.fromiter(map(len, values), np.int64, len(values))
        parts.append((sizes, bounds))
        values, bounds = np.frombuffer(b"".join(values), np.uint8), np.r_[0, sizes.cumsum()][bounds]
    columns = [_as_bytes(*part) for part in (*parts, (values, bounds))]
    return _class_for(spec)(np.stack(columns, axis=1))


def unpacked(batch: Any) -> Any:
    """Returns a structure of tensors, with each `Packed` as the tensor that it stands for."""
    if isinstance(batch, Packed):
        spec, parts = vars(type(batch))["spec"], iter(tf.unstack(batch.rows, axis=1))
        with tf.name_scope("unpacking"):
            return (_as_ragged if isinstance(spec, tf.RaggedTensorSpec) else _as_sparse)(
                spec, parts
            )
    if isinstance(batch, Mapping):
        return {key: unpacked(item) for key, item in batch.items()}
    return like(batch, map(unpacked, batch)) if isinstance(batch, tuple) else batch


@functools.cache
def _class_for(spec: tf.TypeSpec) -> type[Packed]:
    """The class's name is part of a batch's structure, by which traces are kept."""
    return type(repr(spec), (Packed,), {"spec": spec, "__slots__": ()})


def _ragged(value: tf.RaggedTensor) -> tuple[tf.TypeSpec, list[_Part]]:
    bounds, parts = np.arange(int(value.nrows()) + 1), []
    for splits in map(np.asarray, value.nested_row_splits):
        parts.append((np.diff(splits).astype(np.int64), bounds))
        bounds = splits[bounds].astype(np.int64)
    values = delivered(np.asarray(value.flat_values))
    shape = [None] * (1 + value.ragged_rank) + list(values.shape[1:])
    spec = tf.RaggedTensorSpec(shape, values.dtype, value.ragged_rank, value.row_splits.dtype)
    return spec, [*parts, (values.ravel(), bounds * int(np.prod(values.shape[1:])))]


def _sparse(value: Any, shape: tf.TensorShape | None) -> tuple[tf.TypeSpec, list[_Part]]:
    if isinstance(value, tf.SparseTensor):
        lengths, values = np.asarray(value.dense_shape), np.asarray(value.values)
        rows, indices = np.asarray(value.indices)[:, 0], np.asarray(value.indices)[:, 1:]
        if (rows[1:] < rows[:-1]).any():
            order = np.argsort(rows, kind="stable")
            rows, indices, values = rows[order], indices[order], values[order]
        bounds = np.searchsorted(rows, np.arange(lengths[0] + 1))
    else:
        if value.ndim != 2:
            raise ValueError(
                f"A SciPy array has the shape {value.shape}. Pass a matrix, or a tf.SparseTensor."
            )
        matrix = value.tocsr()
        lengths, values, bounds = np.array(matrix.shape), matrix.data, matrix.indptr
        indices = matrix.indices[:, None]
    if not indices.shape[1]:  # A vector's rows still need something to be counted by.
        indices = np.zeros((len(indices), 1), np.int64)
    known = lengths if shape is None or shape.rank is None else shape
    values = delivered(values)
    spec = tf.SparseTensorSpec([None, *known[1:]], values.dtype)
    parts = [(indices.astype(_index_dtype(spec).as_numpy_dtype, copy=False), bounds)]
    if not spec.shape[1:].is_fully_defined():
        parts.append((np.tile(lengths[1:], (lengths[0], 1)), np.arange(lengths[0] + 1)))
    return spec, [*parts, (values, bounds)]


def _index_dtype(spec: tf.SparseTensorSpec) -> tf.DType:
    return tf.int32 if all(n is not None and n < 2**31 for n in spec.shape[1:]) else tf.int64


def _as_bytes(items: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    content, ends = items.tobytes(), (bounds.astype(np.int64) * items[:1].nbytes).tolist()
    return objects([content[start:stop] for start, stop in itertools.pairwise(ends)])


def _as_ragged(spec: tf.RaggedTensorSpec, parts: Iterator[tf.Tensor]) -> tf.RaggedTensor:
    lengths = [
        tf.cast(_items(next(parts), tf.int64), spec.row_splits_dtype)
        for _ in range(spec.ragged_rank)
    ]
    values = _values(list(parts), spec.dtype)
    values = tf.reshape(values, [-1, *spec.shape[1 + spec.ragged_rank :]])
    return tf.RaggedTensor.from_nested_row_lengths(values, lengths, validate=False)


def _as_sparse(spec: tf.SparseTensorSpec, parts: Iterator[tf.Tensor]) -> tf.SparseTensor:
    first, dtype, lengths = next(parts), _index_dtype(spec), list(spec.shape[1:])
    width = len(lengths)
    if None in lengths:
        given = tf.reshape(_items(next(parts), tf.int64), [-1, width])
        lengths = [given[0, axis] if n is None else n for axis, n in enumerate(lengths)]
    values = _values(list(parts), spec.dtype)
    ends = tf.cumsum(tf.strings.length(first) // (dtype.size * max(width, 1)))
    rows = tf.searchsorted(ends, tf.range(tf.size(values)), "right", tf.int64)
    indices = tf.reshape(tf.cast(_items(first, dtype), tf.int64), [-1, max(width, 1)])[:, :width]
    shape = [tf.shape(first, tf.int64)[0], *(tf.cast(each, tf.int64) for each in lengths)]
    return tf.SparseTensor(tf.concat([rows[:, None], indices], 1), values, tf.stack(shape))


def _values(parts: list[tf.Tensor], dtype: tf.DType) -> tf.Tensor:
    if dtype != tf.string:
        return _items(parts[0], dtype)
    sizes = _items(parts[0], tf.int64)
    return tf.strings.substr(_joined(parts[1]), tf.cumsum(sizes, exclusive=True), sizes)


def _items(part: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    signed = {tf.uint32: tf.int32, tf.uint64: tf.int64}.get(dtype)  # `decode_raw` lacks those.
    items = tf.io.decode_raw(_joined(part), signed or dtype)
    return tf.bitcast(items, dtype) if signed else items


def _joined(part: tf.Tensor) -> tf.Tensor:
    return tf.strings.reduce_join(part, axis=0)
