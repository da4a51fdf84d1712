"""Splits, subsets, class weights and balanced sampling."""

import collections

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.data.support import batches, in_order, whole
from tfdist.data import from_arrays, from_files
from tfdist.data.splitting import join


def test_the_first_part_gets_the_fraction_whatever_the_seed_of_the_order():
    first, second = map(in_order, from_arrays(np.arange(100), 8, seed=1).split(0.8))
    assert len(first) == 80 and sorted([*first, *second]) == list(range(100))
    assert list(second) != list(range(80, 100))
    other = from_arrays(np.arange(100), 8, seed=2)
    assert list(in_order(other.split(0.8)[1])) == list(second)
    assert list(in_order(other.split(0.8, seed=1)[1])) != list(second)


@settings(max_examples=60, phases=[Phase.generate])
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), min_size=1, max_size=40))
def test_join_finds_what_is_connected(pairs):
    units = [{row} for row in range(len(pairs))]
    for a, first in enumerate(pairs):
        for b, second in enumerate(pairs):
            if first[0] == second[0] or first[1] == second[1]:
                for row in (merged := units[a] | units[b]):
                    units[row] = merged
    found = join(list(np.array(pairs).T))
    assert [set(np.flatnonzero(found == unit)) for unit in found] == units


def test_groups_and_patients_stay_on_one_side_and_batches_keep_their_groups():
    patients = np.repeat(np.arange(20), 3)  # Some groups hold rows of two patients.
    first, second = from_arrays(np.arange(60), 4, groups=2).split(0.7, by=patients)
    assert len(in_order(first)) == 42
    assert not set(patients[in_order(first)]) & set(patients[in_order(second)])
    pairs = whole(first).reshape(-1, 2)
    assert (pairs[:, 0] % 2 == 0).all() and (pairs[:, 1] == pairs[:, 0] + 1).all()


def test_by_a_function_of_the_path_and_after_expand():
    paths = [f"p{patient}/{scan}" for patient in range(10) for scan in range(3)]
    pipeline = from_files(paths, 4).expand(lambda path: [path, path])
    for by in (lambda path: path[:2], [path[:2] for path in paths]):
        sides = [{path[:2] for path in in_order(side)} for side in pipeline.split(0.8, by=by)]
        assert list(map(len, sides)) == [8, 2] and not sides[0] & sides[1]


@pytest.mark.parametrize("given_labels", [True, False])
def test_stratified(given_labels):
    y = np.repeat([0, 1, 2], [100, 15, 5])
    pipeline = from_arrays((np.arange(120), np.eye(3)[y]), 8)
    _, second = pipeline.split(0.8, stratify=y if given_labels else True)
    assert in_order(second)[1].sum(axis=0).tolist() == [20, 3, 1]


def test_subset_keeps_its_order_and_that_within_groups():
    assert in_order(from_arrays(np.arange(9), 4).subset([7, 2, 5])).tolist() == [7, 2, 5]
    grouped = from_arrays(np.arange(8), 4, groups=2)
    assert in_order(grouped.subset([5, 4, 0, 1])).tolist() == [4, 5, 0, 1]
    assert in_order(grouped.subset(np.arange(8) > 3).subset(slice(2, None))).tolist() == [6, 7]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: p.subset([0, 1, 2]), "part of a group, without its row 3"),
        (lambda p: p.subset([0, 1, 0, 1]), "more than once"),
        (lambda p: p.subset([8, 9]), "from 0 to 7"),
        (lambda p: p.subset([]), "one or more"),
        (lambda p: p.split(80), "fraction=80"),
        (lambda p: p.split(0.5, by=[1] * 8), "leaves one side empty"),
        (lambda p: p.split(0.5, by=[1] * 7), r"by has shape \(7,\)"),
        (lambda p: p.split(0.5, by="patient"), "no column 'patient'"),
        (lambda p: p.split(0.5, stratify=np.linspace(0, 1, 8)), "fractions, not classes"),
        (lambda p: p.balanced(), "has no labels"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(from_arrays(np.arange(8), 4, groups=2))


def test_class_weights_follow_the_labels_that_the_pipeline_yields():
    pipeline = from_arrays((np.arange(8), np.array([0, 0, 0, 0, 0, 1, 2, 2])), 4)
    assert pipeline.class_weights() == pytest.approx({0: 8 / 15, 1: 8 / 3, 2: 8 / 6})
    merged = pipeline.map(lambda x, y: (x, min(y, 1)))
    assert merged.class_weights() == pytest.approx({0: 8 / 10, 1: 8 / 6})


def test_balanced_sampling():
    y = np.repeat([0, 1], [18, 2])
    pipeline = from_arrays((np.arange(20), y), 6, seed=0).balanced()
    epochs = [whole(pipeline, epoch) for epoch in range(9)]
    assert [labels.sum() for _, labels in epochs] == [10] * 9
    counts = collections.Counter(np.concatenate([rows for rows, _ in epochs]).tolist())
    assert counts == {row: 5 if row < 18 else 45 for row in range(20)}
    assert in_order(pipeline)[0].tolist() == list(range(20))

    drawn = pipeline.augment(lambda x, y, seed: seed[0])
    assert len({*whole(drawn, 0), *whole(drawn, 1)}) == 40  # A repeated row is augmented anew.
    halves = [batches(drawn, 1, shard, 2, 1) for shard in range(2)]
    joined = [np.concatenate(step).tolist() for step in zip(*halves, strict=True)]
    assert joined == [batch.tolist() for batch in batches(drawn, 1)[1:]]


def test_balanced_sampling_takes_whole_groups():
    y = np.repeat([0, 1], [12, 4])
    rows, labels = whole(from_arrays((np.arange(16), y), 4, groups=2).balanced())
    assert labels.sum() == 8 and (rows[::2] % 2 == 0).all() and (rows[1::2] == rows[::2] + 1).all()
    with pytest.raises(ValueError, match="groups of one size"):
        from_arrays((y[:3], y[:3]), 4, groups=[0, 0, 1]).balanced()


@pytest.mark.parametrize("seed", range(6))
def test_few_patients_of_unequal_size_come_close_to_the_fraction(seed):
    patients = np.repeat([0, 1, 2], [5, 80, 15])
    first, _ = from_arrays(patients, 8).split(0.8, by=patients, seed=seed)
    assert first.num_rows == 80
