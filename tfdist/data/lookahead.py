"""Asks slow storage for the rows of coming steps, which the order tells in advance."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator

import numpy as np

from tfdist.data.permutation import Indices
from tfdist.data.source import Source

# The more rows are asked for together, the more of them are neighbours and share a request.
WINDOW_BYTES = 128 << 20


class Lookahead:
    """Keeps a source fetching the window of steps that is being read, and the one after it."""

    def __init__(self, source: Source, coming: Iterable[Indices]) -> None:
        """`coming` yields the rows that will be read, in arrays of [step, row]."""
        self._source = source
        self._windows = _windows(source, coming if source.is_remote else ())
        # Each with the step at which it ends.
        self._fetches: collections.deque[tuple[int, object]] = collections.deque()
        self._step = self._last_start = self._end = 0

    def advance(self, steps: int) -> list[object]:
        """Tells that the next `steps` are read now. The result keeps them past the next call."""
        while self._fetches and self._fetches[0][0] <= self._step:
            self._fetches.popleft()
        self._step += steps
        while self._last_start < self._step and (window := next(self._windows, None)):
            self._last_start, self._end = self._end, self._end + sum(map(len, window))
            rows = np.concatenate([part.ravel() for part in window])
            self._fetches.append((self._end, self._source.fetch(rows)))
        return [fetch for _, fetch in self._fetches]


def _windows(source: Source, coming: Iterable[Indices]) -> Iterator[list[Indices]]:
    """Cuts the steps into runs that end with the step which fills `WINDOW_BYTES`."""
    window, room = [], WINDOW_BYTES
    for rows in coming:
        sizes = source.fetched_bytes(rows.ravel()).reshape(rows.shape).sum(axis=1)
        while len(rows):
            count = int(np.searchsorted(sizes.cumsum(), room)) + 1
            window.append(rows[:count])
            rows, sizes, room = rows[count:], sizes[count:], room - int(sizes[:count].sum())
            if room <= 0:
                yield window
                window, room = [], WINDOW_BYTES
    if window:
        yield window
