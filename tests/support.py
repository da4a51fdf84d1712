"""Models, data and comparisons that many tests share. The reference is plain Keras."""

import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import tfdist

ROOT = Path(__file__).parent.parent
ON_GPU = bool(tf.config.list_physical_devices("GPU"))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def integers(high, *shape, seed=0):
    return np.random.default_rng(seed).integers(high, size=shape).astype("int32")


def regression_data(rows=37):
    return normal(rows, 4), normal(rows, 2, seed=1)


def compiled(*stack, shape=(4,), dtype=None, optimizer=None, loss="mse", **options):
    model = keras.Sequential([keras.Input(shape, dtype=dtype), *stack])
    model.compile(optimizer or keras.optimizers.SGD(0.05, momentum=0.9), loss, **options)
    return model


def mlp(optimizer=None, **options):
    return compiled(layers.Dense(6, "tanh"), layers.Dense(2), optimizer=optimizer, **options)


def one_weight(optimizer, **options):
    """The loss is the mean of `w * x`, so the gradient is the mean of `x`. `w` starts at 0."""
    return compiled(
        layers.Dense(1, use_bias=False, kernel_initializer="zeros"),
        shape=(1,),
        optimizer=optimizer,
        loss=options.pop("loss", lambda y, prediction: prediction[:, 0]),
        **options,
    )


def weight_of(model):
    return float(model.get_weights()[0][0, 0])


def dropout_cnn():
    return compiled(
        layers.Conv2D(4, 3, use_bias=False),
        layers.BatchNormalization(momentum=0.8),
        layers.Activation("tanh"),
        layers.Dropout(0.3),
        layers.Flatten(),
        layers.Dense(3),
        shape=(6, 6, 1),
        optimizer=keras.optimizers.SGD(0.02, momentum=0.9),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    )


def build_on(strategy, build):
    """`strategy` may be a number of replicas, or None for plain Keras."""
    keras.utils.set_random_seed(1)
    if strategy is None:
        model = build()
        model.jit_compile = False
        return model
    if isinstance(strategy, int):
        strategy = tfdist.mirrored(strategy)
    with strategy.scope():
        return build()


def assert_close(actual, expected, atol=1e-5, name=""):
    actual, expected = tf.nest.flatten(actual), tf.nest.flatten(expected)
    assert len(actual) == len(expected)
    for a, e in zip(actual, expected, strict=True):
        if np.asarray(e).dtype.kind == "O":
            np.testing.assert_array_equal(a, e)
        else:
            a, e = np.asarray(a, np.float64), np.asarray(e, np.float64)
            np.testing.assert_allclose(a, e, 0, atol, equal_nan=False, err_msg=name, strict=True)


def assert_replicas_agree(model):
    strategy = model.distribute_strategy
    for variable in [*model.weights, *(model.optimizer.variables if model.optimizer else ())]:
        first, *others = strategy.experimental_local_results(variable.value)
        for other in others:
            np.testing.assert_array_equal(other.numpy(), first.numpy(), err_msg=variable.path)


def assert_fits_like_keras(
    build, x, y=None, *, on=3, micro_batch_size=None, atol=1e-5, ignored_logs=(), **options
):
    options = {"epochs": 2, "shuffle": False, "verbose": 0, **options}
    if not isinstance(x, tf.data.Dataset | keras.utils.PyDataset):
        options.setdefault("batch_size", 16)
    reference = build_on(None, build)
    expected = reference.fit(x, y, **options).history
    model = build_on(on, build)
    history = tfdist.fit(model, x, y, micro_batch_size=micro_batch_size, **options).history

    assert_close(model.get_weights(), reference.get_weights(), atol, "weights")
    assert_replicas_agree(model)
    assert int(model.optimizer.iterations.numpy()) == int(reference.optimizer.iterations.numpy())
    assert history.keys() == expected.keys()
    for name in expected.keys() - set(ignored_logs):
        scale = max(1, np.abs(expected[name]).max())
        assert_close(history[name], expected[name], atol * scale, name)
    return model, reference


def python(*arguments, timeout=300, **environment):
    """Runs Python in a new process that sees no GPU."""
    path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": "-1", **environment},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
