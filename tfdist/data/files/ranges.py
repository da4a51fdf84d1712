"""Reads many byte ranges of files: neighbours in one piece, and remote pieces all at once."""

from __future__ import annotations

import concurrent.futures
import functools
import itertools
import os
from collections.abc import Mapping, Sequence

import numpy as np

from tfdist.data.files import storage
from tfdist.data.files.remote import RemoteFile
from tfdist.data.permutation import Indices

# Ranges that lie this close are read in one piece, since a request costs more than the gap.
_LOCAL_GAP, _REMOTE_GAP = 16, 16 << 10
# Longer pieces would cost more to cut apart than they save, or hold too much memory in flight.
_LOCAL_PIECE, _REMOTE_PIECE = 64 << 10, 512 << 10
_LARGEST_PREAD = 1 << 30
_MOST_REQUESTS = 512  # In flight at once.


def read_ranges(path: str, starts: Indices, lengths: Indices) -> list[bytes]:
    """Returns byte ranges of a file, and reads little else. It is fastest if `starts` ascend."""
    owners = np.zeros_like(starts)
    if storage.is_remote(path):
        return list(Download({0: RemoteFile(path)}, owners, starts, lengths).take(np.s_[:]))
    return read_local([path], owners, starts, lengths)


def read_local(
    paths: Sequence[str], owners: Indices, starts: Indices, lengths: Indices
) -> list[bytes]:
    """Returns ranges of local files. `owners` tells which of the `paths` holds each."""
    plan = _Plan(owners, starts, lengths, _LOCAL_GAP, _LOCAL_PIECE)
    pieces: list[bytes] = []
    for owner, run in itertools.groupby(plan.owners):
        own = np.s_[len(pieces) : len(pieces) + len(list(run))]
        pieces += _read_pieces(paths[owner], plan.sizes[own], plan.starts[own])
    return plan.cut(0, pieces)


def _read_pieces(path: str, sizes: list[int], starts: list[int]) -> list[bytes]:
    # Not through a memory map, whose pages would count as this process's memory.
    if max(sizes) <= _LARGEST_PREAD:
        with open(path, "rb", 0) as raw:
            return list(map(os.pread, itertools.repeat(raw.fileno()), sizes, starts))
    with open(path, "rb") as file:
        pieces = []
        for size, start in zip(sizes, starts, strict=True):
            file.seek(start)
            pieces.append(file.read(size))
        return pieces


class Download:
    """Ranges of remote files that are on their way. Dropping it cancels those not yet begun."""

    def __init__(
        self,
        files: Mapping[int, RemoteFile],
        owners: Indices,
        starts: Indices,
        lengths: Indices,
        turns: Indices | None = None,
    ) -> None:
        """`owners` tells which of the `files` holds each range. Low `turns` are asked for first."""
        self._requests: dict[int, concurrent.futures.Future[None]] = {}
        self._plan = plan = _Plan(owners, starts, lengths, _REMOTE_GAP, _REMOTE_PIECE)
        self._contents = contents = np.empty(len(starts), object)

        def request(piece: int) -> None:
            content = files[plan.owners[piece]].read_at(plan.sizes[piece], plan.starts[piece])
            contents[plan.bounds[piece] : plan.bounds[piece + 1]] = plan.cut(piece, [content])

        turns = np.arange(len(starts)) if turns is None else turns
        for piece in np.argsort(np.minimum.reduceat(turns, plan.bounds[:-1])).tolist():
            self._requests[piece] = _pool().submit(request, piece)

    def __del__(self) -> None:
        for request in self._requests.values():
            request.cancel()

    def take(self, places: Indices | slice) -> np.ndarray:
        """Waits for the ranges at `places`, and returns them as an array of `bytes`."""
        for piece in set(self._plan.piece_of[places].tolist()):
            self._requests[piece].result()
        return self._contents[places]


@functools.cache
def _pool() -> concurrent.futures.ThreadPoolExecutor:
    return concurrent.futures.ThreadPoolExecutor(_MOST_REQUESTS, "tfdist-request")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # A child has none of the threads.


class _Plan:
    """The pieces in which ranges are read. Piece i holds the ranges from `bounds[i]` on."""

    def __init__(
        self, owners: Indices, starts: Indices, lengths: Indices, gap: int, longest: int
    ) -> None:
        stops, cells = starts + lengths, starts // longest
        gaps = starts[1:] - stops[:-1]
        begins = np.ones(len(starts) + 1, bool)
        begins[1:-1] = (gaps < 0) | (gaps > gap)
        begins[1:-1] |= (cells[1:] != cells[:-1]) | (owners[1:] != owners[:-1])
        bounds = begins.nonzero()[0]
        firsts = starts[bounds[:-1]]
        self.piece_of = begins[:-1].cumsum() - 1
        self._offsets, self._lengths = starts - firsts[self.piece_of], lengths
        self.bounds: list[int] = bounds.tolist()
        self.owners: list[int] = owners[bounds[:-1]].tolist()
        self.starts: list[int] = firsts.tolist()
        self.sizes: list[int] = (stops[bounds[1:] - 1] - firsts).tolist()

    def cut(self, first: int, pieces: list[bytes]) -> list[bytes]:
        """Returns the ranges in `pieces`, which are those from number `first` on."""
        last = first + len(pieces)
        if list(map(len, pieces)) != self.sizes[first:last]:
            raise ValueError("it ends too early, so it was cut short")
        own = slice(self.bounds[first], self.bounds[last])
        if own.stop - own.start == len(pieces):
            return pieces
        offsets = self._offsets[own]
        columns = self.piece_of[own] - first, offsets, offsets + self._lengths[own]
        ranges = zip(*(column.tolist() for column in columns), strict=True)
        return [pieces[piece][start:stop] for piece, start, stop in ranges]
