"""Records that are spread over several files."""

from __future__ import annotations

import os
from collections.abc import Sequence

import numpy as np

from tfdist.data.bad_files import BadFiles
from tfdist.data.examples import objects
from tfdist.data.permutation import Indices
from tfdist.data.source import Columns, Source, checksum_of


class ShardedSource(Source):
    """The base of sources whose records are spread over files, and numbered across them."""

    def __init__(self, paths: Sequence[str], counts: Sequence[int], bad_files: BadFiles) -> None:
        self.paths, self.bad_files = objects(paths), bad_files
        self._firsts = np.r_[0, np.cumsum(counts)]
        self.num_rows = int(self._firsts[-1])
        if not self.num_rows:
            raise ValueError(
                f"The data is empty: {paths[0]} holds no record, nor does any other file."
            )

    def columns(self) -> Columns:
        return {"path": lambda: np.repeat(self.paths, np.diff(self._firsts))}

    def file_of(self, row: int) -> str:
        return str(self.paths[self._shards(np.array(row))])

    def checksum(self) -> int:
        return checksum_of([objects(list(map(os.path.basename, self.paths))), self._firsts])

    def _shards(self, rows: Indices) -> Indices:
        return np.searchsorted(self._firsts, rows, "right") - 1
