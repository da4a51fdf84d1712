"""Cuts predictions into batches as they come, and puts their rows back in source order."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfdist.feeds.base import Blocks
from tfdist.training.predictions import Piece, blanks, joined

type Batch = tuple[list[Any], np.ndarray]  # The outputs, and the numbers of their rows.


class SourceOrder:
    """Hands on each batch of predictions, but holds back rows until all before them have come."""

    def __init__(self, feed: Blocks) -> None:
        self._feed, self._next = feed, 0
        self._waiting: dict[int, list[np.ndarray]] = {}
        self._blank: list[np.ndarray] = []

    def add(self, piece: Piece) -> Iterator[Batch]:
        count = piece.steps * piece.rows
        expected = np.arange(self._next, self._next + count)
        rows = expected if piece.source_rows is None else piece.source_rows
        has_rows = all(len(each) == count for each in piece.outputs)
        self._blank = [blanks(each, 1) for each in piece.outputs] if has_rows else []
        # Outputs that are not one to a row stay with their batch.
        if not has_rows or (not self._waiting and np.array_equal(rows, expected)):
            self._next += count
            parts = (each.reshape(piece.steps, -1, *each.shape[1:]) for each in piece.outputs)
            for *outputs, own in zip(*parts, rows.reshape(piece.steps, -1), strict=True):
                # A view would keep the whole piece in memory.
                yield [each.copy() for each in outputs], own
            return
        for at, row in enumerate(rows.tolist()):
            self._waiting[row] = [each[at : at + 1].copy() for each in piece.outputs]
        start = self._next
        while self._next in self._waiting or self._next in self._feed.left_out:
            self._next += 1
        yield from self._batches(list(range(start, self._next)))

    def rest(self) -> Iterator[Batch]:
        """What still waits, since the rows before it were never read or have been left out."""
        left_out = (row for row in self._feed.left_out if row >= self._next and self._blank)
        return self._batches(sorted({*self._waiting, *left_out}))

    def _batches(self, rows: list[int]) -> Iterator[Batch]:
        for part in itertools.batched(rows, self._feed.batch_size):
            found = [self._waiting.pop(row, self._blank) for row in part]
            yield list(map(joined, zip(*found, strict=True))), np.array(part)
