"""Code is compiled once and ahead of the steps, and that changes no result."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfdist
from tests import cases
from tests.checkpoints.support import rich_model
from tests.support import assert_fits_like_keras, build_on, compiled, regression_data
from tfdist.engine.cache import ModelCache
from tfdist.engine.compiler import asking
from tfdist.engine.loop.device_loop import DeviceLoop
from tfdist.internals import naming
from tfdist.training import context


@pytest.fixture
def names(monkeypatch):
    """Those that functions get, the outermost last."""
    found, rename = [], naming._rename

    def recording(definition, new_names):
        rename(definition, new_names)
        found.append(definition.signature.name)

    monkeypatch.setattr(naming, "_rename", recording)
    return found


def test_functions_share_a_name_only_if_they_compute_the_same(names):
    def name(body, shape=(2,)):
        function = tf.function(body, jit_compile=True)
        naming.named_by_content(function.get_concrete_function(*[tf.TensorSpec(shape)] * 2))
        return names[-1]

    def branching(factor):
        return lambda a, b: tf.cond(a[0] > 0, lambda: a * factor, lambda: b)

    def difference(a, b):
        return a - b

    assert name(branching(2.0)) == name(branching(2.0))
    assert name(difference) == name(lambda x, y: tf.subtract(x, y, name="other"))
    different = [
        *map(name, (difference, branching(2.0), branching(3.0))),
        name(lambda a, b: b - a),
        name(lambda a, b: (a - b, b)),
        name(lambda a, b: (b, a - b)),
        name(lambda a, b: a * np.r_[np.ones(999, "f"), np.float32(1)][:, None]),
        name(lambda a, b: a * np.r_[np.ones(999, "f"), np.float32(2)][:, None]),
        name(difference, shape=(3,)),
    ]
    tf.config.experimental.enable_tensor_float_32_execution(True)
    try:
        different.append(name(difference))
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(False)
    assert len(set(different)) == len(different)


def test_a_second_model_of_one_kind_uses_the_same_code_on_its_own_weights(names):
    def build(rate):
        return lambda: compiled(layers.Dense(2), optimizer=keras.optimizers.SGD(rate))

    assert_fits_like_keras(build(0.1), *regression_data(), on=1)
    first = set(names)
    assert_fits_like_keras(build(0.2), *regression_data(), on=1)
    assert first and set(names) == first


@pytest.mark.parametrize("replicas", [1, 2])
def test_compiling_ahead_leaves_nothing_to_trace_and_changes_no_bit(replicas, monkeypatch):
    monkeypatch.setattr(DeviceLoop, "_replicas_share_code", True)
    x, y = regression_data(21)
    traces = []

    def run():
        model = build_on(replicas, rich_model)

        def count(*_):
            traces.append([len(each._traces) for each in ModelCache.of(model).loops.values()])

        watch = keras.callbacks.LambdaCallback(on_epoch_begin=count, on_train_end=count)
        options = {"batch_size": 8, "validation_data": (x, y), "verbose": 0, "callbacks": watch}
        history = tfdist.fit(model, x, y, **options).history
        return history, [each.numpy() for each in (*model.variables, *model.optimizer.variables)]

    ahead = run()
    assert traces[0] == traces[1] and all(traces[0])
    monkeypatch.setattr(context, "compile_ahead", lambda *_: None)
    np.testing.assert_equal(ahead, run())


def test_compiling_ahead_keeps_what_the_metrics_have_counted(monkeypatch):
    monkeypatch.setattr(DeviceLoop, "_replicas_share_code", True)
    model, (x, y) = build_on(2, rich_model), regression_data(8)
    tfdist.evaluate(model, x, y, batch_size=8, verbose=0)
    metrics, found = ModelCache.of(model).metrics(), []
    before = metrics.logs()
    watch = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: found.append(metrics.logs()))
    tfdist.fit(model, x, y, batch_size=8, verbose=0, callbacks=watch)
    assert found == [before]


@pytest.mark.parametrize("replicas", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_xla_applies_sparse_gradients_as_keras_does(replicas):
    def build():
        return cases.tagger(optimizer=keras.optimizers.Adam(0.01))

    model, _ = assert_fits_like_keras(build, cases.TOKENS, cases.TAGS, on=replicas)
    (prepared,) = (loop.prepared for loop in ModelCache.of(model).loops.values())
    assert prepared.traits.has_sparse_gradients and prepared.plan().update.value == "xla"


def test_xla_is_asked_once_about_a_step_that_it_takes(monkeypatch, tmp_path):
    def ask(*question):
        asked.append(question)
        return answer

    def takes(activation):
        model = build_on(1, lambda: compiled(layers.Dense(2, activation)))
        return tfdist.explain(model, cases.X, cases.Y, verbose=0).xla.value

    monkeypatch.setenv("TFDIST_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(asking, "_MANY_OPERATIONS", 0)
    monkeypatch.setattr(asking, "_ask", ask)
    asked, answer = [], None
    assert takes("relu") and takes("relu") and len(asked) == 1
    answer = "XLA cannot compile it"
    assert not takes("tanh") and not takes("tanh") and takes("relu")
