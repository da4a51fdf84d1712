"""Predictions batch by batch, and the memory that predictions take."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfdist
from tests.support import assert_close, build_on, compiled, mlp, normal, python
from tfdist.testing import run_on_cluster

X = normal(37, 4)
IDS = 10**12 + np.arange(37)


@pytest.fixture(scope="module")
def model():
    return build_on(2, mlp)


@pytest.fixture(scope="module")
def expected():
    return build_on(None, mlp)(X).numpy()


def collected(batches):
    outputs, known = zip(*batches, strict=True)
    columns = {name: np.concatenate([each[name] for each in known]) for name in known[0]}
    return np.concatenate(outputs), columns, list(map(len, outputs))


def write_table(folder):
    lines = (",".join(map(str, [id_, id_ % 9, *row])) for id_, row in zip(IDS, X, strict=True))
    (folder / "x.csv").write_text("\n".join(["id,group,a,b,c,d", *lines]))
    return str(folder / "x.csv")


@pytest.mark.parametrize(
    "data",
    [
        lambda: (X, 10),
        lambda: (tf.data.Dataset.from_tensor_slices(X).batch(10),),
        lambda: (iter(np.split(X, [10, 20, 30])),),
    ],
)
def test_batches_join_to_keras_s_predictions(model, expected, data):
    outputs, known, sizes = collected(tfdist.predict_batches(model, *data()))
    assert_close(outputs, expected)
    assert sizes == [10, 10, 10, 7] and known["row"].tolist() == list(range(37))


@pytest.mark.parametrize("groups", [None, "group"])
def test_columns_go_with_their_rows_in_source_order(model, expected, tmp_path, groups):
    rows = tfdist.data.from_csv(write_table(tmp_path), 10, features=list("abcd"), groups=groups)
    outputs, known, sizes = collected(tfdist.predict_batches(model, rows, columns="id"))
    assert_close([outputs, tfdist.predict(model, rows, verbose=0)], [expected] * 2)
    assert known["id"].tolist() == list(map(str, IDS)) and max(sizes) == 10


def test_rows_of_bad_files_are_nan(model, expected, tmp_path):
    paths = [tmp_path / f"{row}.npy" for row in range(37)]
    for row in set(range(37)) - {12, 36}:
        np.save(paths[row], X[row])
    rows = tfdist.data.from_files(paths, 10, max_bad_files=2).map(lambda path: np.load(path))
    outputs, known, _ = collected(tfdist.predict_batches(model, rows, columns=["path"]))
    assert known["path"].tolist() == list(map(str, paths))
    np.testing.assert_array_equal(outputs, tfdist.predict(model, rows, verbose=0))
    assert np.isnan(outputs[[12, 36]]).all()
    assert_close(np.delete(outputs, [12, 36], 0), np.delete(expected, [12, 36], 0))


def test_the_loop_may_be_left_and_runs_in_the_caller_s_scope(model, expected):
    endless = tfdist.predict_batches(model, itertools.repeat(X[:10]), steps=10**9)
    with model.distribute_strategy.scope():
        assert next(endless)[1]["row"][0] == 0
        assert tf.distribute.get_strategy() is model.distribute_strategy
    assert_close(tfdist.predict(model, X, 10, verbose=0), expected)
    assert next(endless)[1]["row"][0] == 10 and not tf.distribute.has_strategy()
    endless.close()
    assert_close(tfdist.predict(model, X, 10, verbose=0), expected)


def test_an_own_predict_may_prepare_the_input_but_not_rework_the_result():
    class Doubling(keras.Sequential):
        after = staticmethod(lambda result: result)

        def predict(self, x, **options):
            return self.after(super().predict(2 * x, **options))

    model = Doubling([keras.Input((4,)), layers.Identity()])
    assert_close(collected(tfdist.predict_batches(model, X, 37))[0], 2 * X)
    Doubling.after = staticmethod(lambda result: result + 1)
    with pytest.raises(TypeError, match=r"works on the whole result.*predict_step"):
        tfdist.predict_batches(model, X)


def test_bad_columns_are_refused_at_once(model):
    with pytest.raises(TypeError, match="needs a Pipeline"):
        tfdist.predict_batches(model, X, columns=["id"])
    with pytest.raises(ValueError, match="no column 'id'"):
        tfdist.predict_batches(model, tfdist.data.from_arrays(X, 4), columns=["id"])


@pytest.mark.slow
def test_noise_is_that_of_predict():
    class Noisy(layers.Dropout):
        def call(self, x):
            return super().call(x, training=True)

    model = build_on(2, lambda: compiled(Noisy(0.5)))
    outputs, _, _ = collected(tfdist.predict_batches(model, X, 10, seed=3))
    assert_close(outputs, tfdist.predict(model, X, 10, verbose=0, seed=3), 0)


def on_each_worker(file):
    model = build_on(tfdist.get_strategy(), mlp)
    rows = tfdist.data.from_csv(file, 10, features=list("abcd"), groups="group")
    for _ in tfdist.predict_batches(model, X, 2):
        with pytest.raises(RuntimeError, match="still open"):
            tfdist.predict(model, X)
        break
    batches = tfdist.predict_batches(model, X, 2)
    if tfdist.is_chief():
        with pytest.raises(RuntimeError, match="has left its loop"):
            list(batches)
    else:
        next(batches), batches.close()
    dataset = tf.data.Dataset.from_tensor_slices(X).batch(9)
    return [
        collected(tfdist.predict_batches(model, rows, columns="id")),
        collected(tfdist.predict_batches(model, dataset)),
    ]


@pytest.mark.slow
@pytest.mark.processes
def test_every_worker_gets_every_batch(expected, tmp_path):
    for table, dataset in run_on_cluster(on_each_worker, write_table(tmp_path)):
        assert_close([table[0], dataset[0]], [expected] * 2)
        assert table[1]["id"].tolist() == list(map(str, IDS))
        assert dataset[2] == [9, 9, 9, 9, 1]


MEASURE = """
import keras, numpy as np, re, tfdist
model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(8192)])
x = np.ones((32768, 1), "float32")  # The outputs take 1 GiB.
peak = lambda: int(re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1]) / 2**20
tfdist.predict(model, x[:320], verbose=0)
before = peak()
assert sum(len(outputs) for outputs, _ in tfdist.predict_batches(model, x)) == len(x)
print(peak() - before)
groups = np.arange(len(x)) % (len(x) // 2)
for data in x, iter(np.split(x, 1024)), tfdist.data.from_arrays(x, 32, groups=groups):
    assert len(tfdist.predict(model, data, verbose=0)) == len(x)
    print(peak() - before)
"""


@pytest.mark.slow
@pytest.mark.processes
def test_predictions_are_not_held_twice():
    by_batches, *whole = map(float, python("-c", MEASURE).stdout.split())
    assert by_batches < 0.2 and len(whole) == 3 and 0.9 < min(whole) <= max(whole) < 1.25
