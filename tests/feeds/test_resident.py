import keras
import numpy as np
import pytest
import tensorflow as tf

import tfdist
from tests.checkpoints.support import X, Y, crash, new, plain_fit, rewinder
from tests.support import build_on, one_weight, weight_of
from tfdist.callbacks import Checkpoint
from tfdist.data.builders.arrays import ArraySource
from tfdist.data.reader import Reader
from tfdist.feeds import resident
from tfdist.feeds.blocks import from_transit


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16", "int32", "int64", "uint64"])
def test_every_bit_of_an_integer_survives(dtype, virtual_devices, monkeypatch):
    monkeypatch.setattr(resident, "_BYTES_AT_ONCE", 2 * 2 * np.dtype(dtype).itemsize)
    limits = np.iinfo(dtype)
    array = np.array([[limits.min, 1], [limits.max, limits.max - 1], [0, 2]], dtype)[:, ::-1]
    reader = Reader(ArraySource(array))
    (rows,) = resident.ResidentArrays(reader, virtual_devices[:2]).rows(
        1, np.array([[1, 0], [2, 1]])
    )
    assert rows.backing_device.endswith(virtual_devices[1])
    delivered = from_transit(tf.TensorSpec([None, 2], dtype), [rows])
    np.testing.assert_array_equal(delivered.numpy(), array[[[1, 0], [2, 1]]], strict=True)


@pytest.mark.parametrize(
    ("gigabytes", "dtype", "megabytes"),
    [(8, "float32", 512), (64, "float32", 2048), (64, "uint8", 1024), (640, "float32", 4000)],
)
def test_arrays_take_a_small_share_of_a_gpu(gigabytes, dtype, megabytes, monkeypatch):
    def fits(rows):
        row = np.zeros((1 << 20) // np.dtype(dtype).itemsize, dtype)
        return resident.fits(Reader(ArraySource(np.broadcast_to(row, (rows, row.size)))))

    monkeypatch.setattr(resident, "memory_of_a_gpu", lambda: gigabytes << 30)
    assert fits(megabytes) and not fits(megabytes + 1)


@pytest.mark.parametrize(("replicas", "steps_per_epoch"), [(1, None), (2, 2)])
def test_arrays_on_the_device_train_and_resume_to_the_same_bits(
    replicas, steps_per_epoch, monkeypatch, tmp_path
):
    def fit(model, *callbacks, **options):
        options = {"validation_data": (X, -Y), "validation_freq": [1, 3], **options}
        return plain_fit(model, *callbacks, steps_per_epoch=steps_per_epoch, **options)

    rewind = rewinder(new(replicas=replicas))
    monkeypatch.setattr(resident, "suits", lambda _: False)
    expected = fit(rewind())
    monkeypatch.setattr(resident, "suits", lambda _: True)
    np.testing.assert_equal(fit(rewind()), expected)
    crash(fit, rewind(), tmp_path, step=3)
    np.testing.assert_equal(fit(rewind(), Checkpoint(tmp_path)), expected)


def test_a_callbacks_change_to_arrays_on_the_device_counts_from_the_next_epoch(monkeypatch):
    monkeypatch.setattr(resident, "suits", lambda _: True)
    x, model = (
        np.ones((4, 1), "float32"),
        build_on(1, lambda: one_weight(keras.optimizers.SGD(1.0))),
    )

    def change(epoch, logs):
        x[3] = [1, 5, 5, 9][epoch]

    changing = keras.callbacks.LambdaCallback(on_epoch_begin=change)
    tfdist.fit(model, x, x, batch_size=4, epochs=4, callbacks=[changing], verbose=0)
    assert weight_of(model) == -(1 + 2 + 2 + 3)  # The sum of the epochs' means.
