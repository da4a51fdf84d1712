"""Makes an embedding's sparse gradient dense without storing it."""

from __future__ import annotations

import functools

import tensorflow as tf

from tfdist.engine.analysis.facts import Devices, StepOptions
from tfdist.engine.rewrites.base import Substitute

_FEWEST_NUMBERS = 1 << 22


class SparseRows:
    """Replaces a sum into a large table of zeros by a look-up, which XLA fuses into the update."""

    operations = ("UnsortedSegmentSum",)
    reason = "The gradients of large embeddings are never stored whole."

    def applies(self, devices: Devices, options: StepOptions, xla: bool) -> bool:
        return xla and not devices.on_cpu

    def substitute(self, operation: tf.Operation) -> Substitute | None:
        shape, ids = operation.outputs[0].shape, operation.inputs[1]
        is_large = shape.rank == 2 and (shape.num_elements() or 0) >= _FEWEST_NUMBERS
        return _dense(shape[0]) if is_large and ids.shape.rank == 1 else None


@functools.cache
def _dense(length: int) -> Substitute:
    def dense(rows: tf.Tensor, ids: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
        """Rows with one id are summed at the first of them. One more row stays zero."""
        count = tf.shape(ids)[0]
        firsts = tf.minimum(tf.math.unsorted_segment_min(tf.range(count), ids, length), count)
        places = tf.where((ids >= 0) & (ids < length), tf.gather(firsts, ids), -1)
        return tf.gather(tf.math.unsorted_segment_sum(rows, places, count + 1), firsts)

    return dense
