import numpy as np
import pytest

from tests.data.support import in_order
from tfdist.data import from_series


def windows(*arguments, **options):
    return [part.tolist() for part in in_order(from_series(*arguments, 4, **options))]


def test_windows_by_hand():
    assert windows([1, 2, 3, 4], lags=2) == [[[1, 2], [2, 3]], [[3], [4]]]
    assert windows(np.arange(9), lags=[1, 3], horizon=2, stride=3) == [
        [[0, 2], [3, 5]],
        [[3, 4], [6, 7]],
    ]
    table = np.array([[1, 10], [2, 20], [3, 30]])
    assert windows(table, lags=2) == [[[[1, 10], [2, 20]]], [[3, 30]]]
    assert windows(table, lags=2, targets=table[:, 1])[1] == [[30]]


def test_no_window_crosses_into_the_next_series(caplog):
    expected = [[[1, 2], [10, 11], [11, 12]], [[3], [12], [13]]]
    assert windows([np.arange(1, 4), np.array([7]), np.arange(10, 14)], lags=2) == expected
    assert "Series 1 are shorter" in caplog.text
    assert windows([1, 10, 2, 11, 3, 12, 13], lags=2, ids=list("abababb")) == expected


def test_a_split_goes_by_time_and_shares_no_target():
    pipeline = from_series([np.arange(14), np.arange(100, 124)], 4, lags=2, horizon=3)
    earlier, later = (set(in_order(side)[1].ravel()) for side in pipeline.split(0.8))
    assert earlier == {*range(2, 10), *range(102, 118)}
    assert later == {*range(10, 14), *range(118, 124)}
    assert {side.num_rows for side in pipeline.split(0.5, by="series")} == {10, 20}


@pytest.mark.parametrize(
    ("series", "options", "message"),
    [
        ([1, 2], {}, "spans 3 steps, but the longest series has 2"),
        ([1, np.nan, 3], {}, "nan at step 1"),
        ([[1, 2, 3], [4, 5, 6]], {}, "list of lists"),
        (["2020-01", "2020-02"], {}, "no column of dates"),
        ([1, 2, 3], {"lags": 0}, "lags=0"),
        ([1, 2, 3], {"targets": [1]}, "a target for each step"),
    ],
)
def test_bad_input(series, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        from_series(series, 4, **{"lags": 2, **options})
