"""XLA compiles the regions around what it cannot take, and that changes no result."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfdist
from tests import cases
from tests.cases import X, Y
from tests.engine.meeting_rows import TEXTS, around, text_model
from tests.support import ON_GPU, assert_close, assert_fits_like_keras, build_on, compiled, normal
from tfdist.engine.compiler import functions
from tfdist.internals.graphs import operation_types
from tfdist.training.experience import Experience


@pytest.fixture
def compiled_types(monkeypatch):
    """The types of the operations that XLA has been given."""
    found, name = set(), functions.named_by_content
    monkeypatch.setattr(
        functions, "named_by_content", lambda f: found.update(operation_types(f.graph)) or name(f)
    )
    return found


class HostLookup(layers.IntegerLookup):
    """Its refusal of XLA holds, so not even a GPU fuses it."""


def looking_up():
    table = HostLookup(vocabulary=[3, 5, 7])
    stack = table, layers.Embedding(4, 3), layers.Flatten(), layers.Dense(2)
    return compiled(*stack, shape=(6,), dtype="int32", optimizer="adam")


def refusing():
    odd = layers.Activation("softsign")
    odd.supports_jit = False
    return compiled(layers.Dense(4), odd, layers.Dense(2))


def with_a_loop():
    check = layers.Lambda(lambda x: tf.debugging.check_numerics(x, "spoilt"))
    return compiled(layers.Dense(2), check, layers.SimpleRNN(3), layers.Dense(2), shape=(2, 2))


CASES = {
    "LookupTableFindV2": (looking_up, cases.TOKENS),
    "Softsign": (refusing, X),
    "Where": (around(lambda x: x + tf.reduce_mean(tf.boolean_mask(x, x > 0))), X),
    "CheckNumerics": (with_a_loop, X.reshape(-1, 2, 2)),
}


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("left_out", CASES)
def test_the_rest_is_compiled(left_out, replicas, compiled_types):
    build, x = CASES[left_out]
    model, _ = assert_fits_like_keras(build, x[:32], Y[:32], on=replicas, epochs=1)
    assert "around" in tfdist.explain(model, x, Y, verbose=0).xla.reason
    assert left_out not in compiled_types and not compiled_types.isdisjoint(
        {"MatMul", "PartitionedCall"}
    )


def test_a_users_refusal_of_xla_holds_on_a_layer_that_keras_may_refuse_it_for():
    def build():
        recurrent = layers.LSTM(3, use_cudnn=False)
        recurrent.supports_jit = False
        return compiled(layers.Dense(2), recurrent, layers.Dense(2), shape=(2, 2))

    plan = tfdist.explain(build_on(1, build), X.reshape(-1, 2, 2), Y, verbose=0)
    assert "layer 'lstm" in plan.xla.reason


def test_no_shape_that_the_data_decide_reaches_xla(compiled_types):
    assert_fits_like_keras(text_model, TEXTS, Y, on=1, epochs=1)
    assert "BiasAdd" in compiled_types
    assert compiled_types.isdisjoint({"RaggedTensorToTensor", "ResourceScatterAdd"})


@pytest.mark.slow
def test_augmentation_in_the_model_is_the_same_on_any_number_of_replicas(compiled_types):
    def build():
        stack = layers.RandomRotation(0.2), layers.Flatten(), layers.Dense(8), layers.Dropout(0.5)
        return compiled(*stack, layers.Dense(2), shape=(6, 6, 1))

    def weights(replicas, size):
        model = build_on(replicas, build)
        options = {"batch_size": 8, "micro_batch_size": size, "seed": 0, "verbose": 0}
        tfdist.fit(model, normal(16, 6, 6, 1), Y[:16], **options)
        return model.get_weights()

    assert_close(weights(2, 4), weights(1, 4))
    assert_close(weights(2, 8), weights(1, None))
    assert "StatelessRandomGetKeyCounter" in compiled_types
    assert "ImageProjectiveTransformV3" not in compiled_types


@pytest.mark.skipif(not ON_GPU, reason="only a GPU keeps such a variable on the host")
@pytest.mark.parametrize("replicas", [1, 2])
def test_a_variable_of_int32_stays_outside_xla(replicas):
    class Counting(layers.Layer):
        def build(self, _):
            self.calls = self.add_weight((), "zeros", "int32", trainable=False)

        def call(self, x):
            self.calls.assign_add(1)
            return x

    def build():
        return compiled(layers.Dense(4), Counting(), layers.Dense(2))

    model, _ = assert_fits_like_keras(build, X[:32], Y[:32], on=replicas)
    assert int(model.layers[1].calls.numpy()) == 4
    assert "around" in tfdist.explain(model, X, Y, verbose=0).xla.reason


def test_a_run_from_format_1_keeps_its_choice():
    model = build_on(1, refusing)
    Experience.of(model).follows_format_1 = True
    assert not tfdist.explain(model, X, Y, verbose=0).xla.value


@pytest.mark.skipif(ON_GPU, reason="on a GPU such a label gives NaN, as in Keras")
@pytest.mark.parametrize("shift", [0, 1])
def test_an_own_steps_labels_are_checked_and_cut_out_only_if_it_changes_them(shift):
    class Classifying(keras.Sequential):
        def train_step(self, data):
            x, y = data
            with tf.GradientTape() as tape:
                losses = tf.nn.sparse_softmax_cross_entropy_with_logits(
                    y - 1 if shift else y, self(x)
                )
            weights = self.trainable_weights
            self.optimizer.apply(tape.gradient(losses, weights), weights)
            return {}

    def build():
        model = Classifying([keras.Input([4]), layers.Dense(3)])
        model.compile("sgd")
        return model

    x, y = normal(8, 4), np.arange(8, dtype="int32") % 3 + shift
    model, _ = assert_fits_like_keras(build, x, y, on=1)
    assert ("around" in tfdist.explain(model, x, y, verbose=0).xla.reason) == bool(shift)
    with pytest.raises(tf.errors.InvalidArgumentError if shift else ValueError, match="label"):
        tfdist.fit(model, x, y + 1, verbose=0)
