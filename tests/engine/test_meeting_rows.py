"""Wherever the rows of a batch meet, the result is Keras's, and the work is still divided."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import tfdist
from tests import cases, nccl
from tests.cases import X, Y
from tests.engine.meeting_rows import CASES, GATHERED, around
from tests.support import assert_close, assert_fits_like_keras, build_on, compiled, mlp
from tfdist.engine.cache import ModelCache
from tfdist.testing import run_on_cluster


def plan_of(model, case, **options):
    return tfdist.explain(model, case["x"], case["y"], batch_size=16, verbose=0, **options)


def without_xla(case):
    """Compiling takes most of a test's time."""

    def build():
        model = case["build"]()
        model.supports_jit = False
        return model

    return {**case, "build": build}


@pytest.mark.parametrize("name", CASES)
def test_divided_like_keras(name):
    case = CASES[name] if name in ("gan", "two_towers", "picked") else without_xla(CASES[name])
    with nccl.standing_in() as sums:
        model, _ = assert_fits_like_keras(**case, on=3)
    plan = plan_of(model, case)
    assert sums and plan.division.value == "divided"
    assert set(plan.gathering.value) == GATHERED[name]


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_under_xla_in_micro_batches(name):
    assert_fits_like_keras(**CASES[name], on=2, micro_batch_size=3)


@pytest.mark.parametrize("name", ["gan", "two_towers", "masked_tokens"])
def test_in_micro_batches(name):
    assert_fits_like_keras(**without_xla(CASES[name]), on=2, micro_batch_size=3)


def test_wide_activations_are_computed_again_only_to_save_memory():
    def build():
        return compiled(layers.Dense(100, "tanh"), layers.Dense(2, "sigmoid"), loss="dice")

    model, _ = assert_fits_like_keras(build, X, cases.BITS, on=2, micro_batch_size=3)
    plans = [
        tfdist.explain(model, X, cases.BITS, micro_batch_size=size, verbose=0) for size in (3, None)
    ]
    assert [plan.passes.value for plan in plans] == [2, 1]


def test_a_users_own_loss_and_metric_take_one_pass_and_gather_nothing():
    def error(y, p):
        return ops.mean(ops.abs(y - p) ** 1.5, -1)

    model = build_on(2, lambda: mlp(loss=error, metrics=[error]))
    plan = tfdist.explain(model, X, Y, micro_batch_size=4, verbose=0)
    assert (plan.passes.value, plan.gathering.value) == (1, ())
    assert "1 time(s) a step" in plan.reduction.reason


@pytest.mark.parametrize(("groups", "gathered"), [(4, ()), (None, ("Reshape",))])
def test_rows_that_mix_within_groups_stay_apart_if_the_groups_are_declared(groups, gathered):
    def centred(x):
        views = tf.reshape(x, [-1, 4, 4])
        return tf.reshape(views - tf.reduce_mean(views, 1, keepdims=True), [-1, 4])

    data = tfdist.data.from_arrays((X[:36], Y[:36]), 16, groups=groups, shuffle=False)
    model, reference = (build_on(on, around(centred)) for on in (3, None))
    assert tfdist.explain(model, data, verbose=0).gathering.value[:1] == gathered
    tfdist.fit(model, data, verbose=0)
    reference.fit(data.dataset(), verbose=0)
    assert_close(model.get_weights(), reference.get_weights())


def test_an_output_of_rows_by_rows():
    def build():
        x = keras.Input((4,))
        code = layers.Dense(2)(x)
        model = keras.Model(x, ops.matmul(code, ops.transpose(code)))
        model.compile("sgd", lambda _, s: ops.logsumexp(s, 1) - ops.diagonal(s))
        return model

    model, reference = assert_fits_like_keras(build, X, Y)
    options = {"batch_size": 16, "verbose": 0}
    assert_close(tfdist.predict(model, X[:32], **options), reference.predict(X[:32], **options))


class Graphs(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(2)

    def call(self, graphs):
        return tf.math.unsorted_segment_sum(self.dense(graphs[0]), graphs[1], 3)


def graph_batches():
    """Three graphs each. In the first, they happen to have three nodes in all."""
    batches = [((X[:nodes], np.arange(nodes) % 3), Y[:3]) for nodes in (3, 7, 5)]
    specs = (tf.TensorSpec([None, 4]), tf.TensorSpec([None], tf.int64)), tf.TensorSpec([None, 2])
    dataset = tf.data.Dataset.from_generator(lambda: batches, output_signature=specs)
    return dataset.apply(tf.data.experimental.assert_cardinality(3))


def test_batches_whose_parts_differ_in_length_run_whole(caplog):
    assert_fits_like_keras(lambda: cases.subclassed(Graphs), graph_batches(), on=2)
    assert "whole on one device, because the arrays of a batch differ in length" in caplog.text


def test_batch_norm_that_is_called_twice_averages_each_calls_statistics():
    def build():
        x, normalise = keras.Input((1,)), layers.BatchNormalization(momentum=0.5)
        model = keras.Model(x, normalise(x) + normalise(10 * x))
        model.compile(keras.optimizers.SGD(0.0), "mse")
        return model

    model, x = build_on(2, build), np.array([[0.0], [2], [7]])
    assert (
        "1 time(s) a step" in tfdist.explain(model, x, x, batch_size=3, verbose=0).reduction.reason
    )
    tfdist.fit(model, x, x, batch_size=3, shuffle=False, verbose=0)
    # The micro-batches have the means 1 and 7, and the variances 1 and 0.
    mean, variance = model.get_weights()[2:]
    assert_close(
        [mean, variance], [np.array([3 / 4 + 30 / 2]), np.array([(1 + 2 / 3) / 4 + 100 / 3])], 1e-4
    )


def test_noise_without_rows_is_drawn_once_for_the_batch():
    model = build_on(2, lambda: compiled(layers.Lambda(lambda x: x + tf.random.normal([4]))))
    drawn = tfdist.predict(model, np.zeros((8, 4)), batch_size=4, verbose=0)
    assert len(np.unique(drawn[:4], axis=0)) == 1 and len(np.unique(drawn, axis=0)) == 2


@pytest.mark.processes
@pytest.mark.slow
def test_on_two_workers():
    def train():
        strategy, results = tfdist.get_strategy(), []
        chosen = [
            without_xla(CASES[name])
            for name in ("gan", "two_towers", "update_in_a_branch", "padded_texts")
        ]
        for case in [*chosen, {"build": lambda: cases.subclassed(Graphs), "x": graph_batches()}]:
            model, _ = assert_fits_like_keras(**case, on=strategy, epochs=1)
            results.append([model.get_weights(), model.history.history])
        return results

    first, second = run_on_cluster(train)
    assert_close(first, second, atol=0)


def test_recurrent_layers_are_divided_in_the_form_that_a_gpu_gets(monkeypatch):
    """Tracing cuDNN's operations needs no GPU."""
    monkeypatch.setattr("keras.src.backend.tensorflow.rnn._is_gpu_available", lambda: True)

    def build():
        both_ways = layers.Bidirectional(layers.LSTM(3, return_sequences=True))
        return compiled(layers.Masking(), both_ways, layers.GRU(2), shape=(2, 2))

    model = build_on(2, build)
    plan = tfdist.explain(model, X.reshape(-1, 2, 2), Y, verbose=0)
    (loop,) = ModelCache.of(model).loops.values()
    assert "CudnnRNNBackpropV3" in loop.prepared.traits.operations
    assert (plan.division.value, plan.gathering.value) == ("divided", ())
