import collections
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tfdist.data.order import EqualGroups, make_order, pack, share_out
from tfdist.data.permutation import permute


@st.composite
def layouts(draw):
    """An order, with each row's group id."""
    if draw(st.booleans()):
        size, groups = draw(st.integers(1, 5)), draw(st.integers(1, 60))
        order = make_order(size * groups, size * draw(st.integers(1, 12)), size)
        return order, np.arange(size * groups) // size
    ids = np.array(draw(st.lists(st.integers(0, 40), min_size=1, max_size=150)))
    return make_order(len(ids), np.bincount(ids).max() + draw(st.integers(0, 20)), ids), ids


def batches(order, seed, epoch, start=0):
    steps = order.steps(seed, epoch, start, order.steps_per_epoch(seed is not None))
    return [(rows, each.edges) for each in steps for rows in each.rows]


def assert_whole_groups(rows, ids):
    for group, members in itertools.groupby(rows, ids.__getitem__):
        assert list(members) == list(np.flatnonzero(ids == group))


@settings(max_examples=150)
@given(
    layouts(), st.none() | st.integers(0, 2**62), st.integers(0, 9), st.integers(1, 64), st.data()
)
def test_each_row_once_in_whole_groups(layout, seed, epoch, shards, data):
    order, ids = layout
    epoch_batches = batches(order, seed, epoch)
    assert len(epoch_batches) == order.steps_per_epoch(seed is not None)
    assert sorted(np.concatenate([rows for rows, _ in epoch_batches])) == list(range(len(ids)))
    for rows, edges in epoch_batches:
        assert 0 < len(rows) <= order.batch_size
        shares, pieces = share_out(edges, shards), pack(edges, order.share_size(shards))
        assert len(shares) == shards + 1 and len(pieces) <= shards + 1
        for bounds in (shares, pieces):
            assert bounds == sorted(bounds) and (bounds[0], bounds[-1]) == (0, len(rows))
            for start, stop in itertools.pairwise(bounds):
                assert_whole_groups(rows[start:stop], ids)

    start = data.draw(st.integers(0, len(epoch_batches)))
    later = [rows.tolist() for rows, _ in batches(order, seed, epoch, start)]
    assert later == [rows.tolist() for rows, _ in epoch_batches[start:]]


@pytest.mark.parametrize("groups", [None, 4, np.repeat(np.arange(80), [1, 2, 3, 4] * 20)])
def test_no_two_seeds_or_epochs_share_their_batches(groups):
    order = make_order(200, 20, groups)
    seen = {
        frozenset(frozenset(rows) for rows, _ in batches(order, seed, epoch))
        for seed, epoch in itertools.product(range(4), repeat=2)
    }
    assert len(seen) == 16


def test_small_shuffles_are_uniform():
    counts = collections.Counter(tuple(permute(np.arange(4), 4, seed)) for seed in range(2400))
    chi_squared = sum((count - 100) ** 2 / 100 for count in counts.values())
    assert len(counts) == 24 and chi_squared < 49.7  # p = 0.001 with 23 degrees of freedom


def test_neighbours_are_parted():
    shuffled = permute(np.arange(10_000), 10_000, 0)
    assert abs(np.corrcoef(shuffled[1:], shuffled[:-1])[0, 1]) < 0.04
    assert abs(np.corrcoef(shuffled, np.arange(10_000))[0, 1]) < 0.04


def test_seeking_among_billions_of_rows():
    (steps,) = EqualGroups(3_000_000_000, 64, 4).steps(1, 0, 40_000_000, 40_000_002)
    assert len(set(steps.rows.ravel())) == 128 and 2**31 < steps.rows.max() < 3_000_000_000


def test_cuts_by_hand():
    assert pack(np.arange(33), 11) == [0, 11, 22, 32]
    assert pack(np.array([0, 3, 4, 8, 9]), 4) == [0, 4, 8, 9]
    assert share_out(np.arange(10), 4) == [0, 3, 5, 7, 9]
    assert share_out(np.array([0, 4]), 3) == [0, 4, 4, 4]
