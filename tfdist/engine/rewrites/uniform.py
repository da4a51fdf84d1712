"""Draws uniform numbers by hashing their places, which XLA does in the kernel that uses them."""

from __future__ import annotations

import functools
import re

import numpy as np
import tensorflow as tf

from tfdist.engine.analysis.facts import Devices, StepOptions
from tfdist.engine.rewrites.base import Substitute

_BITS = {tf.float32: 24, tf.float16: 11, tf.bfloat16: 8}  # That each holds exactly, below 1.
_IN_DROPOUT = re.compile(r"(^|/)(stateless_)?dropout(_\d+)?/(stateless_)?random_uniform")
_MULTIPLIERS = 0x85EBCA6B, 0xC2B2AE35  # MurmurHash3's.


class HashedUniform:
    """Replaces the draw behind dropout, whose numbers XLA would write to memory and read again."""

    operations = ("StatelessRandomUniformV2",)
    reason = "Dropout's random numbers come from a hash, so that none are stored."

    def applies(self, devices: Devices, options: StepOptions, xla: bool) -> bool:
        return xla and not devices.on_cpu and not options.follows_format_1

    def substitute(self, operation: tf.Operation) -> Substitute | None:
        dtype = operation.outputs[0].dtype
        # Any other draw may have a constant seed, and stand for numbers that the model relies on.
        return _uniform(dtype) if dtype in _BITS and _IN_DROPOUT.search(operation.name) else None


@functools.cache
def _uniform(dtype: tf.DType) -> Substitute:
    def uniform(shape: tf.Tensor, key: tf.Tensor, counter: tf.Tensor, alg: tf.Tensor) -> tf.Tensor:
        first, second = tf.unstack(tf.bitcast(key[0] ^ counter[0], tf.uint32), 2)
        for _ in range(2):  # Neighbouring seeds must not give shifted copies.
            second ^= _mixed(first + np.uint32(_MULTIPLIERS[0]))
            first ^= _mixed(second)
        places = tf.cast(tf.reshape(tf.range(tf.reduce_prod(shape)), shape), tf.uint32)
        words = _mixed(_mixed(places + first) ^ second)
        kept = tf.cast(_shifted(words, 32 - _BITS[dtype]), tf.float32)
        return tf.cast(kept * 2.0 ** -_BITS[dtype], dtype)

    return uniform


def _mixed(words: tf.Tensor) -> tf.Tensor:
    for shift, multiplier in zip((16, 13), _MULTIPLIERS, strict=True):
        words = (words ^ _shifted(words, shift)) * np.uint32(multiplier)
    return words


def _shifted(words: tf.Tensor, places: int) -> tf.Tensor:
    return tf.bitwise.right_shift(words, np.uint32(places))
