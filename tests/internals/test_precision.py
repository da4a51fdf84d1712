"""A traced function, made to compute in float64."""

import numpy as np
import tensorflow as tf

from tfdist.internals import graphs
from tfdist.internals.precision import in_float64


def test_casts_constants_branches_and_bits_are_all_widened():
    def function(x):
        coarse = tf.cast(x, tf.bfloat16) + 1
        doubled = tf.cond(x > 0, lambda: coarse * 2, lambda: coarse)
        return [tf.cast(doubled, tf.float32), tf.bitcast(-x, tf.int32) < 0]

    wide = in_float64(graphs.traced(function, [tf.TensorSpec([])]))
    doubled, is_negative = map(np.asarray, wide([tf.constant(2.0**-40, tf.float64)]))
    assert doubled == 2 + 2.0**-39 and is_negative.tolist() is True
