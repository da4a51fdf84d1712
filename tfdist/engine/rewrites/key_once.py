"""Keeps XLA from scrambling a draw's seed anew for each of its numbers."""

from __future__ import annotations

import functools

import tensorflow as tf

from tfdist.engine.analysis.facts import Devices, StepOptions
from tfdist.engine.analysis.under_xla import UNDER_XLA
from tfdist.engine.rewrites.base import Substitute
from tfdist.internals import operations
from tfdist.internals.tf_api import behind_barrier

_KINDS = "RandomUniform", "RandomUniformInt", "RandomNormal", "TruncatedNormal"


class KeyOnce:
    """Puts a barrier between a random draw and the making of its key. The numbers stay the same."""

    operations = tuple(f"Stateless{kind}V2" for kind in _KINDS)
    reason = "Each random draw makes its key once, and not for each number."

    def applies(self, devices: Devices, options: StepOptions, xla: bool) -> bool:
        return xla and devices.on_cpu

    def substitute(self, operation: tf.Operation) -> Substitute | None:
        if operations.flag(operation, UNDER_XLA) is False:
            return None  # Outside XLA, TensorFlow draws other numbers.
        return _draw(operation.type, operation.outputs[0].dtype)


@functools.cache
def _draw(kind: str, dtype: tf.DType) -> Substitute:
    def draw(
        shape: tf.Tensor, key: tf.Tensor, counter: tf.Tensor, alg: tf.Tensor, *bounds: tf.Tensor
    ) -> tf.Tensor:
        key, counter = behind_barrier(key), behind_barrier(counter)
        more = {"minval": bounds[0], "maxval": bounds[1]} if bounds else {"dtype": dtype}
        return getattr(tf.raw_ops, kind)(shape=shape, key=key, counter=counter, alg=alg, **more)

    return draw
