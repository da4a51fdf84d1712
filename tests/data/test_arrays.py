import keras
import numpy as np
import pytest
import tensorflow as tf

from tfdist.data import from_arrays


def rows_of(dataset):
    return [batch.numpy().tolist() for batch in dataset]


def test_source_order_with_a_short_last_batch():
    pipeline = from_arrays(np.arange(5), 2, shuffle=False)
    assert rows_of(pipeline.dataset()) == [[0, 1], [2, 3], [4]]
    assert rows_of(pipeline.dataset(start_step=2)) == [[4]]
    assert rows_of(pipeline.dataset(start_step=3)) == []
    assert pipeline.steps_per_epoch == len(pipeline.dataset()) == 3


@pytest.mark.parametrize("groups", [None, 2, list("abacbdeefghhhijkllmnnn")])
@pytest.mark.parametrize("shards", [2, 5])
def test_shards_join_to_the_global_batch(groups, shards):
    pipeline = from_arrays(np.arange(22), 6, groups=groups, seed=3)
    slices = [rows_of(pipeline.dataset(1, shard, shards)) for shard in range(shards)]
    joined = [[row for part in step for row in part] for step in zip(*slices, strict=True)]
    assert joined == rows_of(pipeline.dataset(1))


def test_structure_and_dtypes():
    x = {"real": np.ones((3, 2)), "word": ["a", "é", "c"], "absent": None}
    pipeline = from_arrays((x, np.arange(3, dtype=">i2")), 2, shuffle=False)
    batch, labels = next(iter(pipeline.dataset()))
    assert (batch["real"].dtype, batch["absent"], labels.numpy().tolist()) == (
        tf.float32,
        None,
        [0, 1],
    )
    assert batch["word"].numpy().tolist() == [b"a", "é".encode()]


def test_arrays_are_not_copied_whatever_their_layout(tmp_path):
    mapped = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (4, 2))
    strided = np.zeros((4, 6), np.float32)[:, ::3]
    pipeline = from_arrays((mapped, strided), 4)
    mapped[:], strided[:] = 1, 2
    first, second = next(iter(pipeline.dataset()))
    assert (first.numpy() == 1).all() and (second.numpy() == 2).all()


def test_the_default_seed_follows_keras():
    def order(seed):
        keras.utils.set_random_seed(seed)
        return rows_of(from_arrays(np.arange(20), 20).dataset())

    assert order(1) == order(1) != order(2)


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ((np.ones(4), np.ones(3)), {}, r"arrays\[0\] has 4 rows, arrays\[1\] has 3 rows\. Give"),
        (np.ones((0, 2)), {}, "empty: arrays has 0 rows"),
        ((), {}, "holds no array"),
        ("data.npy", {}, "arrays is a single str"),
        ([[[1, 2]], [[3]]], {}, "differ in more than their length"),
        (["a", None], {}, "type NoneType, str"),
        (tf.sparse.from_dense([[1], [0]]), {}, "SparseTensor.*dense"),
        (np.ones(8), {"batch_size": 0}, "batch_size=0 .*at least 1"),
        (np.ones(8), {"batch_size": 2.0}, r"batch_size=2\.0 .*whole number"),
        (np.ones(8), {"seed": -1}, "seed=-1"),
        (np.ones(7), {"groups": 2}, "groups=2 does not divide the 7 rows"),
        (np.ones(9), {"groups": 3}, "batch_size=4 .*such as 6"),
        (np.ones(8), {"groups": [0] * 7}, r"groups has shape \(7,\), but there are 8 rows"),
        (np.ones(8), {"groups": [0] * 8}, "batch_size=4 .*at least 8"),
        (np.ones(2), {"groups": [1, np.nan]}, r"groups\[1\] is nan"),
        (np.ones(2), {"groups": ["a", None]}, r"groups\[1\] is None"),
        (np.ones(2), {"groups": np.array(["a", 1], object)}, r"groups\[1\] is 1.*all numbers"),
    ],
)
def test_bad_input(arrays, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        from_arrays(arrays, **{"batch_size": 4, **options})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shard": 2, "num_shards": 2}, "from 0 to 1"),
        ({"start_step": 3}, "at most 2"),
        ({"epoch": -1}, "epoch=-1"),
    ],
)
def test_bad_position(options, message):
    with pytest.raises(ValueError, match=message):
        from_arrays(np.ones(8), 4).dataset(**options)
