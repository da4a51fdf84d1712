"""Batches that differ in length are padded to a few lengths, but only where that is exact."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, losses, metrics, ops, optimizers

import tfdist
from tests.support import (
    assert_close,
    assert_fits_like_keras,
    build_on,
    compiled,
    integers,
    normal,
)
from tfdist.engine.loop.device_loop import DeviceLoop
from tfdist.testing import run_on_cluster
from tfdist.training.experience import Experience

pytestmark = pytest.mark.filterwarnings("ignore:Layer .* does not support masking")
slow = pytest.mark.slow
LENGTHS = 5, 11, 3, 8, 14, 6
WORDS = 12


def tokens(length, rows=6):
    """The first row is full, and the others may end in zeros."""
    ends = np.r_[length, integers(length, rows - 1, seed=length) + 1]
    return (integers(WORDS - 1, rows, length, seed=length) + 1) * (
        np.arange(length) < ends[:, None]
    )


def for_rows(length):
    return tokens(length), normal(6, 1, seed=length)


def for_tokens(length):
    return tokens(length), integers(2, 6, length, seed=length + 1)


def for_classes(length):
    return tokens(length), integers(2, 6, 1, seed=length)


def for_floats(length):
    frames = np.abs(normal(6, length, 3)) * (tokens(length) > 0)[..., None]
    return frames, for_rows(length)[1]


def with_mask(length):
    return (tokens(length), tokens(length) > 0), for_rows(length)[1]


def with_weights(length):
    return *for_tokens(length), (tokens(length) > 0).astype("float32")


def for_two(length):
    target, labels = for_tokens(17 - length)
    return (tokens(length), target), labels


def for_words(length):
    x, y = for_rows(length)
    return np.array([b"", *(b"%d" % n for n in range(1, WORDS))], object)[x], y


def dataset(make=for_rows, lengths=LENGTHS):
    def spec(array):
        dtype = tf.string if array.dtype == object else array.dtype
        return tf.TensorSpec([None, None, *array.shape[2:]], dtype)

    batches = list(map(make, lengths))
    signature = tf.nest.map_structure(spec, batches[0])
    if batches[0][1].shape[1] == 1:
        signature = signature[0], tf.TensorSpec([None, 1], signature[1].dtype)
    data = tf.data.Dataset.from_generator(lambda: batches, output_signature=signature)
    return data.apply(tf.data.experimental.assert_cardinality(len(batches)))


class Apply(layers.Layer):
    """Applies a function, and hands the mask on."""

    def __init__(self, function):
        super().__init__()
        self.function, self.supports_masking = function, True

    def call(self, x):
        return self.function(x)


class Positions(layers.Layer):
    def __init__(self, count):
        super().__init__()
        self.table, self.supports_masking = self.add_weight((count, 4)), True

    def call(self, x):
        return x + self.table[: ops.shape(x)[1]]


class Attention(layers.Layer):
    def __init__(self, masked=True, dropout=0.0):
        super().__init__()
        self.attend, self.masked = layers.MultiHeadAttention(2, 2, dropout=dropout), masked
        self.gain, self.supports_masking = self.add_weight((), "zeros"), True

    def build(self, shape):
        self.attend.build(shape, shape)

    def call(self, x, training=False):
        source = x if self.masked else x * 1
        return x + self.gain * self.attend(source, source, training=training)


class Statistics(layers.Layer):
    """Keeps BatchNorm's statistics of all positions, and changes nothing."""

    def __init__(self):
        super().__init__()
        self.norm, self.supports_masking = (
            layers.BatchNormalization(center=False, scale=False),
            True,
        )

    def build(self, shape):
        self.norm.build(shape)

    def call(self, x, training=False):
        self.norm(x * 1, training=training)
        return x


def words(mask_zero=True):
    return layers.Embedding(WORDS, 4, mask_zero=mask_zero)


def on_ids(*stack, **options):
    return compiled(*stack, **{"shape": (None,), "dtype": "int32", **options})


def pooled(*stack, pool=layers.GlobalAveragePooling1D, **options):
    return on_ids(words(), *stack, pool(), layers.Dense(1), **options)


def transformer(dropout=0.0):
    stack = Positions(16), Attention(dropout=dropout), layers.LayerNormalization()
    return pooled(*stack, layers.Dropout(dropout), metrics=["mae"])


def tagger(*stack, mask_zero=True, loss="sparse_categorical_crossentropy", **options):
    return on_ids(words(mask_zero), *stack, layers.Dense(2, "softmax"), loss=loss, **options)


def ranking():
    """These metrics have operations that take no float64."""
    ranks = [metrics.SparseCategoricalAccuracy(), metrics.SparseTopKCategoricalAccuracy(1)]
    return tagger(layers.GlobalAveragePooling1D(), metrics=ranks)


def on_floats(*stack):
    return compiled(*stack, layers.Dense(1), shape=(None, 3))


def masked_by_an_input():
    ids, mask = keras.Input((None,), dtype="int32"), keras.Input((None,), dtype="bool")
    x = words(False)(ids)
    x = layers.MultiHeadAttention(2, 2)(x, x, attention_mask=mask[:, None])
    model = keras.Model((ids, mask), layers.Dense(1)(x[:, 0]))
    model.compile(optimizers.SGD(0.1), "mse")
    return model


def translator():
    source, target = (keras.Input((None,), dtype="int32") for _ in range(2))
    x = layers.MultiHeadAttention(2, 2, dropout=1e-12)(words()(target), words()(source))
    model = keras.Model((source, target), layers.Dense(2, "softmax")(x))
    model.compile(optimizers.SGD(0.1), "sparse_categorical_crossentropy")
    return model


class OwnStep(keras.Sequential):
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = ops.mean((self(x, training=True) - y) ** 2)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return self.own_logs(x, loss)


def own_step(logs):
    stack = words(), layers.GlobalAveragePooling1D(), layers.Dense(1)
    model = type("Logging", (OwnStep,), {"own_logs": staticmethod(logs)})(stack)
    model.build((None, None))
    model.compile(optimizers.SGD(0.1))
    return model


def length_of(x):
    return ops.cast(ops.shape(x)[1], "float32")


def unmasked(function):
    return lambda: layers.Lambda(function, (4,))


def of_class_one(metric):
    class OfClassOne(metric):
        def update_state(self, y, p, sample_weight=None):
            super().update_state(y, p[..., 1])

    return OfClassOne(thresholds=0.999, name="of_class_one")


BY_WEIGHTS = losses.SparseCategoricalCrossentropy(reduction="mean_with_sample_weight")
EXACT = {
    "transformer": (transformer, for_rows),
    "tagger": (tagger, for_tokens),
    "ranks": (ranking, for_classes),
    "masking": (lambda: on_floats(layers.Masking(), layers.GRU(3)), for_floats),
    "second_input": (masked_by_an_input, with_mask),
    "sample_weights": (lambda: tagger(mask_zero=False, loss=BY_WEIGHTS), with_weights),
    "two_lengths": (translator, for_two),
    "short_table": (lambda: pooled(Positions(14)), for_rows),
    "adam": (lambda: pooled(optimizer=optimizers.Adam(0.01, clipnorm=0.1)), for_rows),
    "own_step": (lambda: own_step(lambda x, loss: {"error": loss}), for_rows),
    "strings": (
        lambda: on_ids(
            layers.StringLookup(vocabulary=list("123456789"), mask_token=""),
            *(words(), layers.GlobalAveragePooling1D(), layers.Dense(1)),
            dtype="string",
        ),
        for_words,
    ),
}
INEXACT = {
    "last_position": (lambda: pooled(pool=unmasked(lambda x: x[:, -1])), for_rows),
    "all_but_the_last": (lambda: pooled(pool=unmasked(lambda x: ops.sum(x[:, :-1], 1))), for_rows),
    "unmasked_mean": (lambda: pooled(pool=unmasked(lambda x: ops.mean(x, 1))), for_rows),
    "unmasked_maximum": (lambda: pooled(pool=layers.GlobalMaxPooling1D), for_rows),
    "maximum_of_positives": (lambda: on_floats(layers.GlobalMaxPooling1D()), for_floats),
    "behind_a_zero_weight": (lambda: pooled(Attention(masked=False)), for_rows),
    "window_at_the_edge": (
        lambda: pooled(Apply(lambda x: tf.reduce_sum(tf.signal.frame(x, 2, 1, True, axis=1), 2))),
        for_rows,
    ),
    "length_as_a_number": (lambda: pooled(Apply(lambda x: x / length_of(x))), for_rows),
    "unmasked_loss": (lambda: tagger(mask_zero=False), for_tokens),
    "loss_by_count": (lambda: tagger(mask_zero=False), with_weights),
    "unmasked_metric": (lambda: tagger(metrics=[of_class_one(metrics.Precision)]), for_tokens),
    # Keras weights each batch in this metric by one over its length.
    "accuracy_of_tokens": (lambda: tagger(metrics=["accuracy"]), for_tokens),
    "statistics": (
        lambda: pooled(Statistics()),
        for_rows,
    ),
    "own_log": (lambda: own_step(lambda x, loss: {"length": length_of(x)}), for_rows),
}


def cases(table, quick):
    return [pytest.param(*table[n], id=n, marks=() if n in quick else slow) for n in table]


@pytest.fixture
def ran(monkeypatch):
    """For each step: the length of its first array, and whether XLA compiled it."""
    steps, bind = [], DeviceLoop.bind

    def noting(self, block, plan, *rest):
        shapes = getattr(block, "shapes", None) or [[block.data[0][0].shape[1:]]] * block.steps
        run = bind(self, block, plan, *rest)

        def noted(first, last, factors):
            steps.extend((each[0][1], plan.xla.value) for each in shapes[first:last])
            return run(first, last, factors)

        return noted

    monkeypatch.setattr(DeviceLoop, "bind", noting)
    return steps


def assert_predicts_like_keras(model, reference, make):
    got = tfdist.predict(model, dataset(make), verbose=0)
    expected = [row for n in LENGTHS for row in np.asarray(reference(make(n)[0]))]
    assert_close(
        [np.array(row.to_list() if hasattr(row, "to_list") else row) for row in got], expected
    )


@pytest.mark.parametrize("replicas", [1, pytest.param(3, marks=slow)])
@pytest.mark.parametrize(("build", "make"), cases(EXACT, ["tagger"]))
def test_a_masked_model_is_padded_and_equals_keras(ran, build, make, replicas):
    model, reference = assert_fits_like_keras(build, dataset(make), on=replicas)
    assert len(ran) == 12 and all(xla for _, xla in ran) and len(set(ran)) == 2
    assert_predicts_like_keras(model, reference, make)
    assert len(set(ran)) == 2


@pytest.mark.parametrize(("build", "make"), cases(INEXACT, ["unmasked_metric"]))
def test_any_other_model_is_not_padded_and_equals_keras(ran, caplog, build, make):
    caplog.set_level("INFO", "tfdist")
    assert_fits_like_keras(build, dataset(make), on=1, epochs=1)
    assert ran == [(length, False) for length in LENGTHS]
    assert "padding would change" in caplog.text


def reason(build, make=for_rows, lengths=LENGTHS):
    return tfdist.explain(build_on(1, build), dataset(make, lengths), verbose=0).shapes.reason


@slow
def test_each_rung_is_tried_for_itself(ran):
    def past_ten(x):
        return ops.where(length_of(x) > 10, x / length_of(x), x)

    assert_fits_like_keras(lambda: pooled(Apply(past_ten)), dataset(), on=1, epochs=1)
    assert ran == [(8, True), (11, False), (8, True), (8, True), (14, False), (8, True)]


@slow
def test_a_sequence_that_the_model_cuts_from_its_end(ran):
    def build():
        return on_ids(
            Apply(lambda x: x[:, -14:]), words(), layers.GlobalAveragePooling1D(), layers.Dense(1)
        )

    assert_fits_like_keras(build, dataset(), on=1, epochs=1)
    assert {length for length, xla in ran if xla} == {8}


@slow
def test_a_row_with_nothing_to_attend_to_is_not_padded(ran):
    def make(length):
        (ids, mask), y = with_mask(length)
        mask[2] &= length != 3
        return (ids, mask), y

    assert_fits_like_keras(masked_by_an_input, dataset(make), on=1, epochs=1)
    assert [length for length, xla in ran if not xla] == [3]


@slow
def test_a_batch_that_the_table_cannot_hold_fails_as_in_keras():
    model = build_on(1, lambda: pooled(Positions(12)))
    with pytest.raises(tf.errors.InvalidArgumentError, match="14,4"):
        tfdist.fit(model, dataset(), verbose=0)


@slow
def test_noise_that_unmasks_the_padding_is_found():
    def corrupted(ids):
        return ops.where(tf.random.uniform(tf.shape(ids)) < 0.001, 1, ids)

    def build():
        return on_ids(Apply(corrupted), words(), layers.GlobalAveragePooling1D(), layers.Dense(1))

    assert "would change the gradients" in reason(build)


@slow
def test_a_branch_that_only_later_steps_take_is_found():
    class Late(layers.Layer):
        def __init__(self):
            super().__init__()
            self.steps = self.add_weight((), "zeros", trainable=False)
            self.supports_masking = True

        def call(self, x):
            self.steps.assign_add(1)
            return ops.cond(self.steps > 1000, lambda: x / length_of(x), lambda: x)

    assert "would change the gradients" in reason(lambda: pooled(Late()))


@slow
@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
def test_few_bits_hide_no_small_change(policy):
    def slightly(x):
        return x + 1e-5 * ops.mean(x, 1, keepdims=True)

    keras.config.set_dtype_policy(policy)
    try:
        assert "a few lengths" in reason(lambda: transformer(dropout=0.1))
        assert "would change the gradients" in reason(lambda: pooled(Apply(slightly)))
    finally:
        keras.config.set_dtype_policy("float32")


@slow
def test_an_optimizer_of_the_users_may_skip_the_rows_without_gradients():
    class Lazy(optimizers.SGD):
        def update_step(self, gradient, variable, learning_rate):
            super().update_step(gradient, variable, learning_rate)

    assert "would change the gradients" in reason(lambda: pooled(optimizer=Lazy()))


def test_made_up_rows_reach_no_python_function():
    calls = []

    def noting(x):
        return x + tf.ensure_shape(
            tf.py_function(lambda: calls.append(1) or 0.0, [], "float32"), []
        )

    assert "calls Python" in reason(lambda: pooled(Apply(noting))) and not calls


@slow
def test_batches_that_come_on_the_ladder_are_compiled_for_any_model(ran):
    build, _ = INEXACT["unmasked_mean"]
    assert_fits_like_keras(build, dataset(lengths=(16, 8, 11, 32)), on=2, epochs=1)
    assert ran == [(16, True), (8, True), (11, False), (32, True)]


@slow
def test_single_batches(ran):
    def train(model):
        logs = [model.train_on_batch(*for_tokens(length)) for length in LENGTHS]
        return logs, model.predict_on_batch(tokens(7)), model.predict_on_batch(tokens(3))

    assert_close(train(tfdist.attach(build_on(2, tagger))), train(build_on(None, tagger)))
    assert ran == [(length, True) for length in (5, 16, 8, 8, 16, 8, 7, 8)]


@slow
def test_a_run_of_format_1_is_not_padded(ran):
    model = build_on(1, lambda: on_floats(layers.Masking(), layers.GlobalAveragePooling1D()))
    Experience.of(model).follows_format_1 = True
    tfdist.fit(model, dataset(for_floats, (5, 5, 3, 5)), verbose=0)
    assert ran == [(5, True), (5, True), (3, False), (5, False)]


@slow
@pytest.mark.parametrize("is_exact", [True, False])
def test_a_callback_compiles_the_model_again_in_mid_epoch(ran, is_exact):
    def weights(fit, replicas):
        class Recompile(keras.callbacks.Callback):
            def on_train_batch_end(self, batch, logs=None):
                if batch == 1:
                    change(self.model)

        model = build_on(replicas, tagger)
        fit(model, Recompile())
        return model.get_weights()

    def change(model):
        loss = "sparse_categorical_crossentropy" if is_exact else lambda y, p: ops.mean(p[..., 0])
        with model.distribute_strategy.scope():
            model.compile(optimizers.SGD(0.1), loss, jit_compile=False)

    def in_two_calls(model, _):
        model.fit(data.take(2), verbose=0, shuffle=False)
        change(model)
        model.fit(data.skip(2), verbose=0, shuffle=False)

    data = dataset(for_tokens)
    got = weights(lambda model, each: tfdist.fit(model, data, callbacks=[each], verbose=0), 1)
    assert_close(got, weights(in_two_calls, None))
    assert [xla for _, xla in ran] == [True] * 2 + [is_exact] * 4


@slow
def test_a_convolution_sees_the_padding(monkeypatch):
    monkeypatch.setattr("tfdist.engine.plan._SLOW_ON_CPU", ())

    def convolving(padding):
        convolution = layers.Conv1D(4, 3, padding=padding)
        convolution.supports_masking = True
        return pooled(convolution)

    assert "would change the gradients" in reason(lambda: convolving("same"))
    assert "a few lengths" in reason(lambda: convolving("causal"))


def noisy():
    stack = layers.Masking(), layers.Dense(4), layers.Dropout(0.3), layers.GlobalAveragePooling1D()
    return on_floats(*stack)


def of_many_sizes(rows):
    return normal(rows, 3, 3), normal(rows, 1)


class Crash(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        if self.model.optimizer.iterations.numpy() == 10:
            raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("make", "lengths"),
    [
        pytest.param(for_floats, LENGTHS, marks=slow),
        (for_floats, (5, 5, 3, 5, 7, 5)),
        pytest.param(of_many_sizes, (6, 6, 5, 4, 3, 2), marks=slow),
    ],
)
def test_a_run_resumes_exactly_in_mid_epoch(tmp_path, make, lengths):
    def weights(*callbacks):
        model = build_on(1, noisy)
        data = dataset(make, lengths)
        tfdist.fit(model, data, epochs=2, callbacks=list(callbacks), seed=0, verbose=0)
        return model.get_weights()

    with pytest.raises(KeyboardInterrupt):
        weights(tfdist.callbacks.Checkpoint(tmp_path, every_steps=1), Crash())
    assert_close(weights(tfdist.callbacks.Checkpoint(tmp_path)), weights(), atol=0)


def noisy_weights(strategy):
    model = build_on(strategy, noisy)
    tfdist.fit(model, dataset(for_floats), micro_batch_size=2, seed=0, verbose=0)
    return model.get_weights()


@slow
def test_dropout_draws_alike_on_any_replicas(ran):
    assert_close(noisy_weights(3), noisy_weights(1))
    assert set(ran) == {(8, True), (16, True)}


@slow
@pytest.mark.processes
def test_on_a_cluster():
    def train():
        strategy = tfdist.get_strategy()
        model, reference = assert_fits_like_keras(tagger, dataset(for_tokens), on=strategy)
        assert_predicts_like_keras(model, reference, for_tokens)
        return noisy_weights(strategy)

    for weights in run_on_cluster(train, workers=2):
        assert_close(weights, noisy_weights(1))
