"""Computes the gradient of a max-pool whose windows do not overlap by comparisons."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfdist.engine.analysis.facts import Devices, StepOptions
from tfdist.engine.rewrites.base import Substitute

_LARGEST_WINDOW = 16


class PoolGradient:
    """Replaces `MaxPoolGrad`, whose CPU kernel goes element by element, and which XLA scatters."""

    operations = ("MaxPoolGrad",)
    reason = "The gradients of max-pools become comparisons, which are faster."

    def applies(self, devices: Devices, options: StepOptions, xla: bool) -> bool:
        return xla or devices.on_cpu

    def substitute(self, operation: tf.Operation) -> Substitute | None:
        window, padding = operation.get_attr("ksize"), operation.get_attr("padding")
        side_by_side = window == operation.get_attr("strides") and window[0] == window[3] == 1
        padded_at_the_end = padding == b"VALID" or (padding == b"SAME" and max(window) <= 2)
        known = all(each.shape[1:].is_fully_defined() for each in operation.inputs)
        usual = (
            operation.get_attr("data_format") == b"NHWC" and math.prod(window) <= _LARGEST_WINDOW
        )
        suits = side_by_side and padded_at_the_end and known and usual
        return (
            _pool_gradient(*window[1:3])
            if suits and operation.outputs[0].dtype.is_floating
            else None
        )


@functools.cache
def _pool_gradient(high: int, wide: int) -> Substitute:
    def pool_gradient(x: tf.Tensor, pooled: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
        """Sends each window's gradient to its first maximum.

        That is not found by comparing with `pooled`, which XLA may round otherwise.
        """
        rows, columns, channels = gradient.shape[1:]
        count, covered = tf.shape(x)[0], _resized(x, (rows * high, columns * wide), -np.inf)
        windows = tf.reshape(covered, [count, rows, high, columns, wide, channels])
        best, winner = windows[:, :, :1, :, :1], tf.constant(0)
        for place, (i, j) in enumerate(itertools.product(range(high), range(wide))):
            if place:
                rival = windows[:, :, i : i + 1, :, j : j + 1]
                winner, best = tf.where(rival > best, place, winner), tf.maximum(rival, best)
        places = tf.reshape(tf.range(high * wide), [high, 1, wide, 1])
        spread = tf.where(winner == places, gradient[:, :, None, :, None], tf.zeros([], x.dtype))
        return _resized(tf.reshape(spread, [count, *covered.shape[1:]]), x.shape[1:3], 0)

    return pool_gradient


def _resized(images: tf.Tensor, size: Sequence[int], filler: float) -> tf.Tensor:
    """Cuts or fills images to `size`, at the bottom and on the right."""
    height, width = size
    images = images[:, :height, :width]
    missing = [[0, 0], [0, height - images.shape[1]], [0, width - images.shape[2]], [0, 0]]
    return tf.pad(images, missing, constant_values=tf.constant(filler, images.dtype))
