"""Large arrays that are filled fast: in memory that was used before, and by several threads."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tfdist.machine.cores import CORES, in_threads

_ALIGNMENT = 64
_LEAST_REUSED, _MOST_SPARE = 4 << 20, 512 << 20
_BYTES_FOR_A_THREAD = 4 << 20


class Spares:
    """A pool of freed buffers. It has no lock, since finalizers call it anywhere at any time."""

    def __init__(self) -> None:
        self._by_id: dict[int, np.ndarray] = {}

    def lend(self, size: int) -> np.ndarray:
        fitting = (key for key, each in self._by_id.copy().items() if each.size == size)
        taken = (self._by_id.pop(key, None) for key in fitting)
        memory = next((each for each in taken if each is not None and each.size == size), None)
        memory = np.empty(size, np.uint8) if memory is None else memory
        loan = np.frombuffer(memory.data, np.uint8)  # Every view of it refers to this object.
        weakref.finalize(loan, _take_back, weakref.ref(self), memory)
        return loan

    def add(self, memory: np.ndarray) -> None:
        self._by_id[id(memory)] = memory
        room = _MOST_SPARE
        for key, each in reversed(self._by_id.copy().items()):
            if (room := room - each.size) < 0:
                self._by_id.pop(key, None)


def _take_back(lender: weakref.ref[Spares], memory: np.ndarray) -> None:
    if spares := lender():
        spares.add(memory)


_in_use: list[Spares] = []


@contextlib.contextmanager
def reusing_memory(spares: Spares | None = None) -> Iterator[None]:
    """Reuses large buffers in this context, since touching a new one costs more than filling it.

    Otherwise the system would take each back when it is freed. Given `spares`, they are kept
    there, and so outlast the context.
    """
    _in_use.append(spares := spares or Spares())
    try:
        yield
    finally:
        _in_use.remove(spares)


def aligned_empty(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """Like `np.empty`, but aligned. TensorFlow takes such a buffer over, and copies any other."""
    if dtype.hasobject:
        return np.empty(shape, dtype)
    size = math.prod(shape) * dtype.itemsize
    lenders = _in_use[:1] if size >= _LEAST_REUSED else []
    padded = size + _ALIGNMENT
    buffer = lenders[0].lend(padded) if lenders else np.empty(padded, np.uint8)
    start = -buffer.ctypes.data % _ALIGNMENT
    return buffer[start : start + size].view(dtype).reshape(shape)


def fill(array: np.ndarray, write: Callable[[slice], object]) -> np.ndarray:
    """Calls `write` for slices of the rows of `array`, in several threads if it is large."""
    parts = 1 if array.dtype.hasobject else min(array.nbytes // _BYTES_FOR_A_THREAD, CORES)
    rows = max(-(-len(array) // max(parts, 1)), 1)
    in_threads(write, [slice(start, start + rows) for start in range(0, len(array), rows)])
    return array


def copy_of(array: np.ndarray) -> np.ndarray:
    return joined([array]) if array.nbytes >= _LEAST_REUSED else array.copy()


def joined(pieces: Sequence[np.ndarray]) -> np.ndarray:
    """Like `np.concatenate`, for pieces of one dtype."""
    starts = np.cumsum([0, *map(len, pieces)])
    whole = aligned_empty((int(starts[-1]), *pieces[0].shape[1:]), pieces[0].dtype)

    def write(rows: slice) -> None:
        start, stop, _ = rows.indices(len(whole))
        first, last = np.searchsorted(starts, [start, stop - 1], "right") - 1
        part = list(pieces[first : last + 1])
        part[-1] = part[-1][: stop - starts[last]]
        part[0] = part[0][start - starts[first] :]
        np.concatenate(part, out=whole[rows])

    return fill(whole, write)
