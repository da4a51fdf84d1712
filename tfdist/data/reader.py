"""Turns a source's rows into arrays of one shape, on all cores."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.data.bad_files import BadFileError, MisuseError
from tfdist.data.buffers import aligned_empty
from tfdist.data.examples import is_ragged, present, restructure
from tfdist.data.order import Steps
from tfdist.data.permutation import Indices
from tfdist.data.source import Draws, Source, no_draws
from tfdist.machine.cores import CORES, in_threads

_BYTES_AT_ONCE = 16 << 20

type Failures = dict[int, BadFileError]


class UnreadableRowsError(Exception):
    """Raised when rows come from bad files. `failures` holds the error of each such row."""

    def __init__(self, failures: Failures) -> None:
        super().__init__(failures)
        self.failures = failures


class Reader:
    """Reads rows of a source into arrays with the shapes and dtypes of its first example."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._first_row, first = source.first
        self._templates = present(first)
        self._varies = source.varies

    @functools.cached_property
    def element_spec(self) -> Any:
        return restructure(self.source.first[1], self.source.specs())

    def read(self, rows: Indices, draws: Draws, threads: int = CORES) -> list[np.ndarray]:
        """Returns an array for each spec in `element_spec`, whose leading axes are `rows.shape`."""
        if self.source.in_memory and rows.size:
            arrays = present(self.source.load(rows.ravel(), draws))
        elif self._varies and rows.size == 1:
            arrays = self._read_one(rows.item(), draws.ravel())
        else:
            arrays = [aligned_empty((rows.size, *a.shape[1:]), a.dtype) for a in self._templates]
            self._fill(arrays, rows.ravel(), draws.ravel(), threads)
        return [array.reshape(*rows.shape, *array.shape[1:]) for array in arrays]

    def read_several(self, parts: Sequence[Steps]) -> list[list[np.ndarray]]:
        """Reads all `parts` in one go, which keeps more threads busy and finds all bad files."""
        if self.source.in_memory or len(parts) < 2:
            return [self.read(part.rows, part.draws) for part in parts]
        rows = np.concatenate([part.rows.ravel() for part in parts])
        arrays = self.read(rows, np.concatenate([part.draws.ravel() for part in parts]))
        stops = np.cumsum([part.rows.size for part in parts])
        return [
            [a[stop - p.rows.size : stop].reshape(*p.rows.shape, *a.shape[1:]) for a in arrays]
            for p, stop in zip(parts, stops, strict=True)
        ]

    def _read_one(self, row: int, draws: Draws) -> list[np.ndarray]:
        try:
            columns = present(self.source.alone(row, lambda rows: self.source.load(rows, draws)))
        except BadFileError as error:
            raise UnreadableRowsError({row: error}) from None
        # Where an axis is not open, the first example's length holds, and `_store` says so.
        arrays = []
        for column, shape, first in zip(columns, self.source.shapes, self._templates, strict=True):
            fits = tf.TensorShape(shape).is_compatible_with(column.shape[1:])
            arrays.append(aligned_empty((column if fits else first).shape, first.dtype))
        self._store(arrays, np.zeros(1, np.int64), np.array([row]), columns)
        return arrays

    def _fill(self, arrays: list[np.ndarray], rows: Indices, draws: Draws, threads: int) -> None:
        source = self.source
        failures: Failures = {}

        def load(places: Indices, _: Any = None) -> None:
            self._store(arrays, places, rows, source.load_to_copy(rows[places], draws[places]))

        def load_chunk(places: Indices) -> None:
            if len({each.path for each in list(failures.values())}) > source.bad_files.limit:
                return
            try:
                return load(places)
            except MisuseError:
                raise
            except Exception:
                pass  # Row by row, to find out which.
            for place in places:
                try:
                    source.alone(int(rows[place]), functools.partial(load, place[None]))
                except BadFileError as error:
                    failures[int(rows[place])] = error

        # Neighbours in the source tend to share a file, or a part of one.
        places = np.lexsort((rows % source.expansion, draws, rows // source.expansion))
        in_threads(load_chunk, _chunks(places, source, threads), threads)
        if failures:
            raise UnreadableRowsError(failures)

    def _store(self, arrays: list[np.ndarray], places: Indices, rows: Indices, found: Any) -> None:
        for array, column, first in zip(arrays, present(found), self._templates, strict=True):
            pieces = [(places, column)]
            if is_ragged(column) and not is_ragged(first):
                pieces = [(p[None], each[None]) for p, each in zip(places, column, strict=True)]
            for where, values in pieces:
                casting: Any = "safe" if array.dtype.kind in "biu" else "same_kind"
                if values.shape[1:] != array.shape[1:] or not np.can_cast(
                    values.dtype, array.dtype, casting
                ):
                    if len(where) > 1 and values.shape[1:] == array.shape[1:]:
                        raise TypeError("One of these rows has another dtype.")
                    raise MisuseError(
                        f"A batch cannot hold both {self._describe(self._first_row, array)} and "
                        f"{self._describe(rows[where[0]], values)}. Give all rows one shape and "
                        "dtype: pass image_size, or resize, pad or cast them in `.map`. "
                        "For sequences, call `.padded()`, with a value for each array that varies. "
                        "With batch_size=1, from_directory also takes images of any sizes."
                    )
                array[where] = values

    def _describe(self, row: int, column: np.ndarray) -> str:
        name = self.source.file_of(row) or f"row {row}"
        return f"{name} ({column.dtype} of shape {column.shape[1:]})"


def read_all(reader: Reader) -> Iterator[list[np.ndarray]]:
    """Yields all rows in source order, a few at a time. A good row stands in for each bad one."""
    source = reader.source
    stride = 1 if source.varies else max(_BYTES_AT_ONCE // max(source.row_bytes, 1), 1)
    for start in range(0, source.num_rows, stride):
        rows = np.arange(start, min(start + stride, source.num_rows))
        try:
            yield reader.read(rows, no_draws(len(rows)))
        except UnreadableRowsError as error:
            source.bad_files.add_all(error.failures)
            rows[np.isin(rows, list(error.failures))] = source.first[0]
            yield reader.read(rows, no_draws(len(rows)))


def _chunks(places: Indices, source: Source, threads: int) -> list[Indices]:
    """Equally many chunks for each thread, and few, since a call of a traced function is slow."""
    count = threads * -(-len(places) * max(source.working_bytes, 1) // (threads * _BYTES_AT_ONCE))
    size = max(-(-len(places) // max(count, 1)), 1)
    size += -size % source.expansion
    return [places[start : start + size] for start in range(0, len(places), size)]
