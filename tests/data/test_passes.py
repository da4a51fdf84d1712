"""How a dataset reads ahead, and what it leaves uncopied."""

import itertools
import threading

import numpy as np
import tensorflow as tf

from tests.data.support import batches
from tfdist.data import datasets, from_arrays, passes


def test_the_next_batch_is_begun_before_this_one_is_done(monkeypatch):
    monkeypatch.setattr(datasets, "_BYTES_AT_ONCE", 0)
    second_is_begun = threading.Event()

    def wait_for_the_second(number):
        if number == 2:
            second_is_begun.set()
        assert number != 1 or second_is_begun.wait(60)
        return number

    pipeline = from_arrays(np.arange(4), 1, shuffle=False).map(wait_for_the_second)
    assert np.ravel(batches(pipeline, start_step=1)).tolist() == [1, 2, 3]


def test_more_passes_may_be_open_than_are_kept(monkeypatch):
    monkeypatch.setattr(datasets, "_BYTES_AT_ONCE", 0)
    monkeypatch.setattr(datasets, "_MOST_OPEN_PASSES", 1)
    pipeline = from_arrays(np.arange(40), 2).map(lambda n: -n)
    dataset = pipeline.dataset()
    found = list(zip(*(dataset.as_numpy_iterator() for _ in range(3)), strict=True))
    np.testing.assert_array_equal(found, [[batch] * 3 for batch in batches(pipeline)])


def test_small_batches_share_the_memory_of_their_block():
    dataset = from_arrays((np.zeros((64, 64), np.float32), None), 4).dataset()
    taken = list(dataset)
    addresses = [np.asarray(x).ctypes.data for x, _ in taken]
    assert {b - a for a, b in itertools.pairwise(addresses)} == {4 * 64 * 4}
    assert taken[0][1] is None


def test_a_function_may_write_into_what_a_graph_returned():
    def add_one(x):
        x += 1
        return x

    pipeline = from_arrays(np.ones((4, 2)), 4).map(tf.negative).map(add_one)
    assert not np.any(batches(pipeline))


def test_many_cores_each_take_whole_batches_in_order(monkeypatch):
    monkeypatch.setattr(datasets, "_BYTES_AT_ONCE", 0)
    monkeypatch.setattr(passes, "CORES", 8)
    together, sizes = threading.Barrier(8), {}

    def note(rows):
        sizes[rows[0]] = len(rows)
        if len(rows) > 1 and 64 <= rows[0] < 128:
            together.wait(60)
        return rows

    pipeline = from_arrays(np.arange(160), 8, shuffle=False).map(note, batched=True)
    assert np.ravel(batches(pipeline)).tolist() == list(range(160))
    assert [sizes[first] for first in range(64, 160, 8)] == [8] * 12
