"""An array kept on a GPU, so that only indices cross to it."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from tfdist.training.blocks import to_transit, transit_dtype


class ResidentArray:
    def __init__(self, array: np.ndarray, device: str) -> None:
        self._device = device
        self._dtype = transit_dtype(tf.as_dtype(array.dtype))
        # A GPU gathers no narrow integers: TensorFlow would copy the whole array back each time.
        if self._dtype.is_integer and self._dtype != tf.int64:
            floats = np.dtype(f"float{8 * max(array.itemsize, 2)}")
            array = array.astype(floats) if array.itemsize == 1 else array.view(floats)
        self._table = to_transit(array, device)

    def rows(self, indices: tf.Tensor) -> tf.Tensor:
        with tf.device(self._device):
            gathered = tf.gather(self._table, indices)
            if gathered.dtype == self._dtype:
                return gathered
            return (tf.cast if self._dtype.size == 1 else tf.bitcast)(gathered, self._dtype)
