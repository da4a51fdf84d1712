"""A pipeline as a `tf.data.Dataset`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import tensorflow as tf

from tfdist.data.examples import present, restructure
from tfdist.data.order import Order, Steps
from tfdist.data.reader import Reader, UnreadableRowsError

_BYTES_AT_ONCE = 4 << 20


def as_dataset(reader: Reader, steps: Callable[[], Iterable[Steps]], count: int) -> tf.data.Dataset:
    """Each pass over the dataset calls `steps`, which must yield `count` steps."""
    source, element_spec = reader.source, reader.element_spec

    def read(steps: Steps) -> Iterator[tuple[np.ndarray, ...]]:
        try:
            arrays = reader.read(steps.rows, steps.draws)
        except UnreadableRowsError as error:
            source.bad_files.add_all(error.failures)
            yield from itertools.chain(*map(read, steps.without(error.failures)))
        else:
            yield tuple(arrays)

    def stacks() -> Iterator[tuple[np.ndarray, ...]]:
        length = 1  # Grows, so that the first batch does not wait for many.
        for each in steps():
            most = max(_BYTES_AT_ONCE // max(source.row_bytes * each.rows.shape[1], 1), 1)
            while len(each):
                length = min(length, most)
                yield from read(each[:length])
                each, length = each[length:], length * 4

    stacked = tuple(tf.TensorSpec([None, *s.shape], s.dtype) for s in present(element_spec))
    options = tf.data.Options()
    # This is one shard already; a strategy must not shard it again.
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return (
        tf.data.Dataset.from_generator(stacks, output_signature=stacked)
        .prefetch(1)
        .unbatch()
        .map(lambda *leaves: restructure(element_spec, leaves))
        .apply(tf.data.experimental.assert_cardinality(count))
        .with_options(options)
    )


def steps_for_keras(order: Order, total: int, replicas: int, drop_remainder: bool) -> int:
    """How many of an epoch's `total` steps stock Keras can be given.

    It cuts each batch into equal parts wherever that falls, and weighs the parts equally.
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
