"""Generators, other iterators and plain iterables as streams."""

from __future__ import annotations

import itertools
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from tfdist.feeds.random_state import moved
from tfdist.feeds.streams.base import PEEKED, Batch, Stream, as_batches


class _Backlog:
    """The batches that were taken from an iterator but not yet used. A later call gets them."""

    def __init__(self) -> None:
        self.batches: dict[int, Batch] = {}
        self.used = self.taken = 0
        self.lock = threading.Lock()  # A thread of an earlier call may still wait for a batch.


_backlogs: weakref.WeakKeyDictionary[Any, _Backlog] = weakref.WeakKeyDictionary()
# Built-in iterators have no weak references. Only the latest is kept, for each argument.
_latest_built_in: dict[str, tuple[Iterator[Any], _Backlog]] = {}


class IteratorStream(Stream):
    """An iterator. It has one pass, which goes on from epoch to epoch and from call to call."""

    is_one_shot = True

    def __init__(self, name: str, data: Iterator[Any]) -> None:
        self.name, self._data = name, data
        try:
            self._backlog = _backlogs.setdefault(data, _Backlog())
        except TypeError:
            if _latest_built_in.get(name, (None,))[0] is not data:
                _latest_built_in[name] = data, _Backlog()
            self._backlog = _latest_built_in[name][1]
        self._position = self._epoch_start = self._backlog.used
        self.has_begun = self._position > 0
        states = self.generators.states()
        self.first = list(self.read(PEEKED))
        self.drawn_from = moved(states, self.generators.states())
        self._position = self._epoch_start

    def read(self, most: int | None) -> Iterator[Batch]:
        backlog, fresh = self._backlog, as_batches(self.name, self._data, copy=True)
        for position in itertools.islice(itertools.count(self._position), most):
            with backlog.lock:
                if position == backlog.taken:
                    if (batch := next(fresh, None)) is None:
                        return
                    backlog.batches[position], backlog.taken = batch, position + 1
            self._position = position + 1
            yield backlog.batches[position]

    def skip(self, most: int | None) -> Iterator[object]:
        for batch in self.read(most):
            self.use(self._position - self._epoch_start)
            yield batch

    def restart(self) -> None:
        pass

    def spare_pass(self) -> Iterator[Batch]:
        """Only the first batches stay, so a later call still finds what the rows look like."""
        yield from self.first
        yield from as_batches(self.name, self._data, copy=True)

    def begin_epoch(self) -> None:
        self._position = self._epoch_start = self._backlog.used

    def use(self, count: int) -> None:
        backlog = self._backlog
        while backlog.used < min(self._epoch_start + count, backlog.taken):
            del backlog.batches[backlog.used]
            backlog.used += 1


class IterableStream(Stream):
    """What yields its batches anew each time, such as a `DataLoader` or Grain's datasets."""

    def __init__(self, name: str, data: Iterable[Any], steered: bool) -> None:
        self.name, self._data = name, data
        try:
            self.length = len(data)  # type: ignore[arg-type]
        except TypeError:
            self.length = None
        if self.length == sys.maxsize:  # That is how Grain tells of a dataset without an end.
            self.length, self.is_endless = None, True
        self._pass: Iterator[Batch] | None = None
        self.first = list(self.read(PEEKED))
        self._pass = None if steered else itertools.chain(self.first, self._pass or ())

    def read(self, most: int | None) -> Iterator[Batch]:
        self._pass = self._pass or self.spare_pass()
        return itertools.islice(self._pass, most)

    def restart(self) -> None:
        self._pass = None

    def spare_pass(self) -> Iterator[Batch]:
        return as_batches(self.name, self._data, copy=True)
