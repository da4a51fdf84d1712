"""Reads a Parquet file, column by column."""

from __future__ import annotations

import contextlib
import re
import urllib.parse
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tfdist.data.files import storage

_PARTITION = re.compile(r"([^/=]+)=([^/]*)/")
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


class ParquetFile:
    """The columns of a Parquet file, and those that its folders' names stand for."""

    def __init__(self, path: str, root: str) -> None:
        """Only the folders below `root` count."""
        self.path = path
        with self._opened() as file:
            self._metadata, schema = file.metadata, file.schema_arrow
        self.num_rows = int(self._metadata.num_rows)
        # pandas stores an unnamed index as a column, which is no feature.
        self._stored = [name for name in schema.names if not name.startswith("__index_level_")]
        found = _PARTITION.findall(path.removeprefix(root))
        parts = {name: value for name, value in found if name not in self._stored}
        self._partitions = [urllib.parse.unquote(each) for each in parts.values()]
        self.header = [*self._stored, *parts]

    def column(self, index: int) -> Any:
        if index >= len(self._stored):
            value = self._partitions[index - len(self._stored)]
            return pa.repeat("" if value == _NO_VALUE else value, self.num_rows)
        with self._opened(self._metadata) as file:
            cells = file.read([self._stored[index]])[self._stored[index]]
        try:
            return cells.cast(_plain(cells.type))
        except pa.ArrowException:
            raise ValueError(
                f"Column {self._stored[index]!r} of {self.path} is of type {cells.type}. Store "
                "its parts as columns of their own, or leave it out."
            ) from None

    def place(self, row: int) -> str:
        return f"row {row} of {self.path}"

    @contextlib.contextmanager
    def _opened(self, metadata: Any = None) -> Iterator[Any]:
        with storage.open_file(self.path) as file:
            try:
                yield pq.ParquetFile(file, metadata=metadata)
            except (pa.ArrowInvalid, OSError) as error:
                raise ValueError(
                    f"{self.path} cannot be read as Parquet: {error} Fetch it again, or leave it "
                    "out. For a CSV file, call from_csv."
                ) from error


def _plain(stored: Any) -> Any:
    """The type in which a column is handed on. Times and decimals are text, as in a CSV file."""
    kinds = pa.types
    if kinds.is_dictionary(stored):
        return _plain(stored.value_type)
    if kinds.is_list(stored) or kinds.is_large_list(stored) or kinds.is_fixed_size_list(stored):
        return pa.large_list(_plain(stored.value_type))
    if kinds.is_binary(stored) or kinds.is_large_binary(stored) or kinds.is_binary_view(stored):
        return pa.large_binary()
    is_kept = kinds.is_integer, kinds.is_floating, kinds.is_boolean, kinds.is_null
    return stored if any(test(stored) for test in is_kept) else pa.large_string()
