"""Keeps decoded examples in memory."""

from __future__ import annotations

import copy
import threading
from typing import Any

import numpy as np

from tfdist.common.log import log
from tfdist.data import examples as bulk
from tfdist.data.permutation import Indices
from tfdist.data.source import Derived, Draws, Source

_OVERHEAD_BYTES = 256  # Of the objects that hold one example.


class Cached(Derived):
    """A source that keeps its parent's examples in memory, up to a number of bytes.

    It fills up once and drops nothing: in a shuffled epoch, no row is likelier than another.
    """

    def __init__(self, parent: Source, max_bytes: int) -> None:
        if parent.is_random:
            raise ValueError(
                "cache() after augment or tiles_per_image would repeat the first epoch's draws "
                "for ever. Call cache() before augment, and not on sampled tiles."
            )
        super().__init__(parent)
        self._max_bytes = self._room = max_bytes
        self._kept: dict[int, Any] = {}
        self._lock = threading.Lock()
        self.first = parent.first

    def over(self, parent: Source) -> Source:
        return Cached(parent, self._max_bytes)

    def fetch(self, rows: Indices) -> object:
        return self.parent.fetch(rows[[row not in self._kept for row in rows.tolist()]])

    def load(self, rows: Indices, draws: Draws) -> Any:
        examples = list(map(self._kept.get, rows.tolist()))
        missing = np.flatnonzero([example is None for example in examples])
        if len(missing):
            fresh = self.parent.load(rows[missing], draws[missing])
            keep = self._reserve(bulk.size_in_bytes(fresh) + len(missing) * _OVERHEAD_BYTES)
            for place, example in zip(missing, bulk.unstack(fresh), strict=False):
                examples[place] = example
                if keep:
                    self._kept[int(rows[place])] = example
        # A later function may write into its arguments, and stacking leaves ragged rows shared.
        return bulk.each_leaf(
            lambda column: copy.deepcopy(column) if bulk.is_ragged(column) else column,
            bulk.stack(examples),
        )

    def _reserve(self, size: int) -> bool:
        with self._lock:
            if 0 <= self._room < size:
                log.info(
                    "The cache is full at %d of %d rows; the others are read anew in each epoch. "
                    "Raise cache(max_bytes=%d) if memory allows.",
                    len(self._kept),
                    self.num_rows,
                    self._max_bytes,
                )
            self._room -= size
            return self._room >= 0
