"""Lagged windows of time series as a source."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tfdist.common.arguments import whole_number
from tfdist.common.log import log
from tfdist.data.bad_files import some_of
from tfdist.data.builders.files import pipeline_of
from tfdist.data.examples import delivered, is_nested
from tfdist.data.ids import number_ids
from tfdist.data.permutation import Indices
from tfdist.data.pipeline import Pipeline
from tfdist.data.source import Columns, Draws, Source, checksum_of, stamp_of
from tfdist.data.subsets import PerRow


def from_series(
    series: Any,
    batch_size: int,
    *,
    lags: int | Sequence[int],
    horizon: int = 1,
    stride: int = 1,
    targets: Any = None,
    ids: ArrayLike | None = None,
    groups: int | PerRow | None = None,
    shuffle: bool = True,
    seed: int | None = None,
) -> Pipeline:
    """Makes a pipeline of windows of past and next values. No window spans two series.

    Args:
        series: An array of [time] or [time, feature], or a list of such arrays.
        batch_size: The number of rows in a step, over all replicas together.
        lags: How many past steps `x` holds, or a list of which ones. [1, 12] means the last and the
            twelfth last.
        horizon: How many steps `y` holds.
        stride: The number of steps from one window to the next.
        targets: What `y` is taken from, laid out like `series`. By default it is `series` itself.
        ids: For one array that holds several series, the series that each step belongs to.
        groups: Windows that must stay together and in order. Pass a run length, an id for each
            window, or a column's name.
        shuffle: Whether each epoch has a new order.
        seed: Selects the orders. By default it follows `keras.utils.set_random_seed`.

    Returns:
        A pipeline of `(x, y)`. `x` is [lag] or [lag, feature], oldest first. `y` is [horizon] or
        [horizon, feature], or just [feature] for a horizon of 1.
    """
    back = [whole_number("lags", lag) for lag in np.ravel(lags).tolist() or [0]]
    offsets = -np.unique(back)[::-1] if np.ndim(lags) else np.arange(-back[0], 0)
    values, lengths = _joined(series, "series", ids)
    wanted, target_lengths = (
        (values, lengths) if targets is None else _joined(targets, "targets", ids)
    )
    if not np.array_equal(lengths, target_lengths):
        raise ValueError(
            f"series has the lengths {lengths}, but targets has {target_lengths}. "
            "Pass a target for each step; tfdist does the shifting."
        )
    horizon, stride = whole_number("horizon", horizon), whole_number("stride", stride)
    source = SeriesSource(values, wanted, lengths, offsets, horizon, stride)
    return pipeline_of(source, batch_size, groups, None, shuffle, seed)


class SeriesSource(Source):
    """A source whose rows are windows of time series: past values, and the next values."""

    in_memory = True
    kept_together = "series"

    def __init__(
        self,
        values: np.ndarray,
        targets: np.ndarray,
        lengths: Indices,
        offsets: Indices,
        horizon: int,
        stride: int,
    ) -> None:
        self._values, self._targets, self._offsets, self._stride = values, targets, offsets, stride
        self._ahead = np.arange(horizon) if horizon > 1 or targets.ndim == 1 else np.array(0)
        self._horizon, self._starts = horizon, np.cumsum(lengths) - lengths
        span = horizon - offsets[0]
        counts = np.maximum((lengths - span) // stride + 1, 0)
        self._first_rows = np.cumsum(counts) - counts
        self.num_rows = int(counts.sum())
        if not self.num_rows:
            raise ValueError(
                f"A window spans {span} steps, but the longest series has {lengths.max()}. "
                "Pass fewer lags, a shorter horizon or a longer series."
            )
        if short := list(map(str, np.flatnonzero(counts == 0))):
            log.warning("Series %s are shorter than a window of %d steps.", some_of(short), span)

    def load(self, rows: Indices, draws: Draws) -> tuple[np.ndarray, np.ndarray]:
        series, time = self._locate(rows)
        now = self._starts[series] + time
        x = self._values.take(np.add.outer(now, self._offsets), axis=0)
        return delivered(x), delivered(self._targets.take(np.add.outer(now, self._ahead), axis=0))

    def columns(self) -> Columns:
        def located() -> tuple[Indices, Indices]:
            return self._locate(np.arange(self.num_rows))

        return {
            "series": lambda: located()[0],
            "target_times": lambda: np.add.outer(located()[1], [0, self._horizon - 1]),
        }

    def checksum(self) -> int:
        layout = np.r_[self._offsets, self._horizon, self._stride, self._starts]
        return checksum_of([self._values, self._targets, layout])

    def stamp(self) -> object:
        return stamp_of([self._values, self._targets])

    def _locate(self, rows: Indices) -> tuple[Indices, Indices]:
        """Each row's series, and the time in it of its first target."""
        series = np.searchsorted(self._first_rows, rows, "right") - 1
        return series, (rows - self._first_rows[series]) * self._stride - self._offsets[0]


def _joined(series: Any, name: str, ids: ArrayLike | None) -> tuple[np.ndarray, Indices]:
    several = is_nested(series) and np.ndim(series[0]) > 0
    if isinstance(series, list) and series and isinstance(series[0], list):
        raise TypeError(
            f"{name} is a list of lists, which may be several series or the steps of one. "
            "Pass a list of arrays, or one array of [time, feature]."
        )
    parts = [np.asarray(part) for part in (series if several else [series])]
    for index, part in enumerate(parts):
        which = f"{name}[{index}]" if several else name
        if part.dtype.kind not in "biuf" or not part.ndim or part.shape[1:] != parts[0].shape[1:]:
            raise ValueError(
                f"{which} is {part.dtype} of shape {part.shape}. Pass numbers of [time] or "
                "[time, feature], with the same features in each series and no column of dates."
            )
        if len(gaps := np.argwhere(~np.isfinite(part))):
            raise ValueError(
                f"{which} has {part[tuple(gaps[0])]} at step {gaps[0, 0]}. "
                "Fill the gap, or pass the stretches around it as separate series."
            )
    if ids is None:
        return np.concatenate(parts) if several else parts[0], np.array(list(map(len, parts)))
    if several:
        raise ValueError(f"ids was given, but {name} is a list of series already. Leave it out.")
    codes = number_ids(ids, len(parts[0]), "ids")
    return parts[0][np.argsort(codes, kind="stable")], np.bincount(codes)
