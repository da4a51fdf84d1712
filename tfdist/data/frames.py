"""Turns a pandas DataFrame into arrays. It goes by columns, so that each keeps its type."""

from __future__ import annotations

from typing import Any

import numpy as np

from tfdist.data.digits import as_matrix

_FOR_IDS = "For ids, give the model a dict of inputs that are named after the columns."


def is_frame(value: Any) -> bool:
    return hasattr(value, "iloc") and hasattr(value, "columns")


def is_mixed(frame: Any) -> bool:
    """Whether some columns hold numbers and others do not, so that no one array can take all."""
    if len(set(frame.dtypes)) == 1 and frame.dtypes.iloc[0] != np.dtype(object):
        return False
    return len({_column(series, "").dtype == object for _, series in frame.items()}) > 1


def as_dict(frame: Any, name: str) -> dict[str, np.ndarray]:
    if not frame.columns.is_unique:
        twice = frame.columns[frame.columns.duplicated()][0]
        raise ValueError(f"{name} has several columns {twice!r}. Rename all but one.")
    return {key: _column(series, f"{name}[{key!r}]") for key, series in frame.items()}


def as_array(frame: Any, name: str) -> np.ndarray:
    """Returns [row, column], for a frame that is not mixed."""
    dtypes = set(frame.dtypes)
    if len(dtypes) < 2 and all(isinstance(d, np.dtype) and d.kind in "biufc" for d in dtypes):
        return np.asarray(frame)
    # Names may repeat, and only a warning needs them.
    keys = frame.columns if frame.columns.is_unique else range(frame.shape[1])
    series = (each for _, each in frame.items())
    columns = {k: _column(each, f"{name}[{k!r}]") for k, each in zip(keys, series, strict=True)}
    kinds = {column.dtype.kind for column in columns.values()}
    common = np.result_type(*(column.dtype for column in columns.values()))
    if common.kind != "f" and (len(kinds) == 1 or "b" not in kinds):
        return np.stack(list(columns.values()), axis=1)
    return as_matrix(columns, _FOR_IDS)


def _column(series: Any, name: str) -> np.ndarray:
    """Returns numbers, or else objects. Without a `name` it refuses nothing."""
    if isinstance(series.dtype, np.dtype) and series.dtype.kind in "biufc":
        return np.asarray(series)
    if name and series.dtype.kind in "Mm":
        raise TypeError(f"{name} has dtype {series.dtype}. Convert times to numbers first.")
    gaps = series.isna().to_numpy()
    values = (series[~gaps] if gaps.any() else series).infer_objects().to_numpy()
    if not gaps.any() or not name:
        return np.asarray(values)
    if values.dtype.kind == "f":
        return np.asarray(series.astype(values.dtype))
    raise ValueError(
        f"{name} has no value in row {gaps.argmax()}. Fill gaps with fillna, or drop their rows."
    )
