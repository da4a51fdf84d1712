"""A substitute gives what TensorFlow's own operation gives."""

import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tests.support import assert_close, assert_fits_like_keras, compiled, normal, regression_data
from tfdist.engine.rewrites import REWRITES, base
from tfdist.engine.rewrites.key_once import KeyOnce
from tfdist.engine.rewrites.small_product import SmallProduct
from tfdist.engine.rewrites.uniform import HashedUniform
from tfdist.internals import graphs
from tfdist.internals.graphs import operation_types

FLOATS = "float16", "bfloat16", "float32", "float64"


def twin_of(function, *arrays):
    specs = [tf.TensorSpec([None, *array.shape[1:]], array.dtype) for array in arrays]
    twin = base.rewritten(tf.function(function).get_concrete_function(*specs), REWRITES)
    return tf.function(lambda *tensors: twin(list(tensors))).get_concrete_function(*specs)


def pool_gradient(window, strides, padding):
    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            pooled = tf.nn.max_pool2d(x, window, strides, padding)
        weights = tf.cast(tf.reshape(tf.range(tf.size(pooled)) % 9 + 1, tf.shape(pooled)), x.dtype)
        return tape.gradient(pooled, x, weights)

    return gradient


@pytest.mark.parametrize(
    ("window", "strides", "padding", "dtype", "gives_way"),
    [
        ((2, 2), (2, 2), "VALID", "float32", True),
        ((2, 2), (2, 2), "SAME", "float32", True),
        ((3, 2), (3, 2), "VALID", "float64", True),
        ((1, 4), (1, 4), "VALID", "float16", True),
        ((1, 1), (1, 1), "VALID", "float32", True),
        ((3, 3), (3, 3), "SAME", "float32", False),
        ((3, 3), (2, 2), "VALID", "float32", False),
    ],
)
def test_a_pools_gradient_goes_to_the_first_of_equal_values(
    window, strides, padding, dtype, gives_way
):
    x = np.round(normal(3, 7, 9, 2) - 1).astype(dtype)
    gradient = pool_gradient(window, strides, padding)
    twin = twin_of(gradient, x)
    assert ("MaxPoolGrad" not in operation_types(twin.graph)) == gives_way
    with tf.device("CPU:0"):
        expected = gradient(tf.constant(x))
    np.testing.assert_array_equal(twin(x), expected, strict=True)


@pytest.mark.parametrize(
    ("rows", "width", "has_product"),
    [(32, 64, False), (256, 64, True), (2_000, 10, False), (4_000, 10, True)],
)
def test_only_small_products_are_written_out(rows, width, has_product):
    x, w = normal(rows, 64), normal(64, width, seed=1) / 8

    def products(x):
        y = tf.matmul(x, w)
        return y, tf.matmul(y, w, transpose_b=True), tf.matmul(x, y, transpose_a=True) / rows

    twin = twin_of(products, x)
    whole = tf.function(lambda x: twin(x), jit_compile=True)
    y = x.astype("float64") @ w
    for actual, expected in zip(whole(x), (y, y @ w.T, x.T @ y / rows), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)
    code = whole.experimental_get_compiler_ir(x)("optimized_hlo")
    assert " conditional(" not in code
    assert any(mark in code for mark in (" dot(", "__cublas")) == has_product


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_hashed_numbers_are_uniform_and_independent(dtype):
    def draw(seed):
        with tf.name_scope("dropout"):
            return tf.cast(tf.random.stateless_uniform([200, 300], seed, dtype=dtype), "float32")

    plain = tf.function(draw, autograph=False).get_concrete_function(tf.TensorSpec([2], "int64"))
    twin = base.rewritten(plain, [HashedUniform()])
    compiled = tf.function(lambda seed: twin([seed]), jit_compile=True, autograph=False)
    drawn = np.stack([compiled(np.array([7, step])) for step in range(8)]).astype("float64")
    assert "rng" not in compiled.experimental_get_compiler_ir(np.array([7, 0]))("optimized_hlo")
    assert drawn.min() >= 0 and drawn.max() < 1
    counts = np.histogram(drawn, 64, (0, 1))[0]
    assert 30 < ((counts - counts.mean()) ** 2 / counts.mean()).sum() < 110  # Chi-square, of 63.
    scores = (drawn - drawn.mean()) / drawn.std()
    assert abs(np.mean(scores[1:, :, :-1] * scores[:-1, :, 1:])) < 4 / np.sqrt(scores[1:].size)
    for axis in range(3):
        pairs = np.delete(scores, 0, axis) * np.delete(scores, -1, axis)
        assert abs(pairs.mean()) < 4 / np.sqrt(pairs.size)


def test_only_dropout_draws_from_the_hash():
    dropout = layers.Dropout(0.5, name="thin")

    def draw(x):
        fixed = tf.random.stateless_uniform([3], [1, 2])
        return dropout(x, training=True), fixed

    drawn = graphs.traced(draw, [tf.TensorSpec([None, 3])]).graph.get_operations()
    rewrite = HashedUniform()
    hashed = [bool(rewrite.substitute(e)) for e in drawn if e.type in rewrite.operations]
    assert hashed == [False, True]


@pytest.mark.parametrize("shape", [(), (3, 4, 5)])
def test_making_the_key_once_changes_no_number(shape):
    def draw(seed):
        random = tf.random
        return [
            *(random.stateless_uniform(shape, seed, dtype=each) for each in FLOATS),
            *(random.stateless_normal(shape, seed, dtype=each) for each in FLOATS),
            *(random.stateless_uniform(shape, seed, 2, 99, each) for each in ("int32", "int64")),
            random.stateless_truncated_normal(shape, seed),
            random.stateless_uniform(shape, seed, alg="threefry"),
        ]

    plain = graphs.traced(draw, [tf.TensorSpec([2], "int64")])
    rewrite, members = KeyOnce(), plain.graph.get_operations()
    assert sum(bool(rewrite.substitute(e)) for e in members if e.type in rewrite.operations) >= 11
    twin = base.rewritten(plain, [rewrite])
    with tf.device("CPU:0"):
        found, expected = (
            tf.function(each, jit_compile=True, autograph=False)(np.array([7, 1]))
            for each in (lambda seed: twin([seed]), plain)
        )
    assert [each.numpy().tobytes() for each in found] == [e.numpy().tobytes() for e in expected]


def gradient_of_a_bias(x):
    return tf.raw_ops.BiasAddGrad(out_backprop=x), tf.reduce_sum(x, [0, 1], keepdims=True)


def gradient_of_positions(x):
    with tf.GradientTape() as tape:
        tape.watch(positions := tf.ones([5, 128]))
        placed = tf.broadcast_to(positions, tf.shape(x))
    return tape.gradient(placed, positions, x)


def dense_gradient(x):
    ids = tf.cast(x[:, 0, 0] * 9, "int32")  # Some repeat, and some are negative.
    return tf.math.unsorted_segment_sum(x[:, 1], ids, 2**15)


@pytest.mark.parametrize(
    ("function", "rewrite", "rows"),
    [
        (gradient_of_a_bias, "ColumnSum", 256),
        (gradient_of_a_bias, "ColumnSum", 3),
        (gradient_of_positions, "RowSum", 3),
        (dense_gradient, "SparseRows", 50),
    ],
)
def test_a_substitute_gives_the_same_numbers(function, rewrite, rows):
    x = tf.round(normal(rows, 5, 128) * 8) / 8  # Their sums are exact in any order.
    plain = graphs.traced(function, [tf.TensorSpec([None, 5, 128])])
    found = base.rewritable(plain.graph.get_operations(), REWRITES)
    assert [type(each).__name__ for each in found] == [rewrite]
    twin = base.rewritten(plain, REWRITES)
    actual = tf.function(lambda x: twin([x]), jit_compile=True, autograph=False)(x)
    assert_close(actual, function(x), atol=0)


@pytest.fixture
def replaced(monkeypatch):
    """The names of the operations that have given way."""
    found, call_instead = [], graphs.call_instead
    monkeypatch.setattr(
        graphs, "call_instead", lambda *each: found.extend(each[1]) or call_instead(*each)
    )
    return found


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_model_with_pooling_fits_like_keras(replicas, replaced):
    def build():
        stack = layers.Conv2D(3, 2, activation="relu"), layers.MaxPooling2D(), layers.Flatten()
        return compiled(*stack, layers.Dense(2), shape=(6, 7, 1))

    assert_fits_like_keras(build, normal(37, 6, 7, 1), normal(37, 2), on=replicas)
    assert any("MaxPoolGrad" in name for name in replaced)


def test_a_pool_over_rows_that_the_data_choose_is_not_compiled_for_each_count(replaced):
    class PoolsSome(layers.Layer):
        def call(self, x):
            chosen = tf.boolean_mask(x, x[:, 0, 0, 0] >= x[0, 0, 0, 0])
            return x[:, 0, 0] + tf.reduce_mean(tf.nn.max_pool2d(chosen, 2, 2, "VALID"))

    def build():
        return compiled(layers.Conv2D(2, 1), PoolsSome(), shape=(4, 4, 1))

    assert_fits_like_keras(build, normal(16, 4, 4, 1), normal(16, 2), on=1)
    assert not replaced


def test_a_gpus_rules_fit_like_keras(replaced, monkeypatch):
    def build():
        return compiled(layers.Dense(5, "tanh"), layers.Dense(2))

    monkeypatch.setattr(SmallProduct, "applies", lambda *_: True)
    assert_fits_like_keras(build, *regression_data(), on=1)
    assert any("MatMul" in name for name in replaced)
