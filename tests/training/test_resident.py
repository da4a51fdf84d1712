import numpy as np
import pytest
import tensorflow as tf

from tfdist.training.blocks import from_transit
from tfdist.training.feeds.resident import ResidentArray


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16", "int32", "int64", "uint64"])
def test_every_bit_of_an_integer_survives(dtype, virtual_devices):
    limits = np.iinfo(dtype)
    array = np.array([[limits.min, 1], [limits.max, limits.max - 1], [0, 2]], dtype)[:, ::-1]
    rows = ResidentArray(array, virtual_devices[1]).rows(tf.constant([[1, 0], [2, 1]], tf.int64))
    assert rows.backing_device.endswith(virtual_devices[1])
    delivered = from_transit(tf.TensorSpec([None, 2], dtype), [rows])
    np.testing.assert_array_equal(delivered.numpy(), array[[[1, 0], [2, 1]]], strict=True)
