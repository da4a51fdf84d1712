"""Rows that vary in length, padded for each batch."""

import keras
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from keras import layers

import tfdist
from tests.data.support import batches
from tests.support import assert_close, build_on, compiled, integers
from tfdist.data import from_arrays, from_parquet
from tfdist.data.ladder import rung
from tfdist.diagnostics.advising.sample import take_sample
from tfdist.testing import run_on_cluster

LENGTHS = [3, 0, 8, 9, 2, 1, 40, 5, 4, 17, 6]
ROWS = [[row + 1] * length for row, length in enumerate(LENGTHS)]
TEXTS = [" ".join(map(str, row)) for row in ROWS]
Y = np.arange(len(ROWS))


def by_hand(rows, width, value=0):
    return [(row + [value] * width)[:width] for row in rows]


EXPECTED = [by_hand(ROWS[:4], 16), by_hand(ROWS[4:8], 48), by_hand(ROWS[8:], 32)]


def parquet(folder):
    pq.write_table(pa.table({"ids": ROWS, "label": Y}), folder / "t.parquet")
    return from_parquet(folder, 4, features="ids", shuffle=False)


def arrays(x):
    return from_arrays((x, Y), 4, shuffle=False)


def ids_in_a_graph(text, y):
    return tf.strings.to_number(tf.strings.split(text), tf.int32), y


@pytest.mark.parametrize(
    "make",
    [
        lambda _: arrays(ROWS),
        lambda _: arrays(pd.Series(ROWS)),
        lambda _: arrays(tf.ragged.constant(ROWS)),
        lambda _: arrays(TEXTS).map(lambda text, y: (list(map(int, text.split())), y)).cache(),
        lambda _: arrays(TEXTS).map(ids_in_a_graph),
        lambda _: arrays(TEXTS).map(ids_in_a_graph, batched=True),
        lambda _: arrays(Y).map(lambda x, y: ([ROWS[row] for row in x], y), batched=True),
        parquet,
    ],
)
def test_each_batch_is_padded_to_its_own_rung(make, tmp_path):
    pipeline = make(tmp_path).padded()
    assert [x.tolist() for x, _ in batches(pipeline)] == EXPECTED
    assert [spec.shape.as_list() for spec in pipeline.element_spec] == [[None, None], [None]]
    assert pipeline.element_spec[0].dtype.is_integer


def test_a_value_for_each_array_and_a_longest_length():
    def spread(row, y):
        x = {"ids": row, "mask": np.ones(len(row), bool), "words": row.astype(str), "pair": [y, y]}
        return x, np.stack([row, row], axis=1).astype("float32")

    value = {"ids": 7, "mask": False, "words": "?"}, -1
    x, y = batches(arrays(ROWS).map(spread).padded(value, max_length=10))[1]
    assert x["ids"].tolist() == by_hand(ROWS[4:8], 10, 7)
    assert x["mask"].sum(axis=1).tolist() == [2, 1, 10, 5] and x["pair"].shape == (4, 2)
    assert x["words"][1].tolist() == [b"6"] + [b"?"] * 9
    assert y[..., 1].tolist() == by_hand(ROWS[4:8], 10, -1)


@pytest.mark.parametrize("value", [-1, (0, -1)])
def test_padding_weighs_nothing(value):
    _, y, weights = batches(from_arrays((ROWS, ROWS, ROWS), 4, shuffle=False).padded(value))[0]
    assert y.tolist() == by_hand(ROWS[:4], 16, -1) and weights.tolist() == EXPECTED[0]


def test_advise_samples_the_padded_batches():
    sample = take_sample(arrays(ROWS).padded(), None, seconds=1)
    assert [x.tolist() for x, _ in sample.batches] == EXPECTED


def many(groups=None, rows=240, **options):
    lengths = 1 + integers(60, rows) ** 2 // 40
    x = [[row + 1] * length for row, length in enumerate(lengths)]
    y = np.arange(rows) % 3
    return from_arrays((x, y), 12, groups=groups, seed=0).padded(**options), lengths


@pytest.mark.parametrize("groups", [None, 2, np.arange(240) ** 2 // 1000 + np.arange(240) // 4])
def test_by_length_keeps_rows_groups_shards_and_late_starts(groups):
    pipeline, lengths = many(groups, by_length=True)
    assert tfdist.data.audit(pipeline, 3).ok
    first, second = ([x for x, _ in batches(pipeline, epoch)] for epoch in (0, 1))
    rows = [(x[:, 0] - 1).tolist() for x in first]
    assert sorted(np.concatenate(rows)) == list(range(240))
    assert [x.shape[1] for x in first] == [rung(int(lengths[each].max())) for each in rows]
    assert not np.array_equal(first[0], second[0])
    assert sum(x.size for x in first) < 0.8 * sum(x.size for x, _ in batches(many(groups)[0]))
    shards = zip(*(batches(pipeline, 0, shard, 3, start_step=5) for shard in range(3)), strict=True)
    assert_close([np.concatenate([x for x, _ in each]) for each in shards], first[5:], 0)


def test_by_length_mixes_lengths_only_between_rungs_and_outlives_a_split():
    pipeline, lengths = many(by_length=True)
    for part in (pipeline, pipeline.split(0.8, stratify=True)[0]):
        rungs = [{rung(int(n)) for n in lengths[x[:, 0] - 1]} for x, _ in batches(part)]
        assert sum(len(each) - 1 for each in rungs) <= 5
        assert list(map(max, rungs)) != sorted(map(max, rungs))
    in_order = [x[:, 0] - 1 for x, _ in batches(pipeline.for_evaluation())]
    assert np.concatenate(in_order).tolist() == list(range(240))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: batches(arrays(ROWS)), r"differ in length.*padded\(\)"),
        (lambda: arrays(ROWS).padded(0.5), "value=0.5 cannot pad a sequence of int64"),
        (lambda: arrays(ROWS).padded((None, 0)), "Array 0 .*no entry for it"),
        (lambda: arrays(ROWS).padded({"ids": 0}), "where an example has the structure"),
        (lambda: arrays(ROWS).padded(max_length=0), "max_length=0"),
        (lambda: arrays(ROWS).padded(by_length=True).balanced(), "Leave one out"),
        (lambda: arrays(ROWS).balanced().padded(by_length=True), "Leave one out"),
    ],
)
def test_bad_input(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()


def test_items_of_several_shapes_are_refused():
    squares = arrays(Y).map(lambda x, y: (np.ones((x + 1, x + 1)), y)).padded()
    with pytest.raises(tf.errors.OpError, match="Only the first axis is padded"):
        batches(squares)


def unmasked(*more):
    """Its result depends on how far a batch is padded."""
    stack = layers.Embedding(250, 4), *more, layers.GlobalAveragePooling1D(), layers.Dense(3)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return compiled(*stack, shape=(None,), dtype="int64", loss=loss)


def fits_as_keras_does_on_batches_padded_by_hand(strategy, mapped=False):
    y, pipeline = Y % 3, from_arrays((ROWS, Y % 3), 4, shuffle=False).padded()
    pipeline = pipeline.map(lambda x, y: (x, y)) if mapped else pipeline
    reference, model = build_on(None, unmasked), build_on(strategy, unmasked)
    for x, labels in zip(EXPECTED, np.split(y, [4, 8]), strict=True):
        reference.train_on_batch(np.array(x), labels, class_weight={0: 2, 1: 1, 2: 1})
    tfdist.fit(model, pipeline, verbose=0, class_weight={0: 2})
    assert tfdist.explain(model, pipeline, verbose=0, class_weight={0: 2}).shapes.value == "ladder"
    assert_close(model.get_weights(), reference.get_weights())
    expected = np.concatenate([reference(np.array(x)) for x in EXPECTED])
    assert_close(tfdist.predict(model, pipeline, verbose=0), expected)


@pytest.mark.parametrize("replicas", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_it_trains_as_keras_does_on_batches_padded_by_hand(replicas):
    fits_as_keras_does_on_batches_padded_by_hand(replicas)


@pytest.mark.slow
@pytest.mark.processes
def test_workers_pad_alike():
    def work():
        for mapped in (False, True):
            fits_as_keras_does_on_batches_padded_by_hand(tfdist.get_strategy(), mapped)

    assert run_on_cluster(work) == [None, None]


@pytest.mark.slow
def test_a_prediction_for_each_item_comes_back_ragged():
    model = build_on(2, lambda: compiled(layers.Identity(), shape=(None,), dtype="int64"))
    found = tfdist.predict(model, arrays(ROWS).padded(), verbose=0)
    assert found.to_list() == [row for batch in EXPECTED for row in batch]


@pytest.mark.slow
def test_a_run_by_length_resumes_within_an_epoch_on_other_replicas(tmp_path):
    class Crash(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if int(self.model.optimizer.iterations.numpy()) == 7:
                raise KeyboardInterrupt

    def train(replicas, folder, *more, **options):
        model = build_on(replicas, lambda: unmasked(layers.Dropout(0.2)))
        callbacks = [tfdist.callbacks.Checkpoint(tmp_path / folder, every_steps=1), *more]
        data, _ = many(rows=60, by_length=True, **options)
        tfdist.fit(model, data, epochs=2, verbose=0, callbacks=callbacks, micro_batch_size=6)
        return model.get_weights()

    with pytest.raises(KeyboardInterrupt):
        train(2, "stopped", Crash())
    with pytest.raises(ValueError, match="the padding of the data"):
        train(2, "stopped", value=1)
    assert_close(train(1, "stopped"), train(2, "whole"), 1e-6)
