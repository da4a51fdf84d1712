"""Promises 2 to 4: random layers, BatchNorm, rows and groups do not depend on the hardware."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import tfdist
from tests import cases
from tests.support import (
    assert_close,
    assert_replicas_agree,
    build_on,
    compiled,
    dropout_cnn,
    integers,
    mlp,
    normal,
)
from tfdist.engine.loop.device_loop import DeviceLoop
from tfdist.engine.tracing import per_micro_batch
from tfdist.testing import assert_trains_the_same


def train_dropout_cnn(strategy, seed=5):
    model = build_on(strategy, dropout_cnn)
    data = tfdist.data.from_arrays((normal(75, 6, 6, 1), integers(3, 75)), 16, seed=2)
    tfdist.fit(model, data, epochs=4, micro_batch_size=4, seed=seed, verbose=0)
    assert model.optimizer.iterations.numpy() == 20
    assert_replicas_agree(model)
    return model.get_weights()


def test_dropout_and_batch_norm_on_one_two_and_four_devices():
    one = train_dropout_cnn(1)
    assert_close(train_dropout_cnn(2), one)
    assert_close(train_dropout_cnn(4), one)
    assert np.abs(train_dropout_cnn(1, seed=6)[0] - one[0]).max() > 1e-3


@pytest.mark.parametrize("loss", [pytest.param("mse", marks=pytest.mark.slow), "dice"])
def test_under_xla_too_and_in_a_second_forward_pass(loss):
    def build():
        stack = layers.Dense(6, use_bias=False), layers.BatchNormalization(), layers.Dropout(0.3)
        return compiled(*stack, layers.Dense(2, "sigmoid"), loss=loss)

    models = [build_on(count, build) for count in (1, 1, 2)]
    # One replica's plain batches of 16 must equal undivided micro-batches of 16.
    for model, size in zip(models, (None, 16, 16), strict=True):
        tfdist.fit(
            model, cases.X, cases.BITS, batch_size=16, micro_batch_size=size, seed=0, verbose=0
        )
    assert_close(models[1].get_weights(), models[0].get_weights())
    assert_close(models[2].get_weights(), models[0].get_weights())
    assert_trains_the_same(build, cases.X, cases.BITS, replicas=3, batch_size=16)


class Noise(layers.Layer):
    def __init__(self, draw):
        super().__init__()
        self.draw, self.generator = draw, keras.random.SeedGenerator()

    def call(self, x):
        return x + self.draw(ops.shape(x), self.generator)

    def compute_output_shape(self, shape):
        return shape


def in_a_loop(shape, generator):
    """The difference of two draws in successive iterations."""
    return ops.fori_loop(
        0, 2, lambda _, last: keras.random.normal(shape, seed=generator) - last, tf.zeros(shape)
    )


@pytest.mark.parametrize(
    "draw",
    [lambda s, g: keras.random.normal(s, seed=g), lambda s, _: keras.random.normal(s), in_a_loop],
)
def test_noise_is_new_for_each_micro_batch_step_and_call(draw):
    model = build_on(2, lambda: compiled(Noise(draw)))
    zeros = np.zeros((8, 4), "float32")
    draws = [
        tfdist.predict(model, zeros, batch_size=4, verbose=0, seed=s) for s in (None, None, 1, 1)
    ]
    assert len(np.unique(draws[:3])) == 3 * zeros.size
    np.testing.assert_array_equal(draws[2], draws[3])


@pytest.mark.parametrize("xla", [False, True])
def test_replicas_draw_apart_with_tf_random_too(xla):
    model = build_on(4, lambda: compiled(Noise(lambda shape, _: tf.random.normal(shape))))
    model.supports_jit = xla
    assert len(np.unique(tfdist.predict(model, np.zeros((8, 4)), batch_size=4, verbose=0))) == 32


def test_layers_with_one_seed_draw_alike_and_others_apart():
    class AlwaysDropping(layers.Dropout):
        def call(self, inputs):
            return super().call(inputs, training=True)

    def build():
        x = keras.Input((64,))
        return keras.Model(x, [AlwaysDropping(0.5, seed=s)(x) for s in (7, 7, None, None)])

    a, b, c, d = tfdist.predict(build_on(2, build), np.ones((4, 64)), batch_size=4, verbose=0)
    assert (a == b).all() and (a != c).any() and (c != d).any()


def test_a_second_forward_pass_draws_the_same_noise():
    # With loss = √mean(p²) and p = w * noise, a step from w = 1 is exactly the logged loss.
    def build():
        dense = layers.Dense(1, use_bias=False, kernel_initializer="ones")
        noise = Noise(lambda shape, _: tf.random.normal(shape))
        return compiled(
            noise,
            dense,
            shape=(1,),
            optimizer=keras.optimizers.SGD(1.0),
            loss=lambda _, p: ops.sqrt(ops.mean(p**2)),
        )

    model = build_on(2, build)
    (loss,) = tfdist.fit(
        model, np.zeros((8, 1)), np.zeros((8, 1)), batch_size=8, micro_batch_size=2, verbose=0
    ).history["loss"]
    assert model.get_weights()[0][0, 0] == pytest.approx(1 - loss, abs=1e-5)


class Recorder(layers.Layer):
    def __init__(self, seen):
        super().__init__()
        self.record = lambda x: seen.append(x[:, 0].astype(int).tolist())

    def call(self, x):
        per_micro_batch(tf.numpy_function)(self.record, [x], [])
        return x


@pytest.mark.parametrize(
    "groups", [4, np.random.default_rng(0).permutation(np.repeat(np.arange(16), [1, 2, 3, 4] * 4))]
)
@pytest.mark.parametrize("micro_batch_size", [None, 5])
def test_micro_batches_hold_whole_groups_and_each_row_once(groups, micro_batch_size):
    seen, rows = [], np.arange(40.0)[:, None]
    ids = np.arange(40) // 4 if np.ndim(groups) == 0 else groups
    model = build_on(
        3,
        lambda: compiled(
            Recorder(seen), layers.Dense(1), shape=(1,), optimizer=keras.optimizers.SGD(0.0)
        ),
    )
    data = tfdist.data.from_arrays((rows, rows), 16, groups=groups)
    tfdist.fit(model, data, micro_batch_size=micro_batch_size, verbose=0)
    assert sorted(itertools.chain(*seen)) == list(range(40))
    for micro_batch in seen:
        assert len(micro_batch) <= (micro_batch_size or 16)
        for group, members in itertools.groupby(micro_batch, ids.__getitem__):
            assert list(members) == list(np.flatnonzero(ids == group))

    predictions = tfdist.predict(model, data, micro_batch_size=micro_batch_size, verbose=0)
    assert_close(predictions, rows * model.get_weights()[0])


def test_validation_arrays_keep_the_pipelines_runs_whole(monkeypatch):
    monkeypatch.setattr(DeviceLoop, "_replicas_share_code", True)  # Compile ahead, as GPUs do.
    seen, rows = [], np.arange(16.0)[:, None]
    model = build_on(3, lambda: compiled(Recorder(seen), layers.Dense(1), shape=(1,)))
    data = tfdist.data.from_arrays((rows, rows), 16, groups=4)
    tfdist.fit(model, data, validation_data=(rows, rows), verbose=0)
    assert list(map(len, seen)) == [8] * 4


def test_fit_sees_the_batches_of_the_pipelines_dataset():
    data = tfdist.data.from_arrays((cases.X, cases.Y), 8, seed=4)
    model, reference = build_on(2, mlp), build_on(None, mlp)
    tfdist.fit(model, data, epochs=4, steps_per_epoch=3, verbose=0)  # 12 steps, of 5 to a pass
    batches = itertools.chain.from_iterable(data.dataset(epoch) for epoch in range(3))
    for batch in itertools.islice(batches, 12):
        reference.train_on_batch(*batch)
    assert_close(model.get_weights(), reference.get_weights())


def test_the_length_of_calls_changes_no_bit():
    def run(callbacks):
        model = build_on(
            2,
            lambda: compiled(
                layers.Dense(6), layers.Dropout(0.5), layers.Dense(2), optimizer="adam"
            ),
        )
        history = tfdist.fit(
            model, cases.X, cases.Y, batch_size=4, epochs=2, seed=0, verbose=0, callbacks=callbacks
        )
        return model.get_weights(), history.history

    assert_close(run([keras.callbacks.TerminateOnNaN()]), run([]), atol=0)


def test_the_assertion_catches_a_model_that_depends_on_replicas():
    def build():
        replicas = tf.distribute.get_strategy().num_replicas_in_sync
        return mlp(keras.optimizers.SGD(0.01 * replicas))

    with pytest.raises(
        AssertionError, match=r"kernel' differs between 2 replicas .* Keras on one device"
    ):
        assert_trains_the_same(build, cases.X, cases.Y)
