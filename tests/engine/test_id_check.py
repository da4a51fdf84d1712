"""On a CPU, XLA takes embeddings whole, and an id that is out of range is still reported."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfdist
from tests.support import ON_GPU, assert_fits_like_keras, build_on, normal
from tfdist.engine.cache import ModelCache

pytestmark = pytest.mark.skipif(ON_GPU, reason="A GPU reports no ids, also in Keras.")

IDS = np.stack([np.arange(24) % 20, np.arange(24) % 3], axis=1).astype("int32")
Y = normal(24, 2)


def model_of(features, shape=(2,), dtype="int32"):
    ids = keras.Input(shape, dtype=dtype)
    model = keras.Model(ids, layers.Dense(2)(features(ids)))
    model.compile("adam", "mse")
    return model


def two_tables(ids):
    """Each column has a range of its own."""
    return layers.Embedding(20, 3)(ids[:, 0]) * layers.Embedding(3, 3, name="items")(ids[:, 1])


def looked_up(ids):
    """The table is one row too short, for the last word."""
    rows = layers.IntegerLookup(vocabulary=[19, 2, 1, 700])(ids)
    return layers.Flatten()(layers.Embedding(4, 3)(rows))


@pytest.mark.parametrize(
    ("features", "replicas", "bad", "message"),
    [
        (two_tables, 1, 3, r"id 3 is not in \[0, 3\), in .*items.* more rows"),
        (two_tables, 2, -4, r"is not in \[0, 3\)"),
        (looked_up, 1, 700, r"id 4 is not in \[0, 4\)"),
    ],
)
def test_ids_are_checked_as_the_model_computes_them(features, replicas, bad, message):
    x = IDS.copy()
    x[5, 1] = -1  # Keras counts that from the end.
    model, _ = assert_fits_like_keras(lambda: model_of(features), x, Y, on=replicas, batch_size=8)
    plan = tfdist.explain(model, x, Y, batch_size=8, verbose=0)
    assert plan.xla.value and "around" not in plan.xla.reason
    assert plan.loop.value == ("xla" if replicas == 1 else "graph")

    x[22, 1], weights = bad, model.get_weights()
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        tfdist.fit(model, x[16:], Y[16:], batch_size=8, verbose=0)
    assert all(map(np.array_equal, weights, model.get_weights()))
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        tfdist.predict(model, x, batch_size=8, verbose=0)


def test_only_the_batches_themselves_are_checked():
    """Ids count from 1 here, so the zeros around a short batch in its block would be wrong."""

    def from_one(ids):
        table = tf.constant(normal(5, 3))
        pick = layers.Lambda(lambda each: tf.gather(table, each - 1), output_shape=(None, 3))
        return layers.GlobalAveragePooling1D()(pick(ids))

    model = build_on(1, lambda: model_of(from_one, (None,)))
    batches = [np.full((4, length), 5, "int32") for length in (8, 16, 8, 16)]
    expected = np.concatenate([model(each) for each in batches])
    found = tfdist.predict(model, ((each,) for each in batches), verbose=0)
    np.testing.assert_allclose(found, expected, atol=1e-6)
    batches[2][3, 7] = 6
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"5 is not in \[0, 5\)"):
        tfdist.predict(model, ((each,) for each in batches), verbose=0)


def test_ids_that_follow_from_text_are_left_to_tensorflow():
    def words(text):
        return layers.Embedding(2, 3)(layers.StringLookup(vocabulary=["a", "b"])(text))

    model = build_on(1, lambda: model_of(words, (), "string"))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"= 2 is not in \[0, 2\)"):
        tfdist.predict(model, np.array(["a", "b"], object), verbose=0)


@pytest.mark.parametrize("size", [1, 2, 3, 1024, 5000])
def test_a_compiled_look_up_finds_what_the_table_holds(size):
    extremes = [np.iinfo("int64").min, np.iinfo("int64").max, 0]
    spread = np.random.default_rng(size).integers(-(2**63), 2**63, size)
    known = np.unique([*extremes, *spread, *np.arange(size) << 32])[-size:]
    x = np.array([*known, *known - 1, *extremes, *spread])
    ids = keras.Input((), dtype="int64")
    model = keras.Model(ids, layers.IntegerLookup(vocabulary=known)(ids))
    rows = {each: row for row, each in enumerate(known.tolist(), 1)}
    found = tfdist.predict(model, x, batch_size=len(x), verbose=0)
    assert found.tolist() == [rows.get(each, 0) for each in x.tolist()]
    assert ModelCache.of(model).plan("predict").fusions.value == ("look-up",)
