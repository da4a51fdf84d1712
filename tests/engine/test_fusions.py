"""A fused form gives the values and gradients of the plain one, or stands aside and says why.

Without a GPU, the kernels run in Triton's interpreter.
"""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import tfdist
from tests.engine.interpreting import Interpreter
from tests.support import (
    ON_GPU,
    assert_close,
    assert_fits_like_keras,
    build_on,
    compiled,
    integers,
    mlp,
    normal,
)
from tfdist.engine import preparing
from tfdist.engine.analysis.facts import Fusible
from tfdist.engine.cache import ModelCache
from tfdist.engine.fusions import FUSIONS, base, fusions_for
from tfdist.engine.fusions.twin import twin_of
from tfdist.engine.kernels import building
from tfdist.engine.kernels.recurrent import Recurrence
from tfdist.engine.tracing import UPDATE_SCOPE
from tfdist.internals import graphs

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
slow = pytest.mark.slow if not ON_GPU else lambda test: test


def slowly(*values):
    return pytest.param(*values, marks=() if ON_GPU else pytest.mark.slow)


def without_xla_around_python(function, specs):
    calls_python = hasattr(getattr(function, "__self__", None), "programs")
    return graphs.traced(function, specs, jit_compile=not calls_python)


@pytest.fixture(scope="module", autouse=True)
def kernels():
    if ON_GPU:
        yield
        return
    interpreter = Interpreter()
    with pytest.MonkeyPatch.context() as patch, interpreter.child:
        patch.setattr(building.Program, "launch", lambda *each: interpreter.launch(*each))
        patch.setattr(building, "_built", lambda _: None)
        patch.setattr(base, "_traced", without_xla_around_python)
        patch.setattr(preparing, "takes_gpu_fusions", lambda *_: True)
        yield


@pytest.fixture
def rounding_float32():
    tf.config.experimental.enable_tensor_float_32_execution(True)
    yield
    tf.config.experimental.enable_tensor_float_32_execution(False)


def with_gradients(function, arrays, open_axes=1):
    """Traces the outputs, and the gradients of a weighted sum of them for all float inputs."""

    def both(*tensors):
        floats = [each for each in tensors if each.dtype.is_floating]
        with tf.GradientTape() as tape:
            tape.watch(floats)
            outputs = [tf.cast(each, "float32") for each in tf.nest.flatten(function(*tensors))]
            places = [tf.reshape(tf.range(tf.size(each)), tf.shape(each)) for each in outputs]
            terms = [
                a * tf.cos(tf.cast(b, "float32")) for a, b in zip(outputs, places, strict=True)
            ]
            loss = sum(map(tf.reduce_sum, terms))
        gradients = tape.gradient(loss, [*floats, *tape.watched_variables()])
        return [*outputs, *(each for each in gradients if each is not None)]

    specs = [tf.TensorSpec([None] * open_axes + [*a.shape[open_axes:]], a.dtype) for a in arrays]
    return graphs.traced(both, specs)


def assert_fuses(function, *arrays, work="attention", tolerance=2e-5, open_axes=1):
    arrays = list(map(tf.constant, arrays))
    plain = with_gradients(function, arrays, open_axes)
    twin, found = base.fused(plain, FUSIONS)
    assert Fusible(work) in found
    assert not {"Softmax", "CudnnRNNV3"} & graphs.operation_types(twin.graph)
    for actual, expected in zip(twin(*arrays), plain(*arrays), strict=True):
        assert_close(actual, expected, tolerance * max(np.abs(np.float32(expected)).max(), 1))


def ragged_mask(rows, queries, keys):
    """Rows of several lengths. The last sees no key at all, and the first has holes."""
    mask = np.arange(keys) < np.linspace(keys, 0, rows)[:, None, None] + np.zeros((queries, 1))
    mask[0] &= integers(4, queries, keys) > 0
    return mask


def heads(rows, length, count, width, seed, dtype="float32"):
    return tf.cast(normal(rows, length, count, width, seed=seed), dtype)


@pytest.mark.parametrize(
    ("queries", "keys", "width", "key_heads", "is_causal", "is_masked"),
    [
        (70, 133, 10, 2, False, True),
        slowly(130, 130, 16, 2, True, False),
        slowly(33, 64, 24, 1, True, True),
        slowly(200, 37, 64, 2, False, False),
    ],
)
def test_dot_product_attention(queries, keys, width, key_heads, is_causal, is_masked):
    def attend(q, k, v, mask):
        mask = mask[:, None] if is_masked else None
        return ops.dot_product_attention(q, k, v, mask=mask, is_causal=is_causal)

    k, v = (heads(3, keys, 2 * key_heads, width, seed) for seed in (1, 2))
    assert_fuses(attend, heads(3, queries, 4, width, 0), k, v, ragged_mask(3, queries, keys))


def attention_layer(kind, dropout):
    if kind == "grouped":
        return layers.GroupQueryAttention(8, 4, 2, dropout=dropout)
    return layers.MultiHeadAttention(2, 8, value_dim=20, dropout=dropout)


@pytest.mark.parametrize(
    ("kind", "dropout", "open_axes"),
    [
        ("multi", 0.1, 2),
        slowly("multi", 0.0, 1),
        slowly("grouped", 0.1, 1),
        slowly("grouped", 0, 1),
    ],
)
def test_attention_layers(kind, dropout, open_axes):
    """With a rate of dropout, they take another path even where they drop nothing."""
    layer, x, memory = attention_layer(kind, dropout), normal(3, 67, 6), normal(3, 67, 6, seed=1)
    layer(x, memory)

    def attend(x, memory, mask):
        return layer(x, memory, attention_mask=mask, use_causal_mask=True)

    assert_fuses(attend, x, memory, ragged_mask(3, 67, 67), open_axes=open_axes)


@slow
def test_attention_written_by_hand_on_one_tensor():
    def attend(x):
        return tf.nn.softmax(tf.matmul(x, x, transpose_b=True) / 3.0) @ x

    assert_fuses(attend, normal(2, 40, 9))


@pytest.mark.parametrize("dtype", [slowly("float16"), pytest.param("bfloat16", marks=needs_gpu)])
def test_attention_in_half_precision_is_as_accurate_as_its_plain_form(dtype):
    def attend(q, k, v):
        return ops.dot_product_attention(q, k, v, is_causal=True)

    halves = [heads(2, 150, 2, 64, seed, dtype) for seed in range(3)]
    wide = [tf.cast(each, "float32") for each in halves]
    plain, exact = with_gradients(attend, halves), with_gradients(attend, wide)(*wide)
    twin, _ = base.fused(plain, FUSIONS)
    assert twin is not plain
    for own, usual, expected in zip(twin(*halves), plain(*halves), exact, strict=True):
        error, usual_error = (np.std(np.float32(each) - expected) for each in (own, usual))
        assert error < usual_error


def test_dropout_in_attention_is_fair_and_its_gradient_drops_the_same_weights():
    size, rate = 128, 0.3

    def attend(q, k, v, seed):
        weights = tf.nn.softmax(tf.einsum("btnd,bsnd->bnts", q, k))
        weights = tf.nn.experimental.stateless_dropout(weights, rate, seed[0])
        return tf.einsum("bnts,bsnd->btnd", weights, v)

    q, k = (heads(2, size, 2, 8, seed) / 2 for seed in range(2))
    unit = tf.constant(np.broadcast_to(np.eye(size, dtype="float32")[:, None], (2, size, 2, size)))
    seed = tf.constant([[1, 2]] * 2)
    twin, _ = base.fused(with_gradients(attend, [q, k, unit, seed]), FUSIONS)
    results = twin(q, k, unit, seed)  # With those values, the output is the weights themselves.
    kept = np.transpose(results[0], [0, 2, 1, 3]) > 0

    def attend_with_that_mask(q, k, v):
        weights = tf.nn.softmax(tf.einsum("btnd,bsnd->bnts", q, k)) * kept / (1 - rate)
        return tf.einsum("bnts,bsnd->btnd", weights, v)

    assert_close(results, with_gradients(attend_with_that_mask, [q, k, unit])(q, k, unit), 2e-5)
    other = np.transpose(twin(q, k, unit, seed + 1)[0], [0, 2, 1, 3]) > 0
    scores = (np.stack([kept, other]) - (1 - rate)) / np.sqrt(rate * (1 - rate))
    assert abs(scores.mean()) < 4 / np.sqrt(scores.size)
    for axis in range(5):  # Seeds, rows, heads, queries and keys are all independent.
        pairs = np.delete(scores, 0, axis) * np.delete(scores, -1, axis)
        assert abs(pairs.mean()) < 4 / np.sqrt(pairs.size)
        assert abs(scores.sum(axis).var() / scores.shape[axis] - 1) < 0.2


def plain_attention(x, change=lambda scores: scores, finish=lambda out, weights: out):
    weights = tf.nn.softmax(change(tf.matmul(x, x * 2, transpose_b=True)))
    return finish(weights @ (x + 1), weights)


def penalised(x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        out = plain_attention(x) ** 2
    return tape.gradient(out, x)


@pytest.mark.parametrize(
    ("function", "length", "reason"),
    [
        (lambda x: plain_attention(x, lambda s: s + x[..., :1]), 40, "get a bias"),
        (lambda x: plain_attention(x, tf.tanh), 40, "capped"),
        (lambda x: plain_attention(x, lambda s: s * tf.reduce_mean(x)), 40, "in other ways"),
        (lambda x: plain_attention(x, lambda s: tf.where(s > 0, s, -1.0)), 40, "mask is unusual"),
        (lambda x: plain_attention(x, lambda s: tf.where(s > 0, s, -1e9)), 40, "in other ways"),
        (lambda x: plain_attention(x, finish=lambda *both: both), 40, "in other ways"),
        (
            lambda x: plain_attention(x, lambda s: tf.cast(tf.cast(s, "int8"), s.dtype)),
            40,
            "rounds",
        ),
        (penalised, 40, "in other ways"),
        (lambda x: plain_attention(tf.cast(x, "float64")), 40, "float64"),
        (plain_attention, 8, "fewer than 32"),
    ],
)
def test_attention_that_does_not_fit_keeps_its_plain_form(function, length, reason):
    plain = with_gradients(function, [tf.zeros([2, length, 4])])
    twin, (found,) = base.fused(plain, FUSIONS)
    assert twin is plain
    assert reason in found.obstacle


def transformer(dropout=0.0):
    tokens = keras.Input([40], dtype="int32")
    x = layers.Embedding(9, 8, mask_zero=True)(tokens)
    x = x + layers.MultiHeadAttention(2, 4, dropout=dropout)(x, x, use_causal_mask=True)
    model = keras.Model(tokens, layers.Dense(9)(x))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    rate = keras.optimizers.schedules.ExponentialDecay(0.5, 1, 0.5)
    model.compile(keras.optimizers.Adam(rate, epsilon=0.1, use_ema=True), loss)
    return model


def sentences(rows):
    x = (1 + integers(8, rows, 40)) * (np.arange(40) <= integers(40, rows, 1))
    return x, np.roll(x, 1)


@pytest.mark.parametrize("replicas", [slowly(1), 2])
def test_a_transformer_fits_like_keras(replicas):
    x, y = sentences(5)
    model, _ = assert_fits_like_keras(transformer, x, y, on=replicas, batch_size=5)
    plan = tfdist.explain(model, x, y, batch_size=5)
    assert "attention" in plan.fusions.value
    assert not plan.gathering.value
    assert plan.division.value == ("divided" if replicas > 1 else "whole")


@slow
def test_dropout_in_attention_is_the_same_on_any_number_of_replicas():
    def trained(replicas, dropout):
        model = build_on(replicas, lambda: transformer(dropout))
        tfdist.fit(model, *sentences(8), batch_size=4, micro_batch_size=2, verbose=0)
        return model.get_weights()

    expected = trained(1, 0.4)
    assert_close(trained(2, 0.4), expected, 1e-6)
    assert np.abs(trained(1, 1e-6)[0] - expected[0]).max() > 1e-4


def recurrence_by_hand(gates, x, h, c, parameters, lengths):
    """cuDNN's equations, step by step."""
    features, units = x.shape[2], h.shape[2]
    sizes = [gates * units * each for each in (features, units, 1, 1)]
    kernel, recurrent, bias, later = tf.split(parameters, sizes)
    h, c, outputs = h[:, 0], c[:, 0], []
    for step in range(x.shape[1]):
        new = tf.matmul(x[:, step], tf.reshape(kernel, [-1, features]), transpose_b=True) + bias
        old = tf.matmul(h, tf.reshape(recurrent, [-1, units]), transpose_b=True) + later
        is_used, g = (step < lengths)[:, None], tf.split(new + old, gates, 1)
        if gates == 4:
            c = tf.where(is_used, tf.sigmoid(g[1]) * c + tf.sigmoid(g[0]) * tf.tanh(g[2]), c)
            output = tf.sigmoid(g[3]) * tf.tanh(c)
        else:
            candidate = tf.tanh(new[:, -units:] + tf.sigmoid(g[0]) * old[:, -units:])
            output = (1 - tf.sigmoid(g[1])) * candidate + tf.sigmoid(g[1]) * h
        h = tf.where(is_used, output, h)
        outputs.append(tf.where(is_used, h, 0.0))
    return [tf.stack(outputs, 1), h[:, None], c[:, None]]


@pytest.mark.parametrize(("gates", "size"), [(4, 1.0), (3, 1e-9), slowly(4, 1e9)])
def test_the_recurrent_kernel_follows_the_equations(gates, size):
    """To the precision of TensorFloat-32, for gradients of any size."""
    kernel, lengths = Recurrence(gates, 3, 21), tf.constant(1 + integers(5, 11))
    x, h, c = normal(11, 5, 3), normal(11, 1, 21, seed=1), normal(11, 1, 21, seed=2)
    floats = list(map(tf.constant, (x, h, c, normal(gates * 21 * 26, seed=3) / 5)))
    with tf.GradientTape() as tape:
        tape.watch(floats)
        expected = recurrence_by_hand(gates, *floats, lengths)
    given = [tf.constant(normal(*t.shape, seed=at) * size) for at, t in enumerate(expected)]
    expected += tape.gradient(expected, floats, given)

    @tf.function(jit_compile=ON_GPU, autograph=False)
    def both(x, h, c, parameters):
        *results, kept = kernel.forward(x, h, c, parameters, lengths)
        return results + kernel.backward(x, h, parameters, lengths, results[0], kept, *given)

    for a, e in zip(both(*floats), expected, strict=True):
        assert_close(a, e, 2e-3 * np.abs(e).max())


@needs_gpu
@pytest.mark.usefixtures("rounding_float32")
@pytest.mark.parametrize("kind", [layers.LSTM, layers.GRU])
def test_recurrent_layers(kind):
    layer = layers.Bidirectional(kind(100, return_sequences=True, return_state=True))
    x, mask = normal(19, 23, 7), np.arange(23) <= integers(23, 19, 1)
    layer(x)
    assert_fuses(lambda x, mask: layer(x, mask=mask), x, mask, work="recurrence", tolerance=3e-3)


@needs_gpu
@pytest.mark.usefixtures("rounding_float32")
@pytest.mark.parametrize("replicas", [1, 2])
def test_a_recurrent_model_fits_like_keras(replicas):
    def build():
        stack = layers.Embedding(9, 8, mask_zero=True), layers.GRU(9, return_sequences=True)
        model = keras.Sequential([keras.Input([40], dtype="int32"), *stack, layers.LSTM(2)])
        model.compile(keras.optimizers.SGD(0.5), "mse")
        return model

    x, y = sentences(21)[0], normal(21, 2)
    model, _ = assert_fits_like_keras(build, x, y, on=replicas, atol=2e-3)
    plan = tfdist.explain(model, x, y)
    assert "recurrence" in plan.fusions.value
    assert not plan.gathering.value


@pytest.mark.parametrize("fill_mode", ["reflect", "wrap", "nearest", "constant"])
@pytest.mark.parametrize(("interpolation", "rows"), [("bilinear", 5), slowly("nearest", 1)])
def test_a_warp_gives_tensorflows_pixels(fill_mode, interpolation, rows):
    def warp(images, transforms):
        return tf.raw_ops.ImageProjectiveTransformV3(
            images=images,
            transforms=transforms,
            output_shape=[11, 8],
            fill_value=0.5,
            interpolation=interpolation.upper(),
            fill_mode=fill_mode.upper(),
        )

    transforms = normal(rows, 8) * [1, 1, 20, 1, 1, 20, 0.01, 0.01] / np.float32(2)
    arrays = normal(5, 7, 9, 2), np.float32(transforms)
    specs = [tf.TensorSpec([None, *each.shape[1:]]) for each in arrays]
    twin, found = base.fused(graphs.traced(warp, specs), FUSIONS)
    assert found == (Fusible("warping"),)
    with tf.device("CPU:0"):
        expected = warp(*arrays)
    assert_close(twin(*arrays)[0], expected, 1e-4)


@slow
def test_augmentation_layers_are_fused_and_the_same_on_any_number_of_replicas():
    def build():
        stack = layers.RandomRotation(0.2), layers.RandomZoom(0.2), layers.Flatten()
        return compiled(layers.Dense(2), *stack, layers.Dense(2), shape=(6, 6, 1))

    def trained(replicas):
        model, data = build_on(replicas, build), (normal(8, 6, 6, 1), normal(8, 2))
        tfdist.fit(model, *data, batch_size=4, micro_batch_size=2, verbose=0)
        plan = tfdist.explain(model, *data, batch_size=4, micro_batch_size=2)
        assert "warping" in plan.fusions.value
        assert not plan.gathering.value
        return model.get_weights()

    assert_close(trained(2), trained(1))


@pytest.mark.parametrize(
    ("is_rounded", "size", "tied"),
    [(True, 1e-12, True), (False, 1, False), slowly(True, 1e9, False)],
)
def test_a_head_of_many_classes(is_rounded, size, tied, request):
    """In float16 it is as precise as TensorFloat-32, for gradients of any size."""

    def losses(x, table, labels):
        logits = tf.matmul(tf.reshape(x, [-1, 6]), table, transpose_b=tied)
        logits = tf.reshape(logits, [-1, 3, 4099]) + tf.sin(tf.range(4099.0))
        return size * tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)

    table = normal(4099, 6, seed=1) * 1e-6
    arrays = normal(5, 3, 6) * 1e6, table if tied else table.T, integers(4099, 5, 3)
    arrays = list(map(tf.constant, arrays))
    plain = with_gradients(lambda x, _, y: losses(x, arrays[1], y), arrays)
    expected = with_gradients(losses, arrays, open_axes=0)(*arrays)
    if is_rounded:
        request.getfixturevalue("rounding_float32")
    for trace in plain, with_gradients(losses, arrays, open_axes=0):
        twin, found = base.fused(trace, FUSIONS)
        assert found == (Fusible("cross-entropy"),)
        assert "MatMul" not in {each.type for each in twin.graph.get_operations()}
        for a, e in zip(twin(*arrays), expected, strict=False):
            assert_close(a, e, (4e-3 if is_rounded else 1e-5) * np.abs(e).max())


@pytest.mark.parametrize("replicas", [slowly(1), slowly(2)])
def test_a_language_model_fits_like_keras(replicas):
    def build():
        stack = layers.Embedding(9, 8, mask_zero=True), layers.Dense(4099, "softmax")
        loss = "sparse_categorical_crossentropy"
        return compiled(*stack, shape=[40], dtype="int32", loss=loss, metrics=["accuracy"])

    model, _ = assert_fits_like_keras(build, *sentences(5), on=replicas, batch_size=5)
    plan = tfdist.explain(model, *sentences(5), batch_size=5)
    assert "cross-entropy" in plan.fusions.value
    assert not plan.gathering.value


@pytest.mark.parametrize("replicas", [slowly(1), slowly(2)])
def test_integers_are_looked_up_as_in_keras(replicas):
    known = [2**62, -7, 3, 11, 2**40 + 1, 5, -(2**62)]

    def build():
        table = layers.IntegerLookup(vocabulary=known, num_oov_indices=2, mask_token=0)
        stack = table, layers.Embedding(10, 3), layers.Flatten(), layers.Dense(2)
        return compiled(*stack, shape=[4], dtype="int64")

    x = np.array([*known, 0, 4, 2**40, 2**63 - 1, -(2**63)] * 2).reshape(6, 4)
    model, _ = assert_fits_like_keras(build, x, normal(6, 2), on=replicas, epochs=1)
    plan = tfdist.explain(model, x, normal(6, 2))
    assert plan.fusions.value == ("look-up",)
    assert not plan.gathering.value


def test_a_table_that_can_change_stays_on_the_host():
    table = tf.lookup.experimental.MutableHashTable("int64", "int64", -1)
    table.insert(tf.constant([1], "int64"), tf.constant([2], "int64"))
    plain = graphs.traced(table.lookup, [tf.TensorSpec([None], "int64")])
    model = mlp()
    model.layers[0].table = table
    twin, (found,) = base.fused(plain, fusions_for(model, ModelCache.of(model).variables, False))
    assert twin is plain
    assert "may change" in found.obstacle


def test_a_twin_reads_a_variable_anew_after_each_write():
    counter = tf.Variable(1.0)

    def step():
        with tf.name_scope(UPDATE_SCOPE):
            before = [counter * 2, counter * 2]
            counter.assign_add(1.0)
            return [*before, counter * 2]

    twin = twin_of(graphs.traced(step, []), {})
    assert list(map(float, twin())) == [2, 2, 4]
    assert [each.type for each in twin.graph.get_operations()].count("Mul") == 2
