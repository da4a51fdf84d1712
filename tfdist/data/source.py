"""What every kind of data provides: rows that can be read in any order."""

from __future__ import annotations

import abc
import contextlib
import functools
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfdist.data.bad_files import BadFileError, BadFiles, blaming
from tfdist.data.examples import is_ragged, present, size_in_bytes
from tfdist.data.permutation import Indices
from tfdist.machine.cores import in_threads

# For each row, a number that is new in each epoch. All randomness in a source comes from it.
type Draws = NDArray[np.uint64]
# What is known of each row without reading it, by name. Each is computed when asked for.
type Columns = dict[str, Callable[[], np.ndarray]]

_MAX_COMPARED_BYTES = 128 << 20
_BYTES_A_THREAD = 8 << 20
_COLUMNS = 4093  # A prime, so that values which have moved land in other columns.


class Source(abc.ABC):
    """The base of all kinds of data: numbered rows that can be read in any order."""

    num_rows: int
    class_names: list[str] | None = None
    bad_files = BadFiles(0)
    in_memory = False  # Whether reading is a mere copy, which cannot fail and ignores its draws.
    is_random = False  # Whether rows depend on their draws.
    is_remote = False  # Whether reading waits for requests, so that it pays to `fetch` ahead.
    expansion = 1  # Rows that are made together, and so are best read together.
    kept_together: str | None = None  # The column whose equal values a split must not part.

    @abc.abstractmethod
    def load(self, rows: Indices, draws: Draws) -> Any:
        """Returns new columns (see `examples`) for one or more rows. Threads may call it."""

    def load_to_copy(self, rows: Indices, draws: Draws) -> Any:
        """Like `load`, for a caller that copies the columns anyway: dtypes may be narrower."""
        return self.load(rows, draws)

    def fetch(self, rows: Indices) -> object:
        """Starts to get `rows` from remote storage. `load` finds them while the result is held."""
        return None

    def fetched_bytes(self, rows: Indices) -> Indices:
        """Returns about how much memory `fetch` takes for each of `rows`."""
        return np.zeros_like(rows)

    def columns(self) -> Columns:
        return {}

    def labels(self) -> np.ndarray | None:
        """Each row's `y`, if that is known without reading the rows."""
        column = self.columns().get("label")
        return column() if column else None

    def file_of(self, row: int) -> str | None:
        return None

    def row_names(self, rows: Indices) -> np.ndarray:
        """Returns a name for each row, equal for rows that are known to be the same example."""
        return rows

    def identities(self, rows: Indices) -> NDArray[Any]:
        """Returns a number for each row that stays with its example, in whatever subset."""
        return rows

    def image_sizes(self) -> Indices | None:
        """Returns [row, 2] of heights and widths, if rows come one at a time and may differ."""
        return None

    def without_augmentation(self) -> Source:
        return self

    def checksum(self) -> int:
        """Returns a checksum of the data. Of large data, evenly spaced rows stand for the rest."""
        stride = -(-self.num_rows * self.row_bytes // _MAX_COMPARED_BYTES) or 1
        rows = np.arange(0, self.num_rows, stride)
        chunks = np.array_split(rows, min(len(rows) * self.row_bytes // (1 << 22) + 1, len(rows)))
        return checksum_of(a for c in chunks for a in present(self.load(c, no_draws(len(c)))))

    def stamp(self) -> object:
        """For a source `in_memory`, a value that follows every byte of its arrays."""
        return None

    @functools.cached_property
    def first(self) -> tuple[int, Any]:
        """The first row that can be read, and its columns."""
        return self.probe(lambda rows: (int(rows[0]), self.load(rows, no_draws(1))))

    @functools.cached_property
    def shapes(self) -> list[tuple[int | None, ...]]:
        """The shape of each array of a row, with None for an axis whose length differs by row."""
        found = [self.first[1]]
        if (sizes := self.image_sizes()) is not None and np.ptp(sizes, axis=0).any():
            # A function may since have resized the images, so the most unlike are tried.
            for row in {*sizes.argmin(axis=0), *sizes.argmax(axis=0), sizes.prod(1).argmax()}:
                with contextlib.suppress(Exception):  # Reading it in earnest will report that.
                    found.append(self.load(np.array([row]), no_draws(1)))
        shapes = (
            [array.shape[1:] for array in arrays]
            for arrays in zip(*map(present, found), strict=True)
        )
        return [
            tuple(axis[0] if len(set(axis)) == 1 else None for axis in zip(*each, strict=True))
            for each in shapes
        ]

    def specs(self) -> list[tf.TensorSpec]:
        """The shape and dtype of each array of a batch."""
        arrays = present(self.first[1])
        if any(map(is_ragged, arrays)):
            raise ValueError(
                "The rows of the data differ in length, so they make no batch. Call `.padded()` "
                "on the pipeline, or give them one shape in `.map`."
            )
        pairs = zip(self.shapes, arrays, strict=True)
        return [tf.TensorSpec([None, *shape], array.dtype) for shape, array in pairs]

    @property
    def varies(self) -> bool:
        """Whether rows differ in shape, and so must be read one by one."""
        return any(None in shape for shape in self.shapes)

    @functools.cached_property
    def row_bytes(self) -> int:
        return size_in_bytes(self.first[1])

    @property
    def working_bytes(self) -> int:
        """About the most bytes that a row takes at any stage of its loading."""
        return self.row_bytes

    def probe[T](self, attempt: Callable[[Indices], T]) -> T:
        """Calls `attempt` with one row after another, until one is not from a bad file."""
        for row in range(self.num_rows):
            try:
                return self.alone(row, attempt)
            except BadFileError as error:
                self.bad_files.add(error)
                last = error
        raise ValueError(f"Not one row can be read. {last}")

    def alone[T](self, row: int, attempt: Callable[[Indices], T]) -> T:
        """Calls `attempt` with one row, and names that row in any error."""
        if (path := self.file_of(row)) is not None:
            with blaming(path):
                return attempt(np.array([row]))
        try:
            return attempt(np.array([row]))
        except Exception as error:
            error.add_note(f"That happened in row {row} of the pipeline.")
            raise


class Derived(Source):
    """A source whose rows are made from those of another."""

    def __init__(self, parent: Source) -> None:
        self.parent = parent
        self.num_rows, self.expansion = parent.num_rows, parent.expansion
        self.class_names, self.bad_files = parent.class_names, parent.bad_files
        self.is_random, self.kept_together = parent.is_random, parent.kept_together
        self.is_remote = parent.is_remote

    def over(self, parent: Source) -> Source:
        """Returns this transformation on another parent. Only those after `augment` need it."""
        raise NotImplementedError

    def parent_rows(self, rows: Indices) -> Indices:
        return rows

    def fetch(self, rows: Indices) -> object:
        return self.parent.fetch(self.parent_rows(rows))

    def fetched_bytes(self, rows: Indices) -> Indices:
        return self.parent.fetched_bytes(self.parent_rows(rows))

    def columns(self) -> Columns:
        def own(column: Callable[[], np.ndarray]) -> np.ndarray:
            return column()[self.parent_rows(np.arange(self.num_rows))]

        return {name: functools.partial(own, each) for name, each in self.parent.columns().items()}

    def labels(self) -> np.ndarray | None:
        labels = self.parent.labels()
        return None if labels is None else labels[self.parent_rows(np.arange(self.num_rows))]

    def file_of(self, row: int) -> str | None:
        return self.parent.file_of(int(self.parent_rows(np.array([row]))[0]))

    def row_names(self, rows: Indices) -> np.ndarray:
        return self.parent.row_names(rows) if self.num_rows == self.parent.num_rows else rows

    def identities(self, rows: Indices) -> NDArray[Any]:
        return self.parent.identities(self.parent_rows(rows))

    def image_sizes(self) -> Indices | None:
        sizes = self.parent.image_sizes()
        return None if sizes is None else sizes[self.parent_rows(np.arange(self.num_rows))]

    def without_augmentation(self) -> Source:
        parent = self.parent.without_augmentation()
        return self if parent is self.parent else self.over(parent)

    def checksum(self) -> int:
        return self.parent.checksum()

    def stamp(self) -> object:
        return self.parent.stamp()

    @property
    def working_bytes(self) -> int:
        return max(self.row_bytes, self.parent.working_bytes)


class Subset(Derived):
    """A source of chosen rows of another source."""

    def __init__(self, parent: Source, rows: Indices) -> None:
        super().__init__(parent)
        self._rows, self.num_rows, self.in_memory = rows, len(rows), parent.in_memory

    def over(self, parent: Source) -> Source:
        return Subset(parent, self._rows)

    def parent_rows(self, rows: Indices) -> Indices:
        return self._rows[rows]

    def row_names(self, rows: Indices) -> np.ndarray:
        return self.parent.row_names(self._rows[rows])

    def load(self, rows: Indices, draws: Draws) -> Any:
        return self.parent.load(self._rows[rows], draws)

    def load_to_copy(self, rows: Indices, draws: Draws) -> Any:
        return self.parent.load_to_copy(self._rows[rows], draws)

    def checksum(self) -> int:
        return checksum_of([np.array(self.parent.checksum()), self._rows])


def ancestors(source: Source) -> Iterator[Source]:
    """Yields `source`, and then each source that it is made from."""
    yield source
    if isinstance(source, Derived):
        yield from ancestors(source.parent)


def no_draws(count: int) -> Draws:
    return np.zeros(count, np.uint64)


def stamp_of(arrays: Iterable[np.ndarray]) -> list[bytes]:
    """Sums of all that is in arrays of numbers. They are taken in each epoch, so must be cheap."""

    def sums(part: np.ndarray) -> bytes:
        content = np.ascontiguousarray(part).reshape(-1).view(np.uint8)
        end = len(content) - len(content) % (8 * _COLUMNS)
        columns = content[:end].view(np.uint64).reshape(-1, _COLUMNS)
        return bytes(columns.sum(0).tobytes() + content[end:].tobytes())

    parts = [
        part
        for array in arrays
        for part in np.array_split(array, min(array.nbytes // _BYTES_A_THREAD + 1, len(array)))
    ]
    return in_threads(sums, parts)


def checksum_of(arrays: Iterable[np.ndarray | None]) -> int:
    checksum = 0
    for array in arrays:
        if array is not None and array.size and is_ragged(array):  # `ascii` would shorten a row.
            checksum = checksum_of([np.array([checksum, *map(len, array)]), *array])
        elif array is not None:
            content = ascii(array.tolist()).encode() if array.dtype == object else array.tobytes()
            checksum = zlib.crc32(content, checksum)
    return checksum
