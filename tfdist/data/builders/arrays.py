"""Arrays in memory, or mapped from disk, as a source."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tfdist.data import examples as bulk
from tfdist.data import frames
from tfdist.data.buffers import aligned_empty, copy_of, fill
from tfdist.data.composites import Packed, is_composite, packed
from tfdist.data.digits import as_matrix
from tfdist.data.permutation import Indices
from tfdist.data.pipeline import Pipeline
from tfdist.data.source import Columns, Draws, Source, stamp_of


def from_arrays(
    arrays: Any,
    batch_size: int,
    *,
    groups: int | ArrayLike | None = None,
    shuffle: bool = True,
    seed: int | None = None,
) -> Pipeline:
    """Makes a pipeline of arrays that are in memory or mapped from disk. They are not copied.

    Args:
        arrays: `x`, `(x, y)` or `(x, y, sample_weight)`, with equally many rows. Each may be a
            tuple or dict of arrays. For `padded`, an array may be a list of lists of any lengths,
            or a ragged tensor.
        batch_size: The number of rows in a step, over all replicas together.
        groups: Rows that must stay together and in order. Pass a run length, or an id for each row.
        shuffle: Whether each epoch has a new order.
        seed: Selects the orders. By default it follows `keras.utils.set_random_seed`.

    Returns:
        A pipeline whose batches have the structure of `arrays`.
    """
    source = ArraySource(as_arrays(arrays, "arrays", irregular=_as_sequences))
    return Pipeline(source, batch_size, groups=groups, shuffle=shuffle, seed=seed)


class ArraySource(Source):
    """A source whose rows are those of arrays, in memory or mapped from disk."""

    in_memory = True

    def __init__(self, arrays: Any, more_columns: Columns | None = None) -> None:
        self._arrays, self._more_columns = arrays, more_columns or {}
        self.num_rows = len(bulk.present(arrays)[0])

    def load(self, rows: Indices, draws: Draws) -> Any:
        return bulk.each_leaf(lambda array: _take(array, rows), self._arrays)

    def stamp(self) -> object:
        return stamp_of(bulk.present(self._arrays))

    def columns(self) -> Columns:
        y = self._arrays[1] if isinstance(self._arrays, tuple) and len(self._arrays) > 1 else None
        return self._more_columns | ({"label": lambda: y} if isinstance(y, np.ndarray) else {})


def _take(array: np.ndarray, rows: Indices) -> np.ndarray:
    taken = aligned_empty((len(rows), *array.shape[1:]), bulk.delivered_dtype(array))

    def write(part: slice) -> None:
        # `take` is faster than indexing, but first copies all of an array that is not contiguous.
        if array.dtype == taken.dtype and not array.dtype.hasobject and array.flags.c_contiguous:
            array.take(rows[part], 0, taken[part], "clip")
        else:
            taken[part] = array[rows[part]]

    return fill(taken, write)


def as_arrays(
    structure: Any,
    *names: str,
    is_batch: bool = False,
    copy: bool = False,
    irregular: Callable[[Any, str], Any] | None = None,
) -> Any:
    """Returns `structure` with NumPy arrays as leaves, once they are seen to have equal rows.

    `names` are for errors: one for the whole structure, or one for each of its items. With
    `is_batch` the arrays are not cut into rows, so they may be empty or differ in length.
    `irregular` converts a value that is ragged or sparse; by default, as `as_keras_input` does.
    """
    lengths: dict[str, int] = {}

    def convert(value: Any, name: str) -> Any:
        if not isinstance(value, np.ndarray | tf.Tensor):
            if value is None:
                return None
            if isinstance(value, Mapping):
                return {key: convert(item, f"{name}[{key!r}]") for key, item in value.items()}
            if bulk.is_nested(value):
                items = [convert(item, f"{name}[{index}]") for index, item in enumerate(value)]
                return bulk.like(value, items)
            if frames.is_frame(value):
                if frames.is_mixed(value):
                    return convert(frames.as_dict(value, name), name)
                value = frames.as_array(value, name)
        if (array := _as_array(value, name)) is None:
            converted = (irregular or as_keras_input)(value, name)
            lengths[name] = len(bulk.present(converted)[0])
            return converted
        lengths[name] = len(array)
        return copy_of(array) if copy else array

    if len(names) == 1:
        arrays = convert(structure, names[0])
    else:
        arrays = tuple(map(convert, structure, names))
    found = ", ".join(f"{name} has {length} rows" for name, length in lengths.items())
    if len(set(lengths.values())) > 1 and not is_batch:
        raise ValueError(
            f"The arrays are of unequal length: {found}. "
            "Give each array one row for each example, along its first axis."
        )
    if not lengths or not (is_batch or any(lengths.values())):
        raise ValueError(
            f"The data is empty: {found or f'{names[0]} holds no array'}. Pass at least one row."
        )
    return arrays


def as_keras_input(value: Any, name: str) -> Packed:
    if not is_composite(value):
        raise ValueError(
            f"{name} has rows of different shapes. Pad them to one shape, or pass "
            "tfdist.data.from_arrays(...).padded(), which pads each batch."
        )
    return packed(value)


def _as_sequences(value: Any, name: str) -> np.ndarray:
    if isinstance(value, tf.RaggedTensor) and value.ragged_rank == 1:
        return bulk.ragged_column(value)
    if is_composite(value):
        raise TypeError(
            f"{name} is a {type(value).__name__}, which a pipeline cannot hold. Pass it to `fit` "
            "as it is, or pass a dense array, or a ragged one with a single ragged axis."
        )
    try:
        rows = [np.asarray(row) for row in value]
        items = _as_array(np.concatenate([row for row in rows if len(row)] or rows), name)
    except (TypeError, ValueError):
        items = None
    if items is None:
        raise ValueError(
            f"{name} has rows that differ in more than their length. Give each row as a sequence "
            "whose items all have one shape and type."
        )
    return bulk.cut_into_rows(bulk.delivered(items), np.array(list(map(len, rows))))


def _as_array(value: Any, name: str) -> np.ndarray | None:
    """Returns None for a value that is ragged or sparse."""
    kind = type(value).__name__
    if is_composite(value):
        return None
    try:
        array = np.asarray(value)
    except ValueError:
        return None
    if array.ndim == 0:
        raise TypeError(
            f"{name} is a single {kind}, not an array. Pass an array with a row for each example."
        )
    if array.dtype == object and not all(isinstance(item, str | bytes) for item in array.flat):
        if all(isinstance(item, int | float | np.number | np.bool_) for item in array.flat):
            columns = enumerate(array.reshape(len(array), -1).T)
            named = {f"{name}[:, {at}]": np.array(column.tolist()) for at, column in columns}
            return as_matrix(named, "Pass ids as an array of their own.").reshape(array.shape)
        if array.ndim == 1 and isinstance(array[0], list | tuple | np.ndarray):
            return None
        kinds = ", ".join(sorted({type(item).__name__ for item in array.flat}))
        raise TypeError(f"{name} holds values of type {kinds}. Pass all numbers or all strings.")
    if array.dtype.kind in "Mm":
        raise TypeError(f"{name} has dtype {array.dtype}. Convert times to numbers first.")
    return array
