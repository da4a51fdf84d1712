"""The columns of one or more files, by name, as text or as numbers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfdist.common.arguments import one_of
from tfdist.data.classes import normalized

_NUMBER = r"^[-+]?(\d+{0}?\d*|{0}\d+)([eE][-+]?\d+)?$"
_WHOLE = r"^[-+]?\d+([.,]0*)?$"


class TableFile(Protocol):
    """One file of a table."""

    path: str
    header: list[str]
    num_rows: int

    def column(self, index: int) -> Any:
        """An Arrow array. An empty cell is a null, NaN or the empty text."""

    def place(self, row: int) -> str:
        """Where a user finds that row, such as "line 3 of a.csv"."""


class Table:
    """The rows of several files, one after another. Columns go by name, in any case."""

    def __init__(self, files: Sequence[TableFile], decimal: str = ".") -> None:
        one_of("decimal", decimal, (".", ","))
        self.path = files[0].path + " and the other files" * (len(files) > 1)
        self.files, self._decimal = [each for each in files if each.num_rows], decimal
        if not self.files:
            raise ValueError(f"{files[0].path} has a header but no rows. Pass at least one.")
        *self.starts, self.num_rows = np.cumsum([0, *(f.num_rows for f in self.files)]).tolist()
        self._names: dict[str, str] = {}
        for name in filter(None, (name for file in self.files for name in file.header)):
            self._names.setdefault(key_of(name), name)
        self.names = list(self._names.values())
        self._columns: dict[str, Any] = {}
        self._may_be_empty: set[str] = set()

    def has(self, name: str) -> bool:
        return key_of(name) in self._names

    def require(self, names: Iterable[str]) -> None:
        for name in names:
            for file in self.files:
                _index(file, name)

    @staticmethod
    def same(name: str, other: str) -> bool:
        return key_of(name) == key_of(other)

    def stored_kind(self, name: str) -> str:
        """How the files store a column: "text", "bytes", "int", "float", "bool" or "list"."""
        stored = self._column(name).type
        tests = {"int": pa.types.is_integer, "float": pa.types.is_floating}
        tests |= {"bool": pa.types.is_boolean, "list": pa.types.is_large_list}
        tests |= {"bytes": pa.types.is_large_binary}
        return next((kind for kind, test in tests.items() if test(stored)), "text")

    def holds_lists(self, name: str) -> bool:
        return self.stored_kind(name) == "list"

    def is_blank(self, name: str) -> np.ndarray:
        return np.asarray(_blanks(self._column(name)))

    def is_empty(self, name: str) -> bool:
        return bool(self.is_blank(name).all())

    def fill(self, name: str, value: str | float) -> None:
        """Writes `value` into the empty cells of a column."""
        cells = self._column(name)
        if value == "":
            self._may_be_empty.add(key_of(name))
        if not pc.any(blanks := _blanks(cells)).as_py():
            return
        filler = pa.scalar(value)
        if self.stored_kind(name) != "text" and not isinstance(value, str):
            with contextlib.suppress(pa.ArrowInvalid):  # Such as 0.5 among integers.
                self._columns[key_of(name)] = pc.if_else(blanks, filler.cast(cells.type), cells)
                return
        text = filler.cast(pa.string()).as_py()
        text = text if isinstance(value, str) else text.replace(".", self._decimal)
        self._columns[key_of(name)] = pc.if_else(blanks, text, self._as_text(name, cells))

    def values(self, name: str) -> np.ndarray:
        """A column as the files store it. A list is an array."""
        return np.asarray(self._cells(name, None).to_numpy())

    def cell(self, name: str, row: int) -> Any:
        return self._column(name)[row].as_py()

    def items(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """For a column of lists, returns all their items, and the length of each list."""
        cells = self._column(name)
        inner, shape = pc.list_flatten(cells), list[int]()
        while pa.types.is_large_list(inner.type) and not inner.null_count:
            if len(lengths := pc.unique(pc.list_value_length(inner))) != 1:
                raise self.error_at(name, 0, "Give all inner lists of the column one length.")
            inner, shape = pc.list_flatten(inner), [*shape, lengths[0].as_py()]
        if cells.null_count or inner.null_count:
            row = next(at for at, cell in enumerate(cells.to_pylist()) if _has_gap(cell))
            raise self.error_at(name, row, "Write a list without gaps there.")
        return inner.to_numpy().reshape(-1, *shape), pc.list_value_length(cells).to_numpy()

    def text(self, name: str, blank: str | None = None) -> np.ndarray:
        """`blank` stands for an empty cell, here and below. Without it, one is an error."""
        return np.asarray(self._as_text(name, self._cells(name, blank)).to_numpy())

    def matches(self, name: str, pattern: str, blank: str | None = None) -> np.ndarray:
        cells = self._as_text(name, self._cells(name, blank))
        return np.asarray(pc.match_substring_regex(cells, pattern))

    def is_number(self, name: str, blank: str | None = None) -> np.ndarray:
        """Whether each cell looks like a number, with either decimal mark."""
        if (kind := self.stored_kind(name)) != "text":
            return ~self.is_blank(name) & (kind in ("int", "float"))
        return self.matches(name, _NUMBER.format("[.,]"), blank)

    def is_whole(self, name: str, blank: str | None = None) -> np.ndarray:
        """Whether each cell is a whole number with all its digits, unlike "1.2E+11"."""
        return self.matches(name, _WHOLE, blank)

    def numbers(self, name: str, blank: str | None = None) -> np.ndarray:
        cells = self._cells(name, blank)
        if pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type):
            return np.asarray(cells.to_numpy(), np.float64)
        cells = self._as_text(name, cells)
        fits = pc.match_substring_regex(cells, _NUMBER.format(f"[{self._decimal}]"))
        if len(wrong := np.flatnonzero(~np.asarray(fits))):
            other = "," if self._decimal == "." else "."
            hint = f", or pass decimal={other!r}" if self.is_number(name, blank)[wrong[0]] else ""
            if not self.is_number(name, blank).any():
                hint = ", or pass as_dict=True for features of text"
            raise self.error_at(name, wrong[0], f"Write a plain number there{hint}.")
        cells = pc.utf8_ltrim(pc.replace_substring(cells, ",", "."), "+")
        return np.asarray(cells.cast(pa.float64()))

    def exact_numbers(self, name: str) -> np.ndarray:
        """Like `numbers`, but whole ones are integers: Python's, if int64 is too narrow."""
        if self.stored_kind(name) == "int":
            whole = self.values(name)
            return whole.astype(np.int64 if int(whole.max()) < 2**63 else object, copy=False)
        values = self.numbers(name)
        if not (values == np.rint(values)).all():
            return values
        if np.abs(values).max() < 2**53:
            return values.astype(np.int64)
        if self.stored_kind(name) != "text" or not self.is_whole(name).all():
            return values
        digits = pc.replace_substring_regex(self._column(name), r"^\+|[.,]0*$", "")
        try:
            return np.asarray(digits.cast(pa.int64()))
        except pa.ArrowInvalid:
            return np.array(list(map(int, digits.to_pylist())), object)

    def error_at(self, name: str, row: int, fix: str) -> ValueError:
        found = "is empty" if self.is_blank(name)[row] else f"holds {self.cell(name, row)!r:.200}"
        index = int(np.searchsorted(self.starts, row, "right")) - 1
        place = self.files[index].place(int(row) - self.starts[index])
        return ValueError(f"In {place}, column {name!r} {found}. {fix}")

    def _column(self, name: str) -> Any:
        if (key := key_of(name)) not in self._columns:
            parts = [pa.table([file.column(_index(file, name))], [key]) for file in self.files]
            try:
                self._columns[key] = pa.concat_tables(parts, promote_options="permissive")[0]
            except pa.ArrowException as error:
                types = {str(p[0].type): f.path for p, f in zip(parts, self.files, strict=True)}
                found = " and ".join(f"{kind} in {path}" for kind, path in types.items())
                raise ValueError(f"Column {name!r} is {found}. Give it one type.") from error
        return self._columns[key]

    def _cells(self, name: str, blank: str | None) -> Any:
        cells = self._column(name)
        if (row := pc.index(blanks := _blanks(cells), True).as_py()) < 0:
            return cells
        if blank is None and key_of(name) not in self._may_be_empty:
            raise self.error_at(name, row, "Fill it in, or remove the line.")
        return pc.if_else(blanks, blank or "", self._as_text(name, cells))

    def _as_text(self, name: str, cells: Any) -> Any:
        if pa.types.is_string(cells.type):
            return cells
        try:
            return cells.cast(pa.large_string())
        except pa.ArrowException:
            fix = "That is neither text nor a number. Pass as_dict=True, or leave the column out."
            raise self.error_at(name, 0, fix) from None


def key_of(name: str) -> str:
    """What the spellings of one column's name have in common."""
    return " ".join(normalized(name).casefold().split())


def _index(file: TableFile, name: str) -> int:
    keys = list(map(key_of, file.header))
    if keys.count(key := key_of(name)) > 1:
        raise ValueError(f"{file.path} has several columns {name!r}. Rename all but one.")
    if key not in keys:
        raise ValueError(
            f"{file.path} has no column {name!r}. Its header names "
            f"{', '.join(map(repr, file.header[:20]))}."
        )
    return keys.index(key)


def _has_gap(cell: Any) -> bool:
    return cell is None or (isinstance(cell, list) and any(map(_has_gap, cell)))


def _blanks(cells: Any) -> Any:
    if pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type):
        return pc.equal(cells, "").fill_null(True)
    return pc.is_null(cells, nan_is_null=True)
