"""Sharded optimizer state and overlapped buckets change no result, and show to no callback."""

import contextlib
import weakref
from unittest import mock

import keras
import pytest
import tensorflow as tf
from keras import layers, ops, optimizers

import tfdist
from tests import cases, nccl
from tests.engine import test_invariance
from tests.engine.test_custom_step import own_step
from tests.support import (
    assert_close,
    assert_fits_like_keras,
    assert_replicas_agree,
    build_on,
    compiled,
    integers,
    normal,
)
from tfdist.engine.cache import ModelCache
from tfdist.engine.reduction import overlap
from tfdist.engine.update import sharded
from tfdist.engine.update.chaining import Chain
from tfdist.testing import run_on_cluster

X, Y = cases.X, cases.Y


@contextlib.contextmanager
def as_if_large():
    with (
        mock.patch.multiple(sharded, _SMALLEST_GRADIENT=8, _SMALLEST_STATE=8),
        mock.patch.multiple(overlap, _LEAST_BETWEEN_WORKERS=8, _LEAST_BETWEEN_GPUS=8, _MOST_LEGS=3),
    ):
        yield


@pytest.fixture
def large():
    with as_if_large():
        yield


def network(optimizer=None, *middle, **dense):
    """Of its kernels, one fills three shards exactly, one leaves some empty, one needs padding."""
    stack = layers.Dense(24, "tanh", **dense), *middle, layers.Dense(5, "gelu"), layers.Dense(2)
    return compiled(*stack, optimizer=optimizer or optimizers.Adam(0.01))


def plan_of(model, x=X, y=Y):
    return tfdist.explain(model, x, y, batch_size=16, verbose=0)


def assert_same_state(model, reference, atol=1e-5):
    values = [[each.numpy() for each in m.optimizer.variables] for m in (model, reference)]
    assert_close(*values, atol, "the optimizer's state")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


OPTIMIZERS = {
    "everything at once": lambda: optimizers.LossScaleOptimizer(
        optimizers.AdamW(
            0.01,
            global_clipnorm=0.3,
            gradient_accumulation_steps=2,
            use_ema=True,
            ema_overwrite_frequency=2,
        )
    ),
    "two norms in turn": lambda: optimizers.Lamb(0.01, clipnorm=0.1),
    "whole matrices for one layer": lambda: optimizers.Muon(0.01, exclude_layers=["first"]),
    "amsgrad": lambda: optimizers.Adam(
        optimizers.schedules.CosineDecay(0.0, 9, warmup_target=0.01, warmup_steps=2), amsgrad=True
    ),
    "momentum": lambda: optimizers.SGD(0.05, 0.9, nesterov=True, clipvalue=0.1),
    "nadam": lambda: optimizers.Nadam(0.01),
    "rmsprop": lambda: optimizers.RMSprop(0.01, momentum=0.5, centered=True),
    "ftrl": lambda: optimizers.Ftrl(0.05, l1_regularization_strength=0.01),
}


@pytest.mark.parametrize("name", [*list(OPTIMIZERS)[:2], *map(slow, list(OPTIMIZERS)[2:])])
def test_each_optimizer_gives_keras_result(large, name):
    def build():
        return network(OPTIMIZERS[name](), name="first", kernel_regularizer="l2")

    model, reference = assert_fits_like_keras(build, X, Y)
    assert plan_of(model).state.value == "sharded"
    assert_same_state(model, reference)


def test_an_optimizer_that_needs_whole_tensors_keeps_them(large):
    def build():
        return compiled(layers.Dense(2, use_bias=False), optimizer=optimizers.Adafactor(0.01))

    model, _ = assert_fits_like_keras(build, X, Y, epochs=1)
    assert "whole tensors" in plan_of(model).state.reason


@pytest.mark.slow
def test_an_overflow_in_one_shard_is_skipped_by_all(large):
    def build():
        return network(optimizers.LossScaleOptimizer(optimizers.Adam(0.01), 2.0**126))

    model, _ = assert_fits_like_keras(build, X, 30 * Y, epochs=4, atol=1e-4)
    assert model.optimizer.dynamic_scale.numpy() < 2.0**126 and model.optimizer.iterations.numpy()


@pytest.mark.parametrize("momentum", [0.9, slow(None)])
def test_a_sparse_gradient_is_applied_whole_beside_the_shards(large, momentum):
    def build():
        stack = layers.Embedding(30, 4), layers.Flatten(), layers.Dense(9), layers.Dense(2)
        optimizer = optimizers.SGD(0.05, momentum) if momentum else optimizers.Adam(0.01)
        return compiled(*stack, shape=(3,), dtype="int32", optimizer=optimizer)

    x = integers(30, len(Y), 3)
    model, reference = assert_fits_like_keras(build, x, Y)
    assert_same_state(model, reference)
    assert plan_of(model, x).state.value == "sharded"


def test_each_replica_holds_a_third_until_a_callback_looks(large, tmp_path):
    model, seen = build_on(3, network), []
    reference = build_on(None, network)
    tfdist.explain(model, X, Y, verbose=0)
    moment = model.optimizer.variables[2]
    copies = model.distribute_strategy.experimental_local_results(moment.value)
    hidden = list(map(weakref.ref, copies))  # A callback that held them would keep them whole.

    class Meddling(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            seen.append([each().numpy().size for each in hidden])
            if batch == 1:
                own = self.model.optimizer.variables[2]
                own.assign(own.numpy() * 3)
                self.model.save(tmp_path / f"{self.model is model}.keras")

    options = {"batch_size": 16, "shuffle": False, "verbose": 0, "callbacks": [Meddling()]}
    tfdist.fit(model, X, Y, **options)
    assert seen == [[0, 0, 0]] * 3 and type(moment) is type(model.weights[0])
    reference.fit(X, Y, **options)
    assert_same_state(model, reference)
    assert_replicas_agree(model)
    assert_same_state(*(keras.saving.load_model(tmp_path / f"{s}.keras") for s in (True, False)))
    # Two moments of the three kernels and the first bias, in thirds. Then the others, and scalars.
    weights, large_ones = 4 * (4 * 24 + 24 + 24 * 5 + 5 + 5 * 2 + 2), 4 * (96 + 24 + 120 + 10)
    expected = 2 * weights + 2 * large_ones // 3 + 2 * (weights - large_ones) + 8 + 4
    assert plan_of(model).memory.value == expected


def traced_later(variable):
    return tf.function(lambda: tf.norm(variable))


def traced_before(variable):
    function = traced_later(variable)
    function()
    return function


def held_deep_down(variable):
    store = {"moments": [variable.value]}
    return lambda: tf.norm(store["moments"][0])


@pytest.mark.parametrize("reader", [traced_later, traced_before, held_deep_down])
def test_a_callback_that_holds_the_state_sees_it_in_every_step(large, reader):
    def norms(model, fit):
        with model.distribute_strategy.scope():
            model.optimizer.build(model.trainable_weights)
        seen, norm = [], reader(model.optimizer.variables[2])

        class Note(keras.callbacks.Callback):
            def on_train_batch_end(self, batch, logs=None):
                seen.append(norm())

        fit(model, X, Y, batch_size=16, shuffle=False, verbose=0, callbacks=[Note()])
        return seen

    expected = norms(build_on(None, network), keras.Model.fit)
    assert_close(norms(build_on(3, network), tfdist.fit), expected)


def noisy_network():
    middle = layers.BatchNormalization(), layers.Dropout(0.3), layers.LayerNormalization()
    return network(optimizers.SGD(0.05, 0.9), *middle)


def train_noisily(strategy, folder=None, dies_at=None):
    class Crash(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if self.model.optimizer.iterations.numpy() == dies_at:
                raise KeyError

    model = build_on(strategy, noisy_network)
    callbacks = [tfdist.callbacks.Warmup(base_batch_size=8, epochs=1), Crash()]
    callbacks += [tfdist.callbacks.Checkpoint(folder, every_steps=2)] if folder else []
    options = {"batch_size": 16, "micro_batch_size": 4, "epochs": 3, "seed": 1, "verbose": 0}
    tfdist.fit(model, X, Y, callbacks=callbacks, **options)
    return [each.numpy() for each in (*model.weights, *model.optimizer.variables)], model


@pytest.mark.slow
def test_a_run_resumes_exactly_and_on_any_number_of_replicas(large, tmp_path):
    with nccl.standing_in() as sums:
        expected, model = train_noisily(3)
        plan = plan_of(model)
        assert plan.reduction.value == "reduce-scatter" and "3 buckets" in plan.reduction.reason
        for name in "same", "other":
            with pytest.raises(KeyError):
                train_noisily(3, tmp_path / name, dies_at=5)
        assert_close(train_noisily(3, tmp_path / "same")[0], expected, atol=0)
    assert sums
    assert_close(train_noisily(1, tmp_path / "other")[0], expected)
    assert_close(train_noisily(1)[0], expected)


@pytest.mark.slow
def test_other_steps_through_the_nccl_stand_in(large):
    with nccl.standing_in():
        assert_fits_like_keras(own_step, X[:33], Y[:33], on=4)
        test_invariance.test_dropout_and_batch_norm_on_one_two_and_four_devices()
        test_invariance.test_under_xla_too_and_in_a_second_forward_pass("dice")


class Meddle(keras.callbacks.Callback):
    """On a cluster only the last worker changes the state, and only the chief reads it."""

    def on_epoch_end(self, epoch, logs=None):
        moment, alone = (
            self.model.optimizer.variables[2],
            not self.model.distribute_strategy.cluster_resolver,
        )
        if alone or not tfdist.is_chief():
            moment.assign(ops.convert_to_numpy(moment) * 3)
        if not alone and tfdist.is_chief() and epoch:
            moment.numpy()


def on_two_workers():
    with as_if_large():
        model = build_on(tfdist.get_strategy(), network)
        plan = plan_of(model)
        tfdist.fit(model, X, Y, batch_size=16, epochs=3, shuffle=False, callbacks=[Meddle()])
    return (
        plan.state.value,
        plan.reduction.reason,
        [v.numpy() for v in model.variables + model.optimizer.variables],
    )


@pytest.mark.processes
@pytest.mark.slow
def test_two_workers_shard_overlap_and_share_what_a_callback_assigns():
    reference = build_on(None, network)
    reference.fit(X, Y, batch_size=16, epochs=3, shuffle=False, callbacks=[Meddle()], verbose=0)
    for state, reduction, values in run_on_cluster(on_two_workers, devices_per_worker=2):
        assert state == "sharded" and "buckets" in reduction
        assert_close(
            values, [v.numpy() for v in reference.variables + reference.optimizer.variables]
        )


@pytest.mark.parametrize("replicas", [2, slow(4)])
def test_an_update_in_the_next_steps_launch_changes_no_bit(replicas):
    def train(**options):
        model = build_on(replicas, lambda: network(optimizers.Adam(0.01), layers.Dropout(0.2)))
        x, y = normal(260 * 8, 4), normal(260 * 8, 2, seed=1)
        history = tfdist.fit(model, x, y, batch_size=8, seed=0, verbose=0, **options).history
        assert_replicas_agree(model)
        return history, [each.numpy() for each in model.weights + model.optimizer.variables]

    with mock.patch.object(Chain, "__call__", autospec=True, side_effect=Chain.__call__) as chained:
        every_step = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: None)
        expected = train(callbacks=[every_step])
        assert not chained.called
        assert_close(train(), expected, atol=0)
        assert chained.called


@pytest.mark.slow
def test_a_large_state_is_sharded_by_itself():
    def build():
        return compiled(
            layers.Dense(1500, "tanh"),
            layers.Dense(1500),
            layers.Dense(2),
            optimizer=optimizers.Adam(1e-4, epsilon=1e-3),
        )

    model, _ = assert_fits_like_keras(build, X, Y, epochs=1)
    assert plan_of(model).state.value == "sharded"
    assert "small" in plan_of(build_on(3, network)).state.reason


def test_replicas_that_have_drifted_get_the_first_ones_values(large):
    model = build_on(3, network)
    tfdist.fit(model, X, Y, batch_size=16, verbose=0)
    variables, expected = ModelCache.of(model).variables, model.get_weights()
    for variable in (*model.weights, *model.optimizer.variables):
        last = variables.copies(variable)[-1]
        last.assign(last + 1)
    variables.make_replicas_equal()
    assert_replicas_agree(model)
    assert_close(model.get_weights(), expected, 0)
