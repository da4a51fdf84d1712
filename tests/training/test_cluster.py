"""Real worker processes. Starting them is slow, so each test checks several things."""

import contextlib
import csv
import io
import os

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks, layers, optimizers

import tfdist
from examples import gan
from tests import cases
from tests.engine import test_custom_step, test_invariance, test_parity
from tests.feeds import test_streams
from tests.support import (
    assert_close,
    assert_fits_like_keras,
    build_on,
    compiled,
    mlp,
    one_weight,
    weight_of,
)
from tfdist.engine.loop.device_loop import DeviceLoop
from tfdist.testing import run_on_cluster

pytestmark = pytest.mark.processes

X, Y = cases.X, cases.Y


def rank():
    return tfdist.get_strategy().cluster_resolver.task_id


def fit_cases(names):
    DeviceLoop._replicas_share_code = True  # So that they compile ahead, as GPUs do.
    weights = []
    for name in names:
        model, _ = assert_fits_like_keras(**cases.CASES[name], on=tfdist.get_strategy())
        weights.append([model.get_weights(), model.history.history])
    return weights


@pytest.mark.parametrize(
    ("devices", "names"),
    [
        (
            1,
            [
                "global_clipnorm",
                "keras_metrics",
                "custom_metrics",
                "mask",
                "variable_length",
                "stateful_rnn",
            ],
        ),
        pytest.param(
            2,
            [
                "regularisers_and_dice",
                "mask_and_custom_loss",
                "synchronized_batch_norm",
                "own_compute_loss",
                "loss_scale_optimizer",
                "use_ema+ema_momentum+ema_overwrite_frequency",
            ],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_every_worker_matches_keras_and_the_others(devices, names):
    # The last batch has 5 rows, which leaves the second worker idle.
    first, second = run_on_cluster(fit_cases, names, devices_per_worker=devices)
    assert_close(first, second, atol=0)


@pytest.mark.slow
def test_dropout_and_batch_norm_as_on_one_device():
    def train():
        tf.config.experimental.enable_tensor_float_32_execution(False)
        return test_invariance.train_dropout_cnn(tfdist.get_strategy())

    for weights in run_on_cluster(train):
        assert_close(weights, test_invariance.train_dropout_cnn(1))


def check_inputs(folder):
    strategy = tfdist.get_strategy()
    model, reference = build_on(strategy, mlp), build_on(None, mlp)
    scattered = tfdist.data.from_arrays((X, Y), 8, groups=np.arange(len(X)) % 17)
    for data in (X, scattered, test_streams.DATASET, test_streams.Batches()):
        assert_close(tfdist.predict(model, data, verbose=0), reference(X))
    assert_close(tfdist.predict(model, X[:1], verbose=0), reference(X[:1]))
    assert_close(tfdist.evaluate(model, scattered, verbose=0), reference.evaluate(X, Y, verbose=0))
    # Two files of unequal length, for three workers.
    lines = tf.data.TextLineDataset([str(folder / "a"), str(folder / "b")])
    numbers = lines.map(lambda line: tf.fill([4], tf.strings.to_number(line))).batch(4)
    assert_close(
        tfdist.predict(model, numbers, verbose=0), reference(np.arange(7.0)[:, None].repeat(4, 1))
    )
    test_parity.check_predictions_of_any_dtype(strategy)

    # Each worker has its own seeds. Row n moves weight n by 1 whenever it is seen.
    def build():
        dense = layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        return compiled(
            dense, shape=(200,), optimizer=optimizers.SGD(10.0), loss=lambda _, p: p[:, 0]
        )

    rows = np.eye(200, dtype="float32")
    for make in (
        lambda: (
            tf.data.Dataset.from_tensor_slices((rows, rows))
            .shuffle(200)
            .batch(10)
            .filter(lambda *_: True),
        ),
        lambda: (
            ((rows[part], rows[part]) for part in np.random.permutation(200).reshape(20, 10)),
        ),
        lambda: (tfdist.data.from_arrays((rows, rows), 10),),
    ):
        model = build_on(strategy, build)
        keras.utils.set_random_seed(os.getpid())
        tfdist.fit(model, *make(), verbose=0)
        assert_close(model.get_weights(), [np.full((200, 1), -1)])


@pytest.mark.slow
def test_rows_come_once_and_predictions_in_order(tmp_path):
    (tmp_path / "a").write_text("0\n1\n2\n3\n4\n")
    (tmp_path / "b").write_text("5\n6\n")

    def shard_of_an_unseeded_pipeline():
        shard = tfdist.data.from_arrays(np.arange(50), 10).dataset(0, rank(), 3)
        rows = np.concatenate(list(shard))
        check_inputs(tmp_path)
        return rows

    assert sorted(np.concatenate(run_on_cluster(shard_of_an_unseeded_pipeline, workers=3))) == list(
        range(50)
    )


def check_callbacks(folder):
    os.chdir(folder)
    os.mkdir(str(rank()))
    os.chdir(str(rank()))
    strategy = tfdist.get_strategy()
    model = build_on(strategy, lambda: mlp(metrics=["mae"]))
    writers = [
        callbacks.ModelCheckpoint("model.keras", verbose=1),
        callbacks.CSVLogger("log.csv"),
        callbacks.TensorBoard("logs"),
        callbacks.LearningRateScheduler(lambda _: 0.1, verbose=1),
    ]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        history = tfdist.fit(model, X, Y, epochs=2, validation_split=0.2, callbacks=writers)
    assert bool(printed.getvalue()) == tfdist.is_chief()

    ones = np.ones((10, 1), "float32")

    def run(worker, *own, epochs=5):
        model = build_on(strategy, lambda: one_weight(optimizers.SGD(1.0)))
        tfdist.fit(
            model,
            ones,
            ones,
            batch_size=2,
            epochs=epochs,
            verbose=0,
            callbacks=own if rank() == worker else [],
        )
        return int(model.optimizer.iterations.numpy()), weight_of(model)

    class StopAtThirdStep(callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.stop_training = batch == 2

    assert run(1, StopAtThirdStep()) == (3, -3)
    assert run(0, tfdist.callbacks.EarlyStopping("loss", mode="max", patience=2)) == (15, -5)
    assert run(0, callbacks.LearningRateScheduler(lambda epoch: 1.0 + epoch), epochs=2) == (10, -15)
    return history.history["loss"], model.get_weights()


@pytest.mark.slow
def test_only_the_chief_writes_and_any_worker_stops_all(tmp_path):
    (losses, weights), _ = run_on_cluster(check_callbacks, tmp_path)
    assert not list((tmp_path / "1").iterdir())
    with open(tmp_path / "0/log.csv") as file:
        assert [float(row["loss"]) for row in csv.DictReader(file)] == losses
    assert_close(keras.saving.load_model(tmp_path / "0/model.keras").get_weights(), weights, atol=0)
    assert len(list(tmp_path.glob("0/logs/*/events.*"))) == 2


def check_disagreements():
    strategy, own = tfdist.get_strategy(), rank()
    model = build_on(strategy, mlp)
    changed = X.copy()
    changed[20, 3] += own
    shifted = build_on(strategy, mlp)
    shifted.set_weights([weight + own for weight in shifted.get_weights()])

    def failing():
        yield from test_streams.DATASET.take(3)
        raise OSError("disk gone")

    for message, call in {
        "batch_size: worker 0 has 8, worker 1 has 9": lambda: tfdist.fit(
            model, X, Y, batch_size=8 + own
        ),
        "rows in the data: worker 0 has 37": lambda: tfdist.evaluate(model, X[own:], Y[own:]),
        "content of the data for validation": lambda: tfdist.fit(
            model, X, Y, validation_data=(changed, Y)
        ),
        "epochs": lambda: tfdist.fit(model, X, Y, epochs=1 + own),
        "layer 2.*activation=tanh.*activation=relu": lambda: tfdist.predict(
            build_on(strategy, lambda: compiled(layers.Dense(2, ["tanh", "relu"][own]))), X
        ),
        "the model's weights. Load": lambda: tfdist.predict(shifted, X),
        "the loss": lambda: tfdist.fit(
            build_on(strategy, lambda: mlp(loss=["mse", "mae"][own])), X, Y
        ),
        "sharded already": lambda: tfdist.fit(model, test_streams.DATASET.shard(2, own)),
        r"reached tfdist\.(fit|evaluate), but worker": lambda: [tfdist.fit, tfdist.evaluate][own](
            model, X, Y
        ),
    }.items():
        with pytest.raises((ValueError, RuntimeError), match=message):
            call()
    assert model.optimizer.iterations.numpy() == 0
    with pytest.raises((OSError, RuntimeError), match="disk gone"):
        tfdist.fit(model, failing(), verbose=0)
    if tfdist.is_chief():
        tfdist.evaluate(model, X, Y)


def test_disagreements_are_named_before_training():
    message = r"reached tfdist\.evaluate, but worker 1 reached the end of its program.*is_chief"
    with pytest.raises(RuntimeError, match=message):
        run_on_cluster(check_disagreements)


@pytest.mark.slow
def test_models_with_their_own_step():
    def train():
        assert_fits_like_keras(test_custom_step.own_step, X[:36], Y[:36], on=tfdist.get_strategy())
        return gan.main()

    first, second = run_on_cluster(train)
    assert first == second < 0.7


@pytest.mark.slow
def test_a_bad_file_is_named_or_left_out_on_every_worker(tmp_path):
    paths = [tmp_path / f"{row}.npy" for row in range(12)]
    for row in range(11):  # The last is missing, and falls to the second worker alone.
        np.save(paths[row], X[row])

    def pipeline(**options):
        files = tfdist.data.from_files(paths, 4, labels=Y[:12], groups=2, shuffle=False, **options)
        return files.map(lambda path, y: (np.load(path), y))

    def train():
        model = build_on(tfdist.get_strategy(), mlp)
        with pytest.raises(tfdist.data.BadFileError, match=r"11\.npy does not exist"):
            tfdist.evaluate(model, pipeline(), verbose=0)
        lenient = pipeline(max_bad_files=1)
        tfdist.fit(model, lenient, epochs=2, verbose=0)
        return model.get_weights(), list(lenient.bad_files)

    reference = build_on(None, mlp)
    reference.fit(X[:10], Y[:10], batch_size=4, epochs=2, shuffle=False, verbose=0)
    for weights, bad_files in run_on_cluster(train):
        assert_close(weights, reference.get_weights())
        assert bad_files == [str(paths[11])]
