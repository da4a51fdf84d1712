"""A pipeline as a `tf.data.Dataset`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.data import passes
from tfdist.data.examples import present, restructure
from tfdist.data.order import Order, Steps
from tfdist.data.reader import Reader
from tfdist.data.sequences import Sequences

_BYTES_AT_ONCE, _BYTES_AT_ONCE_FROM_MEMORY = 2 << 20, 16 << 20
_FIRST_BYTES = 1 << 18  # Less at first, so that the first batch does not wait for many.
_MOST_STEPS_AT_ONCE = 1024
_MOST_OPEN_PASSES = 4


def as_dataset(
    reader: Reader,
    steps: Callable[[int, int, int], Iterator[Steps]],
    next_epoch: Callable[[], int],
    span: range,
    rows_in_a_step: int,
    may_be_empty: bool = False,
    share: Callable[[Steps], list[int]] | None = None,
) -> tf.data.Dataset:
    """Makes a dataset whose every pass calls `next_epoch`, and yields that epoch's `span` of steps.

    With `share`, it keeps only the rows between those two edges of each batch that it has read.

    It avoids `from_generator`, which sets malloc to map every large block afresh. That holds for
    the whole process, and halves the speed at which images are decoded.
    """
    source, element_spec = reader.source, reader.element_spec
    specs = present(element_spec)
    step_bytes = max(source.row_bytes * rows_in_a_step, 1)
    # A call into Python serves many small batches.
    room = _BYTES_AT_ONCE_FROM_MEMORY if source.in_memory else _BYTES_AT_ONCE
    most = min(room // step_bytes, _MOST_STEPS_AT_ONCE)
    # TensorFlow 2.20 crashes when it takes empty ones apart.
    varies = any(None in spec.shape[1:].as_list() for spec in specs)
    stacked = most >= 4 and not (may_be_empty or source.bad_files.limit or varies)
    most = most if stacked else 1
    least = min(_FIRST_BYTES // step_bytes + 1, most)
    nothing = [
        np.empty([0] * stacked + [n or 0 for n in s.shape], s.dtype.as_numpy_dtype) for s in specs
    ]
    open_passes: dict[int, Iterator[passes.Block]] = {}
    numbers = itertools.count()

    def read(state: np.ndarray) -> list[np.ndarray]:
        number, epoch, start = state.tolist()
        if start == span.stop:  # Prefetching asks for more than is taken.
            return [state, *nothing]
        if epoch < 0:
            number, epoch = next(numbers), next_epoch()
        # Nothing tells when a pass is abandoned, so old ones are dropped. They can begin anew.
        blocks = open_passes.pop(number, None) or passes.blocks(
            reader, lambda: steps(epoch, start, span.stop), least, most, rows_in_a_step
        )
        try:
            alike, arrays = next(blocks)
        except RuntimeError as error:
            if passes.python_is_exiting():  # Prefetching goes on, and would print this error.
                raise StopIteration from error
            raise
        if (stop := start + len(alike)) < span.stop:
            open_passes[number] = blocks
        for old in list(open_passes)[:-_MOST_OPEN_PASSES]:
            open_passes.pop(old, None)
        if isinstance(source, Sequences):
            arrays = source.padded_alike(arrays)
        if share:
            arrays = [array[:, slice(*share(alike))] for array in arrays]
        return [np.array([number, epoch, stop]), *(a if stacked else a[0] for a in arrays)]

    @tf.autograph.experimental.do_not_convert
    def advance(state: tf.Tensor, _: tf.Tensor) -> Any:
        after, *leaves = tf.numpy_function(read, [state], [tf.int64, *(s.dtype for s in specs)])
        after.set_shape([3])
        for leaf, spec in zip(leaves, specs, strict=True):
            leaf.set_shape([None] * stacked + spec.shape)
        return after, tuple(leaves) if stacked else restructure(element_spec, leaves)

    @tf.autograph.experimental.do_not_convert
    def taken_apart(*leaves: tf.Tensor) -> tf.data.Dataset:
        """These slices share the block's memory, where `unbatch` would copy them."""
        return tf.data.Dataset.from_tensor_slices(restructure(element_spec, leaves))

    first = np.array([-1, -1, span.start])
    dataset = tf.data.Dataset.range(len(span)).scan(first, advance).prefetch(2)
    options = tf.data.Options()
    # There is nothing to tune, and the end of a pass would wait for the tuner's next wake-up.
    options.autotune.enabled = False
    options.experimental_optimization.inject_prefetch = False  # A hand-over for each batch.
    # This is one shard already; a strategy must not shard it again.
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    dataset = (dataset.flat_map(taken_apart) if stacked else dataset).take(len(span))
    return dataset.apply(tf.data.experimental.assert_cardinality(len(span))).with_options(options)


def steps_for_keras(order: Order, total: int, replicas: int, drop_remainder: bool) -> int:
    """Returns how many of an epoch's `total` steps stock Keras can be given.

    Keras cuts each batch into equal parts wherever that falls, and weighs the parts equally.
    """
    group = order.largest_group
    full = order.batch_size // group * group
    last = order.num_rows - (total - 1) * full
    fix = "Or use tfdist.fit, which takes any batch."
    if not order.regular:
        if replicas > 1:
            raise ValueError(
                f"model.fit would tear groups of unequal size on {replicas} replicas. "
                "Use tfdist.fit, which keeps them whole."
            )
        return total
    unit = group * replicas
    harm = f"tear groups of {group}" if group > 1 else "weigh rows unequally"
    if full % unit:
        raise ValueError(
            f"With batch_size={order.batch_size} on {replicas} replicas, model.fit would {harm}. "
            f"Pass a multiple of {unit}, such as {-(-full // unit) * unit}. {fix}"
        )
    if drop_remainder and last < full and total > 1:
        return total - 1
    if last % unit:
        raise ValueError(
            f"The last batch has {last} rows, so model.fit would {harm} on {replicas} replicas. "
            + ("Pass drop_remainder=True to leave it out. " if total > 1 else "Add rows. ")
            + fix
        )
    return total
