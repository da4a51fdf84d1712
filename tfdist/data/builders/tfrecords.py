"""TFRecord files as a source, through an index of where each record starts."""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import os
import threading
import weakref
import zlib
from collections.abc import Sequence

import numpy as np

from tfdist.data.bad_files import BadFileError, BadFiles, blaming
from tfdist.data.builders.files import pipeline_of
from tfdist.data.examples import objects
from tfdist.data.files import ranges, storage
from tfdist.data.files.listing import Paths, find_files
from tfdist.data.files.record_file import HEAD, TAIL, Index, checksums_of, index_of
from tfdist.data.files.remote import RemoteFile
from tfdist.data.permutation import Indices
from tfdist.data.pipeline import Pipeline
from tfdist.data.shards import ShardedSource
from tfdist.data.source import Draws
from tfdist.data.subsets import PerRow

_REMOTE_FILES_AT_ONCE = 16
_BOOKKEEPING_BYTES = 128  # For each record that is fetched.


def from_tfrecords(
    paths: Paths,
    batch_size: int,
    *,
    groups: int | PerRow | None = None,
    group_size: int | None = None,
    shuffle: bool = True,
    seed: int | None = None,
    max_bad_files: int = 0,
) -> Pipeline:
    """Makes a pipeline of the serialised records in TFRecord files, for `map` to parse.

    Files may be of any number and size, and compressed. Each is indexed once, and a compressed one
    is unpacked once, into the folder `TFDIST_CACHE_DIR`. Remote records are fetched ahead of their
    turn.

    Args:
        paths: A list, which keeps its order, or a pattern or a folder, whose files are sorted
            naturally.
        batch_size: The number of rows in a step, over all replicas together.
        groups: Rows that must stay together and in order. Pass a run length, an id for each row, a
            column's name, or a function from a path to its group's id.
        group_size: How many rows each group must have. An error names the incomplete groups.
        shuffle: Whether each epoch has a new order.
        seed: Selects the orders. By default it follows `keras.utils.set_random_seed`.
        max_bad_files: How many missing or damaged files may be left out, with their groups. One
            more raises `BadFileError`.

    Returns:
        A pipeline whose examples are the records, as bytes.
    """
    source = RecordSource(list(map(os.fspath, find_files(paths))), BadFiles(max_bad_files))
    return pipeline_of(source, batch_size, groups, group_size, shuffle, seed)


@dataclasses.dataclass(eq=False)
class _Fetch:
    """The download of some rows, which ascend."""

    rows: Indices
    download: ranges.Download


class RecordSource(ShardedSource):
    """A source of the serialised records in TFRecord files, each read through an index."""

    def __init__(
        self, paths: Sequence[str], bad_files: BadFiles, counts: Sequence[int] = ()
    ) -> None:
        """`counts` are how many records the files should have, if that is known."""
        self._remote: dict[int, RemoteFile] = {}
        self._unread: dict[int, str] = {}  # Why a file has no index.
        indexes = self._indexes(paths, bad_files, counts)
        super().__init__(paths, counts or [len(each.checksums) for each in indexes], bad_files)
        self._plain = [each.path for each in indexes]
        self.is_remote = bool(self._remote)
        # A file has one bound more than it has records, so a row's is at `row + shard`.
        self._bounds = np.zeros(self.num_rows + len(paths), np.int64)
        self._checksums = np.zeros(self.num_rows, np.uint32)
        self._checksum = super().checksum()
        for shard, (first, each) in enumerate(zip(self._firsts, indexes, strict=False)):
            self._bounds[first + shard :][: len(each.bounds)] = each.bounds
            self._checksums[first:][: len(each.checksums)] = each.checksums
            self._checksum = zlib.crc32(each.bounds[-1024:].tobytes(), self._checksum)
        self._fetches: weakref.WeakSet[_Fetch] = weakref.WeakSet()
        self._lock = threading.Lock()

    def _indexes(
        self, paths: Sequence[str], bad_files: BadFiles, counts: Sequence[int]
    ) -> list[Index]:
        def attempt(shard: int) -> Index:
            with blaming(paths[shard]):
                index = index_of(paths[shard])
                if counts and counts[shard] != len(index.checksums):
                    raise ValueError(f"it has {len(index.checksums)} records, not {counts[shard]}")
                if storage.is_remote(index.path):
                    self._remote[shard] = RemoteFile(index.path)
                return index

        indexes = []
        at_once = _REMOTE_FILES_AT_ONCE if any(map(storage.is_remote, paths)) else 1
        threads = concurrent.futures.ThreadPoolExecutor(at_once, "tfdist-index")
        try:
            for shard, job in enumerate([threads.submit(attempt, n) for n in range(len(paths))]):
                try:
                    indexes.append(job.result())
                except BadFileError as error:
                    bad_files.add(error)
                    self._unread[shard] = error.reason
                    indexes.append(Index("", np.zeros(1, np.int64), np.zeros(0, np.uint32)))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        return indexes

    def load(self, rows: Indices, draws: Draws) -> np.ndarray:
        shards, starts, lengths = self._locate(rows)
        for shard in self._unread.keys() & shards.tolist() if self._unread else ():
            raise BadFileError(self.paths[shard], self._unread[shard])
        contents, local = np.empty(len(rows), object), np.ones(len(rows), bool)
        if self.is_remote:
            local = ~self._are_remote(rows)
            contents[~local] = self._downloaded(rows[~local])
        found = ranges.read_local(self._plain, shards[local], starts[local], lengths[local])
        contents[local] = objects(found)
        if (damaged := checksums_of(contents) != self._checksums[rows]).any():
            record = (rows - self._firsts[shards])[damaged][0]
            raise ValueError(f"its record {record} is damaged")
        return contents

    def fetch(self, rows: Indices) -> _Fetch:
        fetch = self._start(rows[self._are_remote(rows)])
        with self._lock:
            self._fetches.add(fetch)
        return fetch

    def fetched_bytes(self, rows: Indices) -> Indices:
        return np.maximum(self._locate(rows)[2], 0) + _BOOKKEEPING_BYTES

    def checksum(self) -> int:
        return self._checksum

    def _locate(self, rows: Indices) -> tuple[Indices, Indices, Indices]:
        """Returns the file of each row, and the start and the length of its content."""
        shards = self._shards(rows)
        starts = self._bounds[rows + shards] + HEAD
        return shards, starts, self._bounds[rows + shards + 1] - TAIL - starts

    def _are_remote(self, rows: Indices) -> np.ndarray:
        if len(self._remote) == len(self.paths):
            return np.ones(len(rows), bool)
        return np.isin(self._shards(rows), list(self._remote))

    def _start(self, rows: Indices) -> _Fetch:
        rows, turns = np.unique(rows, return_index=True)
        return _Fetch(rows, ranges.Download(self._remote, *self._locate(rows), turns))

    def _downloaded(self, rows: Indices) -> np.ndarray:
        """Takes `rows` from what has been fetched ahead, and asks for the others now."""
        contents, missing = np.empty(len(rows), object), np.arange(len(rows))
        with self._lock:
            fetches = [each for each in self._fetches if len(each.rows)]
        for fetch in fetches:
            places = np.searchsorted(fetch.rows, rows[missing])
            held = fetch.rows.take(places, mode="clip") == rows[missing]
            with contextlib.suppress(Exception):  # It is asked for again, and may fail then.
                contents[missing[held]] = fetch.download.take(places[held])
                missing = missing[~held]
        if len(missing):
            fetch = self._start(rows[missing])
            contents[missing] = fetch.download.take(np.searchsorted(fetch.rows, rows[missing]))
        return contents
