"""Collects predictions from all workers, and returns them in source order."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfdist.data import buffers
from tfdist.feeds.blocks import Block
from tfdist.strategies.replicas import Replicas

# A call of the loop holds its outputs twice over before they are collected.
_BYTES_PER_CALL = 4 << 20
_PARTS_TO_REORDER = 16


class Piece(NamedTuple):
    """The outputs of one call of the loop, from all workers."""

    outputs: list[np.ndarray]
    steps: int
    rows: int  # In each of those.
    source_rows: np.ndarray | None  # Where rows may come out of order.


class Predictions:
    """The outputs of one call of `predict`, so far.

    Attributes:
        latest: The pieces that have come since it was last emptied.
        keeps: Whether all outputs are kept for `take`.
        expected_rows: Memory is set aside for so many, and taken up only as they come.
        most_steps: For one call of the loop, so that its outputs stay small.
    """

    def __init__(self, structured: Callable[[list[Any]], Any], replicas: Replicas) -> None:
        self.structured, self._workers = structured, replicas.workers
        self.latest: list[Piece] = []
        self.keeps, self.expected_rows, self.most_steps = True, 0, 1 << 62
        self._outputs: list[_Output] = []
        self._source_rows: list[np.ndarray] = []

    def add(self, outputs: list[tf.Tensor], block: Block, first: int, last: int) -> None:
        """Keeps the outputs of one call."""
        own, steps = list(map(np.asarray, outputs)), last - first  # `.numpy()` would copy.
        if self._workers.count > 1:
            everyones = [self._workers.broadcast(own, rank) for rank in range(self._workers.count)]
            own = [_interleaved(each, steps) for each in zip(*filter(None, everyones), strict=True)]
        rows = None if block.source_rows is None else block.source_rows[first:last].ravel()
        self.latest.append(piece := Piece(own, steps, block.spans[-1][1], rows))
        self.most_steps = max(_BYTES_PER_CALL * steps // (1 + sum(a.nbytes for a in own)), 1)
        if not self.keeps:
            return
        if not self._outputs:
            rooms = (self.expected_rows * len(each) // (steps * piece.rows) for each in own)
            self._outputs = list(map(_Output, own, rooms))
        for output, array in zip(self._outputs, own, strict=True):
            output.append(array)
        if rows is not None:
            self._source_rows.append(rows)

    def newest(self) -> Any:
        """The outputs that have come since this was last asked, as the model structures them."""
        new = [piece.outputs for piece in self.latest]
        self.latest = [] if self.keeps else self.latest
        return self.structured(list(map(joined, zip(*new, strict=True))) if new[1:] else new[0])

    def take(self, left_out: Collection[int] = ()) -> Any:
        """Hands over all outputs. Rows that were `left_out` keep their places, as NaN or zeros."""
        rows = np.concatenate(self._source_rows or [np.zeros(0, np.int64)])
        order = None
        # Groups may have brought their scattered rows together.
        if left_out or (rows[1:] < rows[:-1]).any():
            order = np.argsort(np.r_[rows, np.array(list(left_out), np.int64)])
        taken = [each.take(order if len(each) == len(rows) else None) for each in self._outputs]
        self.latest, self._outputs, self._source_rows = [], [], []
        return self.structured(taken)


class _Output:
    """One output's rows so far, in an array that grows in place, so that none is held twice."""

    def __init__(self, like: np.ndarray, room: int) -> None:
        self._earlier: list[np.ndarray] = []  # Of other shapes.
        self._array, self._used = np.empty((0, *like.shape[1:]), like.dtype), 0
        if not like.dtype.hasobject:  # NumPy would fill an array of objects at once.
            with contextlib.suppress(MemoryError, ValueError):  # `steps` may be far too generous.
                self._array = np.empty((room, *like.shape[1:]), like.dtype)

    def __len__(self) -> int:
        return sum(map(len, self._earlier)) + self._used

    def append(self, piece: np.ndarray) -> None:
        if piece.shape[1:] != self._array.shape[1:]:
            self._earlier.append(self._resized(self._used))
            self._array, self._used = np.empty_like(piece), 0
        start, self._used = self._used, self._used + len(piece)
        if self._used > len(self._array):
            self._resized(self._used + start // 16)
        place = self._array[start : self._used]
        buffers.fill(place, lambda rows: np.copyto(place[rows], piece[rows]))

    def take(self, order: np.ndarray | None) -> Any:
        """Returns the rows, or row `order[i]` as the ith. Those past the end are blank."""
        if order is not None and len(order) > len(self):
            self.append(blanks(self._array, len(order) - len(self)))
        whole = self._resized(self._used)
        if self._earlier:
            ragged = joined([*self._earlier, whole])
            return ragged if order is None else tf.gather(ragged, order)
        if order is not None:
            flat = whole.reshape(len(whole), -1)
            for part in np.array_split(flat, min(_PARTS_TO_REORDER, flat.shape[1] or 1), axis=1):
                part[...] = part[order]
        return whole

    def _resized(self, rows: int) -> np.ndarray:
        # The system moves a large array's pages, and copies none. No view of it is in use.
        self._array.resize((rows, *self._array.shape[1:]), refcheck=False)
        return self._array


def blanks(like: np.ndarray, count: int) -> np.ndarray:
    """What stands for the outputs of rows that were left out."""
    dtype = tf.as_dtype(like.dtype)
    blank = np.nan if dtype.is_floating else b"" if dtype == tf.string else 0
    return np.full((count, *like.shape[1:]), blank, like.dtype)


def joined(pieces: Sequence[np.ndarray]) -> Any:
    if len({piece.shape[1:] for piece in pieces}) == 1:
        return buffers.joined(pieces)
    # As in Keras, outputs whose lengths differ from batch to batch come back ragged.
    varying = [len(set(sizes)) > 1 for sizes in zip(*(p.shape[1:] for p in pieces), strict=True)]
    ragged_rank = len(varying) - varying[::-1].index(True)
    return tf.concat([tf.RaggedTensor.from_tensor(p, ragged_rank=ragged_rank) for p in pieces], 0)


def _interleaved(of_workers: tuple[np.ndarray, ...], steps: int) -> np.ndarray:
    by_step = [np.split(each, steps) for each in of_workers]
    return np.concatenate([piece for step in zip(*by_step, strict=True) for piece in step])
