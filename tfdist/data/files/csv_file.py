"""Reads CSV files as people and spreadsheets save them."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tfdist.common.log import log
from tfdist.data.files import storage
from tfdist.data.files.table import key_of

_DELIMITERS = ",;\t|"
_CODECS = {"gz": "gzip", "bz2": "bz2", "zst": "zstd"}
_LINES_BEFORE_HEADER = 100
_TOTALS = re.compile(r"((grand|sub) ?)?(totals?|sum)( ?:| \(.*\))?", re.IGNORECASE)
_AMOUNT = re.compile(r"[-+]?[\d.,\s]+([eE][-+]?\d+)?")


class CsvFile:
    """The columns of a CSV file. Cells are text, without outer spaces.

    Arrow parses the cells. Python's `csv` only finds the header, and the line that an error names.
    """

    def __init__(self, path: str, wanted: Sequence[str], encoding: str) -> None:
        self.path = path
        try:
            self._text = _unpacked(path).decode(encoding).lstrip("\ufeff").encode()
        except UnicodeDecodeError as error:
            raise ValueError(
                f"{path} is not {encoding} text. Save it as 'CSV UTF-8', or pass its encoding, "
                "such as encoding='cp1252' or 'utf-16'."
            ) from error
        self._delimiter, self._header_lines, self.header = self._find_header(wanted)
        self._columns = self._parse(len(self.header))
        filled = np.logical_or.reduce([np.asarray(pc.not_equal(c, "")) for c in self._columns])
        if not filled.all():
            self._columns = [column.filter(filled) for column in self._columns]
        self.num_rows = int(filled.sum())
        if self.num_rows and self._ends_in_totals():
            log.warning("Leaving out the last line of %s, which holds totals.", path)
            self.num_rows -= 1
            self._columns = [column[: self.num_rows] for column in self._columns]

    def column(self, index: int) -> Any:
        return self._columns[index]

    def place(self, row: int) -> str:
        filled = (line for line, cells in self._body() if any(map(str.strip, cells)))
        return f"line {next(itertools.islice(filled, row, None))} of {self.path}"

    def _ends_in_totals(self) -> bool:
        """Whether the last row alone starts with a word such as "Total", before numbers only."""
        (column, word), *others = ((c, cell) for c in self._columns if (cell := c[-1].as_py()))
        if not _TOTALS.fullmatch(word) or not all(_AMOUNT.fullmatch(cell) for _, cell in others):
            return False
        return bool(pc.index(column, word).as_py() == self.num_rows - 1)

    def _stream(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(io.BytesIO(self._text), "utf-8", newline="")

    def _lines(self, delimiter: str) -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader(self._stream(), delimiter=delimiter, skipinitialspace=True)
        return ((reader.line_num, cells) for cells in reader)

    def _body(self) -> Iterator[tuple[int, list[str]]]:
        return (each for each in self._lines(self._delimiter) if each[0] > self._header_lines)

    def _find_header(self, wanted: Sequence[str]) -> tuple[str, int, list[str]]:
        """Returns the delimiter, the header's line number and the header's cells.

        The header is the first line that names the wanted columns and, unlike a title, is as wide
        as most.
        """
        best: tuple[Any, ...] = (-1,), ",", 0, []
        for delimiter in _DELIMITERS:
            try:
                lines = list(itertools.islice(self._lines(delimiter), _LINES_BEFORE_HEADER))
            except csv.Error as error:
                raise ValueError(f"{self.path} is not a CSV file: {error}.") from error
            rows = [(line, [cell.strip() for cell in cells]) for line, cells in lines]
            widths = [sum(map(bool, cells)) for _, cells in rows if any(cells)]
            usual = np.bincount(widths).argmax() if widths else 0
            for line, cells in rows:
                width = sum(map(bool, cells))
                named = len(set(map(key_of, wanted)) & set(map(key_of, cells)))
                # A table that was saved with its index has no name for that.
                wide = width >= max(usual - (cells[:1] == [""]), 1)
                if (named or wide) and cells[:1] != ["sep="]:
                    score = named, not _all_numbers(cells), -line if named else 0, width
                    best = max(best, (score, delimiter, line, cells), key=lambda each: each[0])
                    if named == len(set(map(key_of, wanted))):
                        break
        _, delimiter, line, header = best
        if missing := [name for name in wanted if key_of(name) not in map(key_of, header)]:
            raise ValueError(
                f"{self.path} has no column {missing[0]!r}. Its header names "
                f"{', '.join(map(repr, header[:20])) or 'none'}."
            )
        if _all_numbers(header):
            raise ValueError(f"{self.path} has no header. Add a first line that names the columns.")
        return delimiter, line, header

    def _parse(self, width: int) -> list[Any]:
        """Returns the columns below the header, with short lines padded."""
        start = len("".join(itertools.islice(self._stream(), self._header_lines)).encode())
        body, before_cell = memoryview(self._text)[start:], f"{self._delimiter}\r\n".encode()
        # Arrow takes a quote after a space for text, so spaces before a quoted cell must go.
        if b' "' in self._text and re.search(rb' "(?<![^ %s] ")' % before_cell, body):
            body = memoryview(re.sub(rb'(?<![^%s]) *((?:"[^"]*"?)+)' % before_cell, rb"\1", body))
        try:
            columns = self._read(body, width).columns
        except pa.ArrowInvalid:
            columns = [each.fill_null("") for each in self._read_uneven(body, width).columns]
        columns = list(map(pc.utf8_trim_whitespace, columns))
        if any(pc.any(pc.not_equal(extra, "")).as_py() for extra in columns[width:]):
            line, cells = next(each for each in self._body() if "".join(each[1][width:]).strip())
            raise ValueError(
                f"Line {line} of {self.path} has {len(cells)} cells, but the header has {width}. "
                f"Put quotes around a cell that holds {self._delimiter!r}."
            )
        return columns[:width]

    def _read_uneven(self, body: memoryview, width: int) -> Any:
        """Reads the rows of each width on their own, as Arrow needs, and restores their order."""
        skipped: list[Any] = []
        parts = [self._read(body or b"\n", width, skipped)]
        skipped.sort(key=lambda row: row.actual_columns)
        for count, rows in itertools.groupby(skipped, lambda row: row.actual_columns):
            parts.append(self._read("\n".join(row.text for row in rows).encode(), count, []))
        table = pa.concat_tables(parts, promote_options="default")
        places = [row.number - 1 for row in skipped]
        return table.take(np.argsort(np.r_[np.delete(np.arange(len(table)), places), places]))

    def _read(self, text: bytes | memoryview, width: int, skipped: Any = None) -> Any:
        """Parses rows of `width` cells. Any other row raises, or joins the list `skipped`."""
        names = list(map(str, range(width)))
        read = pa.csv.ReadOptions(column_names=names)
        parse = pa.csv.ParseOptions(delimiter=self._delimiter, newlines_in_values=True)
        if skipped is not None:  # Rows get numbers only on one thread, and must fit a block.
            read.use_threads, read.block_size = False, min(len(text), 1 << 30)
            parse.invalid_row_handler = lambda row: skipped.append(row) or "skip"
        convert = pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
        return pa.csv.read_csv(pa.BufferReader(text), read, parse, convert)


def _unpacked(path: str) -> bytes:
    content = storage.read_bytes(path)
    if content.startswith(b"PAR1") and content.endswith(b"PAR1"):
        raise ValueError(f"{path} is a Parquet file. Read it with from_parquet.")
    if (codec := _CODECS.get(path.rpartition(".")[2].lower())) is None:
        return content
    try:
        return bytes(pa.input_stream(pa.py_buffer(content), compression=codec).read())
    except OSError as error:
        raise ValueError(f"{path} cannot be unpacked: {error}. Fetch it again.") from error


def _all_numbers(cells: list[str]) -> bool:
    return all(cell.lstrip("+-.,")[:1].isdigit() for cell in cells)
