"""Sparse and ragged inputs reach the model as they do in Keras."""

import keras
import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf
from keras import layers

import tfdist
from tests.support import assert_close, assert_fits_like_keras, build_on, integers, normal
from tfdist.data.composite_outputs import as_rows, from_rows
from tfdist.data.composites import packed, unpacked
from tfdist.engine.loop.device_loop import DeviceLoop
from tfdist.testing import run_on_cluster

DENSE = normal(21, 9) * (normal(21, 9, seed=1) > 0.8)
IDS = tf.RaggedTensor.from_tensor(integers(7, 21, 5), lengths=integers(6, 21, seed=2))
LABELS = integers(3, 21, seed=3)


def classifier(inputs, hidden):
    model = keras.Model(inputs, layers.Dense(3)(layers.Dense(4, "tanh")(hidden)))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.1), loss, metrics=["accuracy"])
    return model


def on_sparse():
    return classifier(inputs := keras.Input((9,), sparse=True), inputs)


class Bag(layers.Layer):
    """Sums a vector for each id of a row."""

    def build(self, _):
        self.table = self.add_weight((7, 4))

    def call(self, ids):
        return tf.reduce_sum(tf.gather(self.table.value, ids), axis=1)

    def compute_output_spec(self, ids):
        return keras.KerasTensor((None, 4))


def on_both():
    inputs = [keras.Input((None,), dtype="int32", ragged=True), keras.Input((9,), sparse=True)]
    return classifier(inputs, layers.Concatenate()([Bag()(inputs[0]), layers.Dense(2)(inputs[1])]))


VALUES = [
    IDS.with_row_splits_dtype(tf.int32),
    tf.ragged.constant([["é", "", "a\0"], [], ["b"]]),
    tf.ragged.constant([[[1.5], [], [2, 3]], [], [[]], [[4]]]),
    tf.ragged.constant([[[True, False]], [], [[False, True]] * 2], ragged_rank=1),
    tf.ragged.constant([[2**64 - 1], []], tf.uint64),
    tf.sparse.from_dense(DENSE.reshape(21, 3, 3)),
    tf.sparse.from_dense([["", "a"], ["", ""]]),
    tf.sparse.from_dense([0, 5, 0]),
    tf.sparse.from_dense(np.zeros((2, 3), "float32")),
]


@pytest.mark.parametrize("value", VALUES)
def test_rows_come_back_as_they_were_packed(value):
    whole = packed(value)
    backwards = unpacked(whole._replace(rows=tf.constant(whole.rows[::-1])))
    assert listed(backwards) == listed(value)[::-1] and backwards.dtype == value.dtype


def test_a_scipy_matrix_trains_and_predicts_as_in_keras():
    matrix = scipy.sparse.coo_array(DENSE.astype("float64"))
    options = {"batch_size": 8, "validation_split": 0.25, "class_weight": {0: 2, 1: 1, 2: 1}}
    model, reference = assert_fits_like_keras(on_sparse, matrix, LABELS, on=2, **options)
    assert_close(tfdist.predict(model, matrix, verbose=0), reference(DENSE))


@pytest.mark.slow
@pytest.mark.parametrize("replicas", [1, 3])
def test_ragged_and_sparse_tensors_train_as_in_keras(replicas, monkeypatch):
    monkeypatch.setattr(DeviceLoop, "_replicas_share_code", True)  # They compile ahead, as on GPUs.
    x = IDS, tf.sparse.from_dense(DENSE)
    assert_fits_like_keras(on_both, x, LABELS, on=replicas, batch_size=8)
    dataset = tf.data.Dataset.from_tensor_slices((x, LABELS)).batch(8)
    model, reference = assert_fits_like_keras(on_both, dataset, on=replicas)
    step = tfdist.attach(model).train_on_batch(x, LABELS)
    reference.reset_metrics()
    assert_close(step, reference.train_on_batch(x, LABELS))
    assert_close(model.predict(x, verbose=0), reference.predict(x, verbose=0))


@pytest.mark.slow
def test_a_sparse_length_may_vary_where_a_dataset_says_so():
    class Width(keras.Model):
        def call(self, x):
            return tf.sparse.reduce_sum(x, 1) + 100 * x.dense_shape[1]

    batches = [tf.sparse.from_dense(np.ones((2, n), "int64")) for n in (1, 3)]
    spec = tf.SparseTensorSpec([None, None], tf.int64)
    dataset = tf.data.Dataset.from_generator(lambda: iter(batches), output_signature=spec)
    assert tfdist.predict(Width(), dataset, verbose=0).tolist() == [101, 101, 303, 303]
    with pytest.raises(ValueError, match="leaves that length open"):
        tfdist.predict(Width(), iter(batches), verbose=0)


@pytest.mark.slow
def test_a_run_on_a_sparse_matrix_resumes(tmp_path):
    def train(epochs, folder):
        model = build_on(2, on_sparse)
        callbacks = [tfdist.callbacks.Checkpoint(tmp_path / folder)]
        tfdist.fit(model, scipy.sparse.csr_matrix(DENSE), LABELS, 8, epochs, 0, callbacks)
        return model.get_weights()

    train(1, "twice")
    assert_close(train(3, "twice"), train(3, "once"), 0)


def listed(value):
    is_ragged = isinstance(value, tf.RaggedTensor)
    return value.to_list() if is_ragged else tf.sparse.to_dense(value).numpy().tolist()


@pytest.mark.parametrize("value", VALUES[:7])
def test_predicted_rows_come_back_as_they_were(value):
    rows = as_rows(value).numpy()[::-1]
    rows[0] = b""  # As for a bad file.
    blank, *found = listed(from_rows(rows, tf.type_spec_from_value(value)))
    assert found == listed(value)[-2::-1] and not np.any(np.array(blank, bool))


@pytest.mark.slow
def test_ragged_and_sparse_predictions_are_keras_s():
    class Positive(keras.Model):
        def call(self, x):
            return {"ragged": tf.ragged.boolean_mask(x, x > 0), "sparse": tf.sparse.from_dense(x)}

    expected = build_on(None, Positive).predict(DENSE, 8, verbose=0)
    scattered = tfdist.data.from_arrays(DENSE, 8, groups=np.arange(21) % 9)
    found = tfdist.predict(model := build_on(2, Positive), scattered, verbose=0)
    batches = [outputs for outputs, _ in tfdist.predict_batches(model, DENSE, 8)]
    for name, each in expected.items():
        assert listed(found[name]) == listed(each)
        assert [row for batch in batches for row in listed(batch[name])] == listed(each)


def on_each_worker():
    x = IDS, scipy.sparse.csr_matrix(DENSE)
    assert_fits_like_keras(on_both, x, LABELS, on=tfdist.get_strategy(), batch_size=10)


@pytest.mark.slow
@pytest.mark.processes
def test_on_two_workers():
    assert run_on_cluster(on_each_worker) == [None, None]


def test_rows_of_several_lengths_are_told_how_to_be_padded():
    with pytest.raises(ValueError, match=r"x has rows of different shapes.*padded\(\)"):
        tfdist.predict(on_sparse(), [[1, 2], [3]])
