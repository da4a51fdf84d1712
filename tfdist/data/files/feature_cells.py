"""Turns the feature columns of a table into a matrix, or each into an array of its own type."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tfdist.data.digits import as_matrix
from tfdist.data.examples import cut_into_rows, delivered

if TYPE_CHECKING:
    from tfdist.data.files.table import Table

type Features = str | Sequence[str] | Mapping[str, type | None]
type Blank = str | float | Mapping[str, str | float] | None

_TRUTH = "(?i)^(true|false)$"
_TRUE, _FALSE = "(?i)^(true|t|yes|y|1([.,]0*)?)$", "(?i)^(false|f|no|n|0([.,]0*)?)$"
_INTEGER = r"^[-+]?\d+$"
_CODE = r"^0\d+$"  # Such as a postcode, whose leading zero counts.


def matrix(table: Table, names: Sequence[str], blank: Blank) -> np.ndarray:
    """Returns [row, column] of numbers. True is 1, and false is 0."""
    columns: dict[str, np.ndarray] = {}
    for name in names:
        is_truth = _is_truth(table, name)
        fill(table, name, blank)
        # A column may be named twice.
        key = name if name not in columns else f"{name} {len(columns)}"
        columns[key] = _booleans(table, name) if is_truth else table.exact_numbers(name)
    return as_matrix(columns, "For ids, pass as_dict=True, which gives each column its own type.")


def column(table: Table, name: str, kind: type | None, blank: Blank) -> np.ndarray:
    """Returns a column as `kind`, which is by default the type that its cells have."""
    if kind not in (None, int, float, bool, str):
        raise TypeError(f"features[{name!r}] is {kind!r}. Pass int, float, bool, str or None.")
    if table.stored_kind(name) in ("list", "bytes"):
        return _stacked(table, name, kind)
    is_given, kind = kind is not None, kind or _type_of(table, name)
    if kind is str:
        # A number is meant for the columns of numbers.
        is_meant = isinstance(blank, str | Mapping)
        fill(table, name, blank if is_meant else None, required=False)
        table.fill(name, "")
        return table.text(name)
    fill(table, name, blank)
    if kind is bool:
        return _booleans(table, name)
    if kind is float:
        return delivered(table.numbers(name))
    values = table.exact_numbers(name)
    if not is_given and values.dtype != np.int64:
        return table.text(name) if values.dtype == object else delivered(values)
    if table.stored_kind(name) == "text" or values.dtype.kind == "f":
        for row in np.flatnonzero(~table.is_whole(name))[:1]:
            raise table.error_at(name, row, "Write a whole number there, with all its digits.")
    if values.dtype != np.int64:
        row = int(np.abs(values).argmax())
        raise table.error_at(name, row, "That is too long for int64. Give the column the type str.")
    return values


def is_numeric(table: Table, name: str, share: float = 0.5) -> bool:
    """Whether a matrix takes a column: over `share` of its cells are numbers, or all are truths."""
    filled = ~table.is_blank(name)
    return bool(table.is_number(name, "").sum() > share * filled.sum()) or _is_truth(table, name)


def fill(table: Table, name: str, blank: Blank, required: bool = True) -> None:
    """Writes `blank` into a column's empty cells. If it has none for them, they may be an error."""
    if isinstance(blank, Mapping):
        table.require(blank)
        blank = next((value for key, value in blank.items() if table.same(key, name)), None)
    if blank is not None:
        table.fill(name, blank)
    elif required:
        for row in np.flatnonzero(table.is_blank(name))[:1]:
            fix = "Fill it in, or pass what such cells stand for as blank=."
            raise table.error_at(name, row, fix)


def _is_truth(table: Table, name: str) -> bool:
    if (stored := table.stored_kind(name)) != "text":
        return stored == "bool"
    filled = ~table.is_blank(name)
    if not filled.any() or table.cell(name, int(filled.argmax()))[0].lower() not in "tf":
        return False  # That spares a pass over each column of numbers.
    return bool(table.matches(name, _TRUTH, "")[filled].all())


def _type_of(table: Table, name: str) -> type:
    if _is_truth(table, name):
        return bool
    if (stored := table.stored_kind(name)) != "text":
        return int if stored == "int" else float
    filled = ~table.is_blank(name)
    is_number = table.is_number(name, "")[filled]
    if not is_numeric(table, name) or table.matches(name, _CODE, "").any():
        return str
    if not is_number.all():
        fix = (
            "Most of the column is numbers. Correct that, empty the cell, or give the column's "
            f"type, as in features={{{name!r}: str}}."
        )
        raise table.error_at(name, np.flatnonzero(filled)[is_number.argmin()], fix)
    if table.matches(name, _INTEGER, "")[filled].all():
        return int
    # pandas writes integers as "123456789.0" once one of them is missing.
    is_long = table.matches(name, r"^[-+]?\d{8}", "").any()
    return int if is_long and table.is_whole(name, "")[filled].all() else float


def _booleans(table: Table, name: str) -> np.ndarray:
    is_true = table.matches(name, _TRUE)
    for row in np.flatnonzero(~is_true & ~table.matches(name, _FALSE))[:1]:
        raise table.error_at(name, row, "Write true or false there.")
    return is_true


def _stacked(table: Table, name: str, kind: type | None) -> np.ndarray:
    """Returns lists of one length as [row, item], and others as an array of arrays."""
    if not table.holds_lists(name):
        return table.values(name)
    items, lengths = table.items(name)
    items = delivered(items if kind is None else items.astype(kind))
    if lengths.min() == lengths.max():
        return items.reshape(len(lengths), lengths[0], *items.shape[1:])
    return cut_into_rows(items, lengths)
