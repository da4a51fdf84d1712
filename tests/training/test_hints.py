"""The clock is a stand-in, so nothing here is timed."""

import itertools
import types

import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfdist
from tests.support import ON_GPU, build_on, compiled, mlp, regression_data
from tfdist.training import hints


@pytest.mark.parametrize(("streamed", "said"), [(True, 1), (False, 0)])
def test_waiting_for_input_is_said_once(monkeypatch, caplog, streamed, said):
    monkeypatch.setattr(
        hints, "time", types.SimpleNamespace(perf_counter=itertools.count(0, 99).__next__)
    )
    model, arrays = build_on(1, mlp), regression_data()
    data = [tf.data.Dataset.from_tensor_slices(arrays).batch(8)] if streamed else arrays
    for _ in range(2):
        tfdist.fit(model, *data, epochs=3, verbose=0)
    assert caplog.text.count("waits for its input") == said


def convolution():
    return compiled(layers.Conv2D(16, 3), layers.GlobalMaxPool2D(), shape=(32, 32, 3))


@pytest.mark.parametrize(
    ("build", "replicas", "said"), [(mlp, 2, 1), (mlp, 1, int(ON_GPU)), (convolution, 2, 0)]
)
def test_a_model_too_small_for_its_devices_is_said_once(monkeypatch, caplog, build, replicas, said):
    monkeypatch.setattr(hints, "_SHORT_STEP", np.inf)
    model = build_on(replicas, build)
    x, y = (np.ones((16, *shape[1:])) for shape in (model.input_shape, model.output_shape))
    for _ in range(2):
        tfdist.fit(model, x, y, epochs=2, verbose=0)
    assert caplog.text.count("too small for its devices") == said
