import random
import time

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfdist
from tests.data.support import batches, in_order, whole
from tests.support import assert_close, build_on, mlp, normal, regression_data
from tfdist.data import from_arrays, from_files

IMAGES, LABELS = normal(6, 3, 3, 1), np.arange(6)


def labelled(batch_size=4, **options):
    return from_arrays((IMAGES, LABELS), batch_size, seed=0, **options)


def with_branch(x, y):
    x = tf.ensure_shape(x, x.get_shape())  # An array has no such method.
    if y >= 0:
        x = x * 2
    return x, y


@pytest.mark.parametrize(
    "double",
    [
        lambda x, y: (x.astype("float64") * 2, y),
        lambda x, y: (tf.multiply(x, 2), y),
        lambda x, y: (tf.constant(x.tolist()) * 2, int(y)),
        lambda example: (example[0] * 2, example[1]),
        with_branch,
    ],
)
def test_map_takes_python_or_tensorflow(double):
    x, y = in_order(labelled().map(double))
    assert x.dtype == np.float32
    assert_close((x, y), (IMAGES * 2, LABELS))


def test_tensorflow_code_runs_as_a_graph():
    calls = []
    pipeline = from_arrays(np.arange(100), 10).map(lambda x: calls.append(x) or tf.negative(x))
    assert in_order(pipeline).tolist() == list(range(0, -100, -1))
    assert len(calls) <= 3


def test_a_label_from_the_text_of_a_path_is_not_frozen_into_a_graph():
    pipeline = from_files(["dog1", "cat1"], 2).map(lambda path: tf.constant("cat" in str(path)))
    assert in_order(pipeline).tolist() == [False, True]


def test_batched_map_and_structures():
    pipeline = labelled().map(lambda x, y: {"a": x[:, 0], "b": (y, None)}, batched=True)
    result = in_order(pipeline.map(lambda d: [tf.negative(d["a"]), d["b"][0][None]]))
    assert_close(result, (-IMAGES[:, 0], LABELS[:, None]))
    with pytest.raises(tf.errors.OpError, match="a row for each"):
        in_order(labelled().map(lambda x, y: x.repeat(2, axis=0), batched=True))


@pytest.mark.parametrize(
    "total",
    [lambda v: v.sum(), tf.reduce_sum, lambda v: tf.reduce_sum(tf.reshape(v, [v.shape[0]]))],
)
def test_shapes_may_differ_between_steps(total):
    pipeline = from_arrays(np.arange(1, 9), 8).map(lambda n: np.arange(n)).map(lambda v: total(v))
    assert in_order(pipeline).tolist() == [0, 1, 3, 6, 10, 15, 21, 28]


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda n: np.zeros(n), r"row 0 \(float32 of shape \(1,\)\) and row 1 .*resize"),
        (lambda n: 1 if n == 1 else 0.5, r"row 0 \(int64.* row 1 \(float32"),
    ],
)
def test_rows_that_do_not_fit_together_are_named(fn, message):
    with pytest.raises(tf.errors.OpError, match=message):
        batches(from_arrays(np.arange(1, 5), 4, shuffle=False).map(fn))


def test_a_function_can_be_kept_to_one_thread():
    inside = []

    def alone(x):
        inside.append(x)
        time.sleep(0.001)
        return len(inside) + 0 * inside.pop()

    assert set(in_order(from_arrays(np.arange(32), 32).map(alone, parallel=False))) == {1}


NOISE = keras.layers.GaussianNoise(1.0)
AUGMENTERS = {
    "numpy": lambda x, y, seed: (x + np.random.default_rng(seed).normal(), y),
    "tensorflow": lambda x, y, seed: (x + tf.random.stateless_normal([], seed), y),
    "tf.random": lambda x, y, seed: (x + tf.random.normal([]), y),
    "keras": lambda x, y, seed: (NOISE(x, training=True), y),
    "keras function": lambda example, s: (example[0] + keras.random.normal([]), example[1]),
}


@pytest.mark.parametrize("kind", AUGMENTERS)
def test_augmentation_follows_seed_epoch_and_example_alone(kind):
    def noise(pipeline, epoch, shards=1):
        found = [b for shard in range(shards) for b in batches(pipeline, epoch, shard, shards)]
        return {y: x.flat[0] for xs, ys in found for x, y in zip(xs, ys, strict=True)}

    def augmented(batch_size=4, seed=0, **options):
        plain = from_arrays((0 * IMAGES, LABELS), batch_size, seed=seed, **options)
        return plain.augment(AUGMENTERS[kind])

    pipeline = augmented()
    first = noise(pipeline, 0)
    assert first == noise(pipeline, 0, 3) == noise(augmented(5, shuffle=False), 0)
    assert noise(pipeline.subset([4, 1]), 0) == {4: first[4], 1: first[1]}
    others = noise(pipeline, 1), noise(augmented(seed=1), 0)
    assert len({value for each in (first, *others) for value in each.values()}) == 18
    assert not in_order(pipeline)[0].any()


def test_tf_random_draws_anew_in_a_loop_and_may_run_in_evaluation():
    def draws(x, seed):
        return tf.map_fn(lambda _: tf.random.uniform([]), tf.zeros(3))

    pipeline = from_arrays(np.arange(4), 2, shuffle=False).augment(draws, in_evaluation=True)
    found = [in_order(pipeline), whole(pipeline, 0), whole(pipeline, 1)]
    assert len(np.unique(found)) == 36
    assert (in_order(pipeline) == found[0]).all() and (whole(pipeline, 1) == found[2]).all()


def test_draws_are_shared_within_an_example_or_on_request_a_group():
    def draw(x, seed):
        return seed[0]

    grouped = from_arrays(np.arange(8), 4, groups=list("abababcd"), shuffle=False)
    assert len(set(whole(grouped.augment(draw)))) == 8
    shared = whole(grouped.augment(draw, per_group=True))
    assert len(set(shared[:3])) == len(set(shared[3:6])) == 1 and len(set(shared)) == 4
    twice = whole(grouped.augment(draw).augment(lambda x, seed: x - seed[0]))
    assert twice.all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p: p.map(lambda x, y: x + np.random.rand()), "global generator"),
        (lambda p: p.augment(lambda x, y, seed: x + random.random()), "global generator"),
        (lambda p: p.map(lambda x, y: tf.image.random_flip_up_down(x)), "stateful"),
        (lambda p: p.map(lambda x, y: NOISE(x, training=True)), "Keras's randomness"),
        (lambda p: p.augment(NOISE), "lambda x, y, seed"),
        (lambda p: p.augment(lambda x: x), r"Let it take \(x, y, seed\)"),
        (lambda p: p.map(lambda x, y: None), "returned None"),
        (lambda p: p.map("resize"), "Pass a function"),
        (lambda p: p.augment(AUGMENTERS["numpy"]).cache(), "before augment"),
        (lambda p: p.expand(lambda x, y: (x, np.zeros(2))), "make no group"),
        (lambda p: p.expand(lambda x, y: [(x, y)] * 3), "batch_size=4 .*such as 6"),
    ],
)
def test_misuse(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        change(labelled())


@pytest.mark.parametrize(
    "rotations",
    [
        lambda x, y: [(np.rot90(x, k), y) for k in range(4)],
        lambda x, y: ((tf.image.rot90(x, k), y) for k in range(4)),
        lambda x, y: (np.stack([np.rot90(x, k) for k in range(4)]), y),
        lambda x, y: ([tf.image.rot90(x, k) for k in range(4)], tf.fill([4], y)),
    ],
)
def test_expand_makes_groups(rotations):
    pipeline = labelled(8).expand(rotations)
    assert (pipeline.num_rows, pipeline.steps_per_epoch) == (24, 3)
    seen = []
    for shard in range(2):
        for x, y in batches(pipeline, 0, shard, 2):
            assert_close(x, np.stack([np.rot90(IMAGES[y[0]], k) for k in range(4)]))
            seen += y.tolist()
    assert sorted(seen) == sorted(list(LABELS) * 4)


def test_expand_of_groups_and_into_unequal_shapes():
    pipeline = from_arrays(np.arange(3), 4, groups=["a", "b", "a"], shuffle=False)
    grown = pipeline.expand(lambda n: [np.full(1, n), np.full(2, 10 + n)]).map(lambda v: v.sum())
    assert [batch.tolist() for batch in batches(grown)] == [[0, 20, 2, 24], [1, 22]]
    with pytest.raises(tf.errors.OpError, match="equally many"):
        batches(from_arrays(np.arange(1, 3), 4).expand(lambda n: [n] * n))


def test_cache_reads_once_and_survives_writes():
    calls = []

    def load(n):
        calls.append(n)
        return np.full(1 + n % 2, n)

    def spoil(v):
        v += 100
        return v[0]

    pipeline = from_arrays(np.arange(10), 4).map(load).cache().map(spoil)
    calls.clear()
    assert [sorted(whole(pipeline, epoch)) for epoch in range(3)] == [list(range(100, 110))] * 3
    assert sorted(calls) == list(range(10))


def test_a_full_cache_says_so_and_stays_right(caplog):
    pipeline = from_arrays(normal(40, 256), 4, shuffle=False).cache(max_bytes=20_000)
    assert_close([whole(pipeline), whole(pipeline)], [normal(40, 256)] * 2, atol=0)
    assert caplog.text.count("cache is full") == 1


def test_fit_sees_the_batches_of_dataset_and_validation_sees_no_augmentation():
    x, y = regression_data()
    plain = from_arrays((x, y), 8, seed=0).map(lambda x, y: (x * 2, y))
    pipeline = plain.augment(AUGMENTERS["numpy"])
    reference = build_on(None, mlp)
    for epoch in range(2):
        reference.fit(pipeline.dataset(epoch), verbose=0, shuffle=False)
    model = build_on(3, mlp)
    history = tfdist.fit(model, pipeline, validation_data=pipeline, epochs=2, verbose=0).history
    assert_close(model.get_weights(), reference.get_weights())
    assert_close(history["val_loss"][-1], reference.evaluate(x * 2, y, verbose=0))
    assert_close(tfdist.predict(model, pipeline, verbose=0), reference.predict(x * 2, verbose=0))
