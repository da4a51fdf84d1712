"""Turns the label columns of a table into class ids, numbers or a flag for each class."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from tfdist.data.classes import encode_labels, normalized
from tfdist.data.digits import as_matrix
from tfdist.data.examples import delivered, objects

if TYPE_CHECKING:
    from tfdist.data.files.table import Table

_NO_VALUE = ("na", "n/a", "#n/a", "nan", "null", "?", "-")
_SEPARATORS = "|;,"

type Named = tuple[np.ndarray, Sequence[str] | None]


def single_labels(table: Table, name: str, class_names: Sequence[str] | None) -> Named:
    is_number = table.is_number(name)
    if class_names is not None:
        text = table.text(name)
        if not is_number.all() or set(text) <= set(map(str, class_names)):
            return encode_labels(text, len(text), class_names)
    if is_number.mean() > 0.5:  # Then any other cell is a slip, and not a class.
        values = table.exact_numbers(name)
        if values.dtype == np.int64 and np.abs(values).max() < 2**31:
            return values.astype(np.int32), class_names
        return as_matrix({name: values}, "Number such labels from 0.")[:, 0], class_names
    text = table.text(name)
    _refuse_lists(table, name, text)
    check_spellings(table, name, text, np.arange(len(text)))
    return encode_labels(text, len(text), None)


def several_labels(
    table: Table, name: str, separator: str, class_names: Sequence[str] | None
) -> Named:
    """Returns [row, class], with 1 for each class that a cell lists. An empty cell lists none."""
    cells = enumerate(table.text(name, blank=""))
    found = [(row, part.strip()) for row, cell in cells for part in cell.split(separator)]
    if not (found := [each for each in found if each[1]]):
        raise ValueError(f"Column {name!r} of {table.path} is empty. Pass label=[] to ignore it.")
    rows, parts = np.array([row for row, _ in found]), objects([part for _, part in found])
    if class_names is None:
        check_spellings(table, name, parts, rows)
        if all(part.isdecimal() for part in set(parts)):  # Ids, which keep their places.
            class_names = list(map(str, range(1 + max(map(int, set(parts))))))
    ids, names = encode_labels(parts, len(parts), class_names)
    flags = np.zeros((table.num_rows, len(names or ())), np.float32)
    flags[rows, ids] = 1
    return delivered(flags), names


def check_spellings(table: Table, name: str, labels: np.ndarray, rows: np.ndarray) -> None:
    """Raises for a class in two spellings, or a word for a gap. `rows` is each label's row."""
    spellings: dict[str, str] = {}
    for each in dict.fromkeys(labels):
        key = unicodedata.normalize("NFKC", each).casefold().rstrip(".\0")
        other = spellings.setdefault(" ".join(key.split()), each)
        differs = normalized(other) != normalized(each)
        if differs or each.casefold() in _NO_VALUE:
            doubt = f"Other lines have {other!r}" if differs else "That looks like a gap"
            fix = f"{doubt}. Correct it, or list it in class_names if it is a class of its own."
            raise table.error_at(name, int(rows[labels.tolist().index(each)]), fix)


def _refuse_lists(table: Table, name: str, text: np.ndarray) -> None:
    classes = dict.fromkeys(text)
    for each in classes:
        for mark in _SEPARATORS:
            if mark in each and all(part.strip() in classes for part in each.split(mark)):
                fix = (
                    f"That lists several classes. Pass label_separator={mark!r}, or list it in "
                    "class_names if it is a class of its own."
                )
                raise table.error_at(name, text.tolist().index(each), fix)
