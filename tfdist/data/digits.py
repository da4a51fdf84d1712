"""Joins columns of numbers into a matrix, without rounding an id unnoticed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from tfdist.common.log import log


def as_matrix(columns: Mapping[Any, np.ndarray], fix: str) -> np.ndarray:
    """Returns [row, column] of `floatx`, or of int64 if that alone keeps every digit.

    Where neither does, a warning names the number, and gives `fix`.
    """
    dtype = np.dtype(keras.config.floatx())
    found = ((name, _rounded(column, dtype)) for name, column in columns.items())
    name, rounded = next((each for each in found if len(each[1])), ("", np.zeros(0)))
    if len(rounded) and all(map(_fits_int64, columns.values())):
        dtype = np.dtype(np.int64)
    elif len(rounded):
        log.warning(
            "Column %r holds %d, which becomes %.0f in a matrix of %s. That harms an id, but "
            "hardly a quantity. %s",
            *(name, rounded[0], dtype.type(rounded[0]), dtype, fix),
        )
    return np.stack(list(columns.values()), axis=1, dtype=dtype, casting="unsafe")


def _rounded(column: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The integers that `dtype` cannot hold."""
    if column.dtype.kind not in "iuO":
        return column[:0]
    with np.errstate(all="ignore"):
        return column[column.astype(dtype).astype(column.dtype) != column]


def _fits_int64(column: np.ndarray) -> bool:
    if column.dtype.kind == "f":
        return bool((column == np.rint(column)).all() and np.abs(column).max() < 2**53)
    return column.dtype.kind in "bi" or (column.dtype.kind == "u" and int(column.max()) < 2**63)
