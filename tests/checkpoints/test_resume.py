"""The reference is always the same run, never stopped and without a checkpoint."""

import collections
import csv
import os
import signal

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks, layers, optimizers

import tfdist
from tests.checkpoints.support import (
    At,
    CrashError,
    X,
    Y,
    contents,
    crash,
    new,
    plain_fit,
    rewinder,
    rich_fit,
    rich_sgd_model,
)
from tests.engine.test_custom_step import own_step
from tests.support import ON_GPU, assert_close, compiled, mlp, one_weight, weight_of
from tfdist.callbacks import Checkpoint, Warmup

EXACT = 1e-6 if ON_GPU else 0  # Each compilation for a GPU may choose other kernels.


def assert_same(actual, expected, atol=EXACT):
    tf.nest.assert_same_structure(actual, expected)
    assert_close(actual, expected, atol)


@pytest.mark.parametrize("replicas", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_stopped_at_every_step(tmp_path, replicas):
    rewind = rewinder(new(replicas=replicas))
    expected = rich_fit(rewind())
    steps = 3 * len(expected[2])
    rates = expected[1]["learning_rate"]
    assert 9 <= steps < 27 and rates[-1] < rates[1] / 5, "It must stop early, after a cut."
    for step in range(steps):
        crash(rich_fit, rewind(), tmp_path / str(step), step)
        assert_same(rich_fit(rewind(), Checkpoint(tmp_path / str(step))), expected, 0)
    assert_same(rich_fit(new(replicas=replicas), Checkpoint(tmp_path / "4")), expected)


@pytest.mark.slow
def test_on_four_then_two_then_one_device(tmp_path, caplog):
    def fit(model, *more):
        data = tfdist.data.from_arrays((X, Y), 12, groups=2)
        return plain_fit(model, Warmup(6, epochs=3), *more, x=data, epochs=10)

    crash(fit, new(rich_sgd_model, 4), tmp_path, 7)
    crash(fit, new(rich_sgd_model, 2), tmp_path, 13)
    resumed = fit(new(rich_sgd_model, 1), Checkpoint(tmp_path))
    assert_same(resumed, fit(new(rich_sgd_model, 4)), 1e-5)
    assert "at epoch 4, step 1" in caplog.text and "at epoch 7, step 1" in caplog.text


@pytest.mark.slow
def test_on_more_devices(tmp_path, caplog):
    crash(plain_fit, new(rich_sgd_model, 1), tmp_path, 4)
    resumed = plain_fit(new(rich_sgd_model, 4), Checkpoint(tmp_path))
    assert_same(resumed, plain_fit(new(rich_sgd_model, 1)), 1e-5)
    assert "pass micro_batch_size=2 to use all" in caplog.text


def counter():
    """Row n moves weight n by -1 whenever it is seen."""
    loss = keras.losses.MeanAbsoluteError(reduction="sum")
    dense = layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    return compiled(dense, shape=(48,), optimizer=optimizers.SGD(1.0), loss=loss)


ROWS = np.eye(48, dtype="float32"), np.full((48, 1), -99.0)


@pytest.mark.parametrize("groups", [None, 2, np.repeat(np.arange(16), [1, 5, 2, 4] * 4)])
def test_another_batch_size_loses_and_repeats_no_row(tmp_path, groups):
    def fit(model, *more, size):
        data = tfdist.data.from_arrays(ROWS, size, groups=groups)
        return plain_fit(model, *more, x=data, epochs=2)

    crash(fit, new(counter, 1), tmp_path, 1, size=10)
    crash(fit, new(counter, 1), tmp_path, 2, size=16)
    crash(fit, new(counter, 1), tmp_path, 3, size=8)
    weights, history = fit(new(counter, 1), Checkpoint(tmp_path), size=12)
    assert_close(weights, [np.full((48, 1), -2)])
    assert len(history["loss"]) == 2


def test_steps_per_epoch_carries_on_under_another_batch_size(tmp_path):
    options = {"x": ROWS[0], "y": ROWS[1], "steps_per_epoch": 3, "epochs": 5}
    crash(plain_fit, new(counter, 1), tmp_path, 4, batch_size=3, **options)
    crash(plain_fit, new(counter, 1), tmp_path, 11, batch_size=12, **options)
    weights, _ = plain_fit(new(counter, 1), Checkpoint(tmp_path), batch_size=12, **options)
    assert_close(weights, [np.full((48, 1), -3)])  # 4 steps of 3 rows, and 11 of 12.


def test_warmup_scales_anew(tmp_path):
    def fit(model, *more, size):
        ones = np.ones((16, 1))
        return plain_fit(
            model, Warmup(2, epochs=1), *more, x=ones, y=ones, batch_size=size, epochs=2
        )

    crash(fit, new(lambda: one_weight(optimizers.SGD(1.0, momentum=0.5))), tmp_path, 2, size=4)
    model = new(lambda: one_weight(optimizers.SGD(1.0, momentum=0.5)))
    fit(model, Checkpoint(tmp_path), size=8)
    # Towards 2 for half of the ramp, and then from the middle of one towards 4.
    rates, momenta = [1, 1.25, 2.5, 4, 4], [1, 1.5, 1.75, 1.875, 1.9375]
    assert weight_of(model) == pytest.approx(-np.dot(rates, momenta))


def test_a_finished_run_is_restored_and_can_be_continued(tmp_path, caplog):
    def build():
        return mlp(optimizers.Adam(0.05, use_ema=True, ema_momentum=0.5))

    first = plain_fit(new(build), Checkpoint(tmp_path))
    stored = contents(tmp_path)
    assert_same(plain_fit(new(build), Checkpoint(tmp_path), At(9)), first)
    assert "has finished after epoch 3" in caplog.text and contents(tmp_path) == stored
    assert_same(
        plain_fit(new(build), Checkpoint(tmp_path), epochs=5), plain_fit(new(build), epochs=5)
    )
    with pytest.raises(ValueError, match="epochs=4, but the checkpoint has reached epoch 5"):
        plain_fit(new(build), Checkpoint(tmp_path), epochs=4)


def test_phases(tmp_path):
    def script(folder=None, stop=(), first_epochs=1):
        model = new(mlp)
        keep = [Checkpoint(folder, every_steps=1)] if folder else []
        model.layers[0].trainable = False
        results = [plain_fit(model, *keep, epochs=first_epochs)]
        model.layers[0].trainable = True
        with model.distribute_strategy.scope():
            model.compile(optimizers.Adam(0.01), "mse")
        return [*results, plain_fit(model, *keep, *stop)]

    with pytest.raises(CrashError):
        script(tmp_path, [At(4)])
    assert_same(script(tmp_path, [At(3)]), script())
    assert_same(script(tmp_path, first_epochs=2), script(first_epochs=2))


@pytest.mark.slow
def test_without_any_seed(tmp_path, monkeypatch):
    def fit(model, *more, process=0):
        tf.random.set_seed(None)
        keras.utils.set_random_seed(process)
        tf.random.set_seed(None)
        monkeypatch.setattr(tfdist.common.seeds, "process_seed", process)
        return plain_fit(model, *more, x=tfdist.data.from_arrays((X, Y), 8))

    crash(fit, new(), tmp_path, 4)
    assert_same(fit(new(), Checkpoint(tmp_path), process=1), fit(new()))


class Tally(callbacks.Callback):
    def __init__(self, step_size):
        super().__init__()
        self.step_size, self.total, self.logs = (
            step_size,
            np.zeros(2),
            collections.defaultdict(list),
        )
        self.weight = keras.Variable(0.0)

    def on_epoch_begin(self, epoch, logs=None):
        self.total += self.step_size * np.random.rand()
        self.weight.assign_add(1.0)

    def on_epoch_end(self, epoch, logs=None):
        self.logs[f"new {epoch}"].append((epoch, np.float32(logs["loss"])))


def test_callbacks_and_their_files(tmp_path):
    def script(name, *more):
        tally, best = Tally(2), tmp_path / f"{name}.weights.h5"
        own = [
            callbacks.CSVLogger(tmp_path / name),
            callbacks.ModelCheckpoint(
                best, "loss", save_best_only=True, mode="max", save_weights_only=True
            ),
            callbacks.TensorBoard(tmp_path / "board"),
        ]
        plain_fit(model := new(mlp), tally, *own, *more, epochs=4, verbose=1)
        model.load_weights(best)
        with open(tmp_path / name) as file:
            rows = [[int(row["epoch"]), float(row["loss"])] for row in csv.DictReader(file)]
        return rows, model.get_weights(), tally.total, dict(tally.logs), tally.weight.numpy()

    with pytest.raises(CrashError):
        script("resumed", Checkpoint(tmp_path, every_steps=4), At(10))
    assert_same(script("resumed", Checkpoint(tmp_path)), script("whole"))


@pytest.mark.slow
def test_a_dataset_that_repeats_its_batches(tmp_path):
    data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(8)
    crash(plain_fit, new(), tmp_path, 4, x=data, validation_data=data)
    resumed = plain_fit(new(), Checkpoint(tmp_path), x=data, validation_data=data)
    assert_same(resumed, plain_fit(new(), x=data, validation_data=data))
    with pytest.raises(ValueError, match="content of the data for validation"):
        plain_fit(new(), Checkpoint(tmp_path), x=data, validation_data=data.skip(1))


def scaled():
    keras.config.set_dtype_policy("mixed_float16")
    return mlp(optimizers.SGD(0.05, gradient_accumulation_steps=3))


@pytest.mark.parametrize("build", [own_step, scaled, lambda: mlp(run_eagerly=True)])
def test_other_kinds_of_model(tmp_path, build):
    crash(plain_fit, new(build), tmp_path, 1)
    assert_same(plain_fit(new(build), Checkpoint(tmp_path)), plain_fit(new(build)))


@pytest.mark.parametrize(
    ("number", "ending", "hook"),
    [
        (signal.SIGTERM, SystemExit, "on_train_batch_begin"),
        (signal.SIGINT, KeyboardInterrupt, "on_test_begin"),
        (signal.SIGTERM, SystemExit, "on_epoch_end"),
    ],
)
def test_a_signal_saves_and_the_same_model_goes_on(tmp_path, caplog, number, ending, hook):
    model, handler = new(), signal.getsignal(number)
    sender, calls = callbacks.Callback(), iter(range(99))
    setattr(sender, hook, lambda *_, **__: next(calls) == 1 and os.kill(os.getpid(), number))
    with pytest.raises(ending):
        rich_fit(model, Checkpoint(tmp_path), sender)
    assert f"Stopping on {number.name}. Saved" in caplog.text
    assert signal.getsignal(number) is handler
    assert_same(rich_fit(model, Checkpoint(tmp_path)), rich_fit(new()))
