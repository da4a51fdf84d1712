"""Rows that vary in length, and how each batch of them is padded."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.common.log import log
from tfdist.data import examples as bulk
from tfdist.data.bad_files import MisuseError
from tfdist.data.buffers import aligned_empty
from tfdist.data.ladder import rung
from tfdist.data.permutation import Indices
from tfdist.data.reader import Reader, read_all
from tfdist.data.source import Derived, Draws, Source, no_draws

_ROWS_TRIED, _BYTES_TRIED = 128, 32 << 20


@dataclasses.dataclass(frozen=True)
class Padding:
    """The arguments of `Pipeline.padded`."""

    value: Any
    max_length: int | None


class Sequences(Derived):
    """A source whose sequences come as ragged columns, until `pad` makes batches of them.

    Attributes:
        places: Which of an example's arrays are sequences.
    """

    def __init__(self, parent: Source, padding: Padding) -> None:
        super().__init__(parent)
        self._padding, self.in_memory = padding, parent.in_memory
        row, first = parent.first
        columns = list(zip(*map(bulk.present, _some_rows(parent)), strict=True))
        values = list(_for_each_array(padding.value, first))
        is_named = isinstance(padding.value, tuple | list | Mapping)
        # Sample weights are padded with 0 wherever they vary, so that padding weighs nothing.
        has_weights = isinstance(first, tuple) and len(first) == 3
        weights = len(bulk.present(first[:2])) if has_weights else len(columns)
        self._values, self._specs = dict[int, Any](), list(map(_spec_of, columns))
        for place, (value, found) in enumerate(zip(values, columns, strict=True)):
            spec = self._specs[place]
            varies = len({each.shape[1:2] for each in found}) > 1 or any(map(bulk.is_ragged, found))
            is_chosen = value is not None if is_named else varies
            if place >= weights and (value is None or not is_named):
                value, is_chosen = 0, varies
            if spec.shape.rank > 1 and is_chosen:
                self._values[place] = _as_item(value, spec.dtype)
                self._specs[place] = tf.TensorSpec([None, None, *spec.shape[2:]], spec.dtype)
            elif varies:
                raise ValueError(
                    f"Array {place} of each example varies in length, but value={padding.value!r} "
                    "has no entry for it. Add the value that it is to be padded with."
                )
        self.places = list(self._values)
        self.first = row, self._ragged(first)
        tried = [column for found in columns for column in found]
        self.row_bytes = -(-bulk.size_in_bytes(tried) // sum(map(len, columns[0])))

    def over(self, parent: Source) -> Source:
        return Sequences(parent, self._padding)

    def specs(self) -> list[tf.TensorSpec]:
        return self._specs

    def load(self, rows: Indices, draws: Draws) -> Any:
        return self._ragged(self.parent.load(rows, draws))

    def longest(self, arrays: Sequence[np.ndarray]) -> Indices:
        """For arrays of [step, row], returns the longest row's length as [step, sequence]."""
        found = np.zeros((len(arrays[0]), len(self.places)), np.int64)
        for at, place in enumerate(self.places):
            found[:, at] = _lengths(arrays[place]).max(axis=1, initial=0)
        return found

    def padded_lengths(self, longest: Indices) -> Indices:
        distinct, inverse = np.unique(longest, return_inverse=True)
        rungs = np.array(list(map(rung, distinct.tolist())), np.int64)
        return np.minimum(rungs, self._padding.max_length or rungs)[inverse].reshape(longest.shape)

    def pad(self, arrays: Sequence[np.ndarray], lengths: Sequence[int]) -> list[np.ndarray]:
        """Pads each sequence of `arrays` to its one of `lengths`."""
        padded = list(arrays)
        for place, length in zip(self.places, lengths, strict=True):
            rows, spec = arrays[place], self._specs[place]
            dtype = np.dtype(spec.dtype.as_numpy_dtype)
            padded[place] = array = aligned_empty((*rows.shape, length, *spec.shape[2:]), dtype)
            array.fill(self._values[place])
            own = _lengths(rows)
            if filled := rows[own > 0].tolist():  # An empty list has no dtype of its own.
                array[np.arange(length) < own[..., None]] = _joined(filled, spec)
        return padded

    def padded_alike(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Pads arrays of [step, row] as if they were one batch."""
        return self.pad(arrays, self.padded_lengths(self.longest(arrays)).max(axis=0).tolist())

    @functools.cached_property
    def length_classes(self) -> Indices:
        """A number for each row, which rises with the lengths that it would be padded to alone."""
        source = self.without_augmentation()
        assert isinstance(source, Sequences)
        if not source.in_memory:
            log.info("Reading all %d rows to find their lengths.", self.num_rows)
        chunks = (source.longest([a[:, None] for a in each]) for each in read_all(Reader(source)))
        rungs = source.padded_lengths(np.concatenate(list(chunks)))
        classes = np.zeros(self.num_rows, np.int64)
        for column in rungs.T:
            distinct, ranks = np.unique(column, return_inverse=True)
            classes = classes * len(distinct) + ranks
        return classes

    def _ragged(self, examples: Any) -> Any:
        columns, most = bulk.present(examples), self._padding.max_length
        for place in self.places:
            column = columns[place]
            if not bulk.is_ragged(column):
                column = bulk.objects(list(column[:, :most]))
            elif most:
                column = column.copy()
                for row in np.flatnonzero(_lengths(column) > most):
                    column[row] = column[row][:most]
            columns[place] = column
        return bulk.restructure(examples, columns)


def _some_rows(source: Source) -> Iterator[Any]:
    """Yields the first row, and then evenly spaced ones. They show which arrays vary."""
    yield source.first[1]
    count = min(_ROWS_TRIED, max(_BYTES_TRIED // max(source.working_bytes, 1), 2), source.num_rows)
    rows = np.linspace(0, source.num_rows - 1, count).astype(np.int64)
    try:
        found = [source.load(rows, no_draws(count))]
    except Exception:  # Reading those rows in earnest will report it.
        found = []
        for row in rows[:, None]:
            with contextlib.suppress(Exception):
                found.append(source.load(row, no_draws(1)))
    yield from found


def _spec_of(columns: Sequence[np.ndarray]) -> tf.TensorSpec:
    """That of the first row which is not empty."""
    rows = [row for c in columns for row in (c if bulk.is_ragged(c) else [c[:1][0, ...]])]
    row = next((each for each in rows if each.size), rows[0])
    return tf.TensorSpec([None, *row.shape], bulk.delivered_dtype(row))


def _for_each_array(value: Any, example: Any) -> Iterator[Any]:
    """Spreads `value` over the arrays of `example`. A single value stands for all below it."""
    if (
        isinstance(example, Mapping)
        and isinstance(value, Mapping)
        and value.keys() <= example.keys()
    ):
        for key in sorted(example):
            yield from _for_each_array(value.get(key), example[key])
    elif (
        isinstance(example, tuple)
        and isinstance(value, tuple | list)
        and len(value) <= len(example)
    ):
        for at, item in enumerate(example):
            yield from _for_each_array(value[at] if at < len(value) else None, item)
    elif isinstance(value, tuple | list | Mapping):
        shape = bulk.each_leaf(lambda column: 0, example)
        raise ValueError(
            f"value has {value!r} where an example has the structure {shape}. Pass one value, or "
            "one for each array, with None for those that are no sequences."
        )
    else:
        yield from [value] * len(bulk.present(example))


def _as_item(value: Any, dtype: tf.DType) -> Any:
    if dtype == tf.string and (isinstance(value, str | bytes) or value == 0):
        return value or b""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        item = dtype.as_numpy_dtype(value)
        is_number = dtype != tf.string and not isinstance(value, str | bytes | None)
        if is_number and (dtype.is_floating or item == value):
            return item
    raise ValueError(
        f"value={value!r} cannot pad a sequence of {dtype.name}. Pass one that fits, or one for "
        "each array, such as (0, -1)."
    )


def _lengths(rows: np.ndarray) -> Indices:
    return np.fromiter(map(len, rows.ravel().tolist()), np.int64, rows.size).reshape(rows.shape)


def _joined(rows: list[np.ndarray], spec: tf.TensorSpec) -> np.ndarray:
    dtype = np.dtype(spec.dtype.as_numpy_dtype)
    casting: Any = "safe" if dtype.kind in "biu" else "same_kind"
    with contextlib.suppress(TypeError, ValueError):
        if (items := np.concatenate(rows, dtype=dtype, casting=casting)).shape[1:] == spec.shape[
            2:
        ]:
            return items
    found = sorted({f"{row.dtype} of {row.shape[1:]}" for row in rows})
    raise MisuseError(
        f"The items of a sequence must be {dtype} of shape {tuple(spec.shape[2:])}, but some are "
        f"{' and '.join(found)}. Only the first axis is padded: cast or resize the rest in `.map`."
    )
