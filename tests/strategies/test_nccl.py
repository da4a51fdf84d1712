"""Every replica joins every sum, or separate GPUs would hang. A stand-in plays NCCL."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, optimizers

import tfdist
from tests import cases, nccl
from tests.engine import test_invariance
from tests.engine.test_custom_step import OwnStep, own_step
from tests.support import assert_close, assert_fits_like_keras, build_on, compiled, mlp, python
from tfdist.engine.cache import ModelCache

X, Y = cases.X, cases.Y


@pytest.fixture
def through_nccl():
    with nccl.standing_in() as sums:
        yield
    assert sums


@pytest.mark.processes
def test_the_stand_in_notices_a_replica_that_stays_away():
    script = """
import tensorflow as tf, tfdist
from tests import nccl
tfdist.virtual_devices(2)
with nccl.standing_in(seconds=1):
    strategy = tfdist.mirrored(2)
    def first_only():
        values = strategy.run(lambda: tf.ones(4))
        (sums,) = strategy.extended.batch_reduce_to("SUM", [(values, values)])
        return strategy.experimental_local_results(sums)[0]
    tf.function(first_only, autograph=False)()
"""
    assert "DeadlineExceededError" in python("-c", script).stderr


def test_idle_replicas_in_training_and_in_evaluation(through_nccl):
    case = cases.CASES["mask_and_weights"]
    validation = case["x"][:17], case["y"][:17], case["sample_weight"][:17]
    assert_fits_like_keras(**case, on=4, micro_batch_size=3, validation_data=validation, epochs=1)


def test_an_overflow_is_skipped_on_idle_replicas_too(through_nccl):
    def build():
        inner = optimizers.SGD(0.05, gradient_accumulation_steps=2)
        return mlp(optimizers.LossScaleOptimizer(inner, initial_scale=2.0**126))

    model, _ = assert_fits_like_keras(build, X, 30 * Y, epochs=4, atol=1e-4)
    assert model.optimizer.dynamic_scale.numpy() < 2.0**126 and model.optimizer.iterations.numpy()


def test_an_own_step_with_fewer_rows_than_replicas(through_nccl):
    assert_fits_like_keras(own_step, X[:33], Y[:33], on=4)


def test_an_all_reduce_in_an_own_step_is_of_the_whole_batch(through_nccl):
    class Counting(OwnStep):
        def test_step(self, data):
            context = tf.distribute.get_replica_context()
            return {"total": context.all_reduce("SUM", tf.reduce_sum(data[0]))}

    def build():
        model = Counting([keras.Input((4,)), layers.Dense(2)])
        model.compile("sgd", "mse")
        return model

    logs = tfdist.evaluate(build_on(2, build), X[:8], Y[:8], verbose=0, return_dict=True)
    assert_close(logs["total"], X[:8].sum())


def test_dropout_and_batch_norm_as_on_one_device(through_nccl):
    assert_close(test_invariance.train_dropout_cnn(3), test_invariance.train_dropout_cnn(1))


def test_weights_in_bfloat16(through_nccl):
    def build():
        dense = layers.Dense(1, use_bias=False, kernel_initializer="zeros", dtype="bfloat16")
        return compiled(dense, shape=(1,), optimizer=optimizers.SGD(1.0), loss=lambda _, p: p[:, 0])

    model, x = build_on(2, build), np.array([[1.0], [2.0], [4.0], [5.0]])
    tfdist.fit(model, x, x, verbose=0)
    assert float(model.get_weights()[0][0, 0]) == -x.mean()


def test_integers_sum_exactly_and_need_no_operation_that_a_gpu_lacks(through_nccl):
    own = ModelCache.of(build_on(2, mlp)).replicas

    def total():
        counts = []
        for device in own.devices:
            with tf.device(device):
                counts.append([tf.constant([2**60 + 1, -5, 2**32 - 1], tf.int64)])
        return own.all_sum(counts)

    trace = tf.function(total, autograph=False).get_concrete_function()
    splits = [each for each in trace.graph.get_operations() if each.type == "SplitV"]
    assert splits and all(each.outputs[0].dtype.is_floating for each in splits)
    assert [each.numpy().tolist() for (each,) in trace()] == [[2**61 + 2, -10, 2**33 - 2]] * 2
