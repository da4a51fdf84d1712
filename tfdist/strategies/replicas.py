"""The replicas of a strategy, and the ways in which they exchange tensors inside a graph."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import tensorflow as tf

from tfdist.internals import cluster_api
from tfdist.strategies.devices import are_whole_gpus, device_type
from tfdist.strategies.workers import Workers

_LARGEST_JOINED = 1 << 19  # Elements. Copying more takes longer than a further all-reduce.
_SUMMABLE = (tf.int64, tf.float32, tf.float64)
_PADDED_SIZES = np.ravel(np.arange(8, 16) << np.arange(3, 36)[:, None])  # An eighth more, at most.
_BYTES = [bytes([code]) for code in range(256)]
_FIRST_KEY = 1 << 30  # Far from those that TensorFlow's strategies count up to.


def runs_in_lockstep(strategy: tf.distribute.Strategy) -> bool:
    return isinstance(strategy, tf.distribute.TPUStrategy | tf.distribute.experimental.TPUStrategy)


class Replicas:
    """A strategy's replicas, as one worker sees them.

    `devices` are this worker's, and so are all replica numbers and per-replica lists.

    Attributes:
        reach_each_other: Whether copies from one device to another can be trusted.
        swaps: Whether there are just two, which do best to hand each other their parts of a sum.
        sends_aside: Whether a sum travels on links of its own, so that computing can go on.
    """

    swaps = False

    def __init__(
        self, strategy: tf.distribute.Strategy, devices: Sequence[str], workers: Workers
    ) -> None:
        self.strategy, self.workers = strategy, workers
        self.devices = tuple(devices)
        self.count = len(self.devices) * workers.count
        self.on_cpu = device_type(self.devices[0]) == "CPU"
        # Then data waits on the host, and one program runs on all devices.
        self.in_lockstep = runs_in_lockstep(strategy)
        # Parts of one chip gain nothing from a collective, and TensorFlow's break there.
        self._plain_sum = workers.count == 1 and not are_whole_gpus(self.devices)
        self.reach_each_other = self._plain_sum or not cluster_api.sums_on_the_host(strategy)
        self.swaps = self._plain_sum and self.count == 2 and not self.in_lockstep
        self.sends_aside = self.count > 1 and not (self._plain_sum or self.in_lockstep)

    def owners(self, micro_batches: int) -> dict[int, int]:
        """Maps each micro-batch that this worker runs to its replica, in order."""
        if self.in_lockstep:
            return dict.fromkeys(range(micro_batches), 0)
        spread = max(micro_batches, self.count)
        first = self.workers.rank * len(self.devices)
        everyone = {index: index * self.count // spread - first for index in range(micro_batches)}
        return {index: own for index, own in everyone.items() if 0 <= own < len(self.devices)}

    def data_device(self, replica: int) -> str:
        return "CPU:0" if self.in_lockstep else self.devices[replica]

    def first_alone(self) -> Replicas:
        return Replicas(self.strategy, self.devices[:1], Workers())

    def counted(self, share: tf.Tensor, parts: list[tf.Tensor]) -> list[tf.Tensor]:
        """What a micro-batch adds to a sum. A TPU has dummies with no share, which add nothing."""
        return parts

    def predictions(self, parts: Sequence[Sequence[tf.Tensor]]) -> list[tf.Tensor]:
        """Joins the outputs of this worker's micro-batches."""
        with tf.device(self.devices[0]):
            return [tf.concat(each, 0) for each in zip(*parts, strict=True)]

    def all_sum(self, values: Sequence[Sequence[tf.Tensor]]) -> list[list[tf.Tensor]]:
        """Takes equally many tensors from each replica, and gives each replica their sums."""
        if self.count == 1 or not values[0]:
            return list(map(list, values))
        columns = list(zip(*values, strict=True))
        if self._plain_sum:
            sums = [self._add(column) for column in columns]
        else:
            sums = [[] for _ in columns]
            # TensorFlow copies the tensors of one call into one buffer, which has one dtype.
            calls = collections.defaultdict(list)
            for index, (first, *_) in enumerate(columns):
                is_large = (first.shape.num_elements() or 0) > _LARGEST_JOINED
                calls[first.dtype, index if is_large else None].append(index)
            for (dtype, _), chosen in calls.items():
                carried = (self.on_each(_carried, columns[index]) for index in chosen)
                pairs = [(self._distributed(each),) * 2 for each in carried]
                with cluster_api.keeping_collectives():
                    totals = self.strategy.extended.batch_reduce_to("SUM", pairs)
                for index, total in zip(chosen, totals, strict=True):
                    copies = self.strategy.experimental_local_results(total)
                    sums[index] = self.on_each(functools.partial(_restored, dtype), copies)
        return [[each[replica] for each in sums] for replica in range(len(self.devices))]

    def total(self, values: Sequence[Sequence[tf.Tensor | tf.Variable]]) -> list[tf.Tensor]:
        """Like `all_sum`, for small tensors of any number type, wanted on the first device only."""
        with tf.device(self.data_device(0)):
            columns = zip(*values, strict=True)
            local = [functools.reduce(tf.add, map(tf.convert_to_tensor, each)) for each in columns]
        return self._across_workers(local)

    def gather(self, parts: Sequence[tf.Tensor], like: tf.TensorSpec) -> tf.Tensor:
        """Joins all micro-batches' tensors along their first axis, on each worker's first device.

        `parts` are this worker's, and may be none.
        """
        with tf.device(self.devices[0]):
            own = (
                tf.concat(list(parts), 0) if parts else tf.zeros([0] * like.shape.rank, like.dtype)
            )
            if self.workers.count == 1:
                return own
            if like.dtype == tf.string:
                return self._gather_strings(own, like)
            # Each worker writes its rows into zeros, and the sum is the whole.
            rank = self.workers.rank
            place = tf.one_hot(rank, self.workers.count, dtype=tf.int64)[:, None]
            (shapes,) = self._across_workers([place * tf.shape(own, tf.int64)])
            row_shape = tf.reduce_max(shapes[:, 1:], axis=0)

            def shape(workers: slice) -> tf.Tensor:
                return tf.concat([tf.reduce_sum(shapes[workers, :1], axis=0), row_shape], 0)

            pieces = [
                tf.zeros(shape(slice(rank)), own.dtype),
                tf.reshape(own, shape(slice(rank, rank + 1))),
                tf.zeros(shape(slice(rank + 1, None)), own.dtype),
            ]
            whole = self._across_workers_at_any_size(tf.concat(pieces, 0))
            return tf.ensure_shape(whole, [None, *like.shape[1:]])

    def _gather_strings(self, own: tf.Tensor, like: tf.TensorSpec) -> tf.Tensor:
        """Collectives take only numbers, so the strings travel as their lengths and their bytes."""
        with tf.device("CPU:0"):
            lengths, joined = tf.strings.length(own), tf.strings.reduce_join(tf.reshape(own, [-1]))
            codes = tf.cast(tf.io.decode_raw(joined, tf.uint8), tf.int64)
        lengths = self.gather([tf.cast(lengths, tf.int64)], tf.TensorSpec(like.shape, tf.int64))
        codes = self.gather([codes], tf.TensorSpec([None], tf.int64))
        with tf.device("CPU:0"):
            flat = tf.reshape(lengths, [-1])
            joined = tf.strings.reduce_join(tf.gather(_BYTES, codes))
            strings = tf.strings.substr(joined, tf.cumsum(flat, exclusive=True), flat)
            return tf.ensure_shape(tf.reshape(strings, tf.shape(lengths)), like.shape)

    def gather_each(
        self, parts: Sequence[Sequence[tf.Tensor]], like: Sequence[tf.TensorSpec]
    ) -> list[tf.Tensor]:
        """Gathers several tensors. `parts` has a list of them for each micro-batch here."""
        return [self.gather([each[at] for each in parts], spec) for at, spec in enumerate(like)]

    def _across_workers_at_any_size(self, tensor: tf.Tensor) -> tf.Tensor:
        """Sums a tensor whose size varies from step to step over the workers.

        TensorFlow ties a collective's key to one shape, and keeps the key for a whole loop. So the
        tensor is padded to one of a few sizes, each of which has a key of its own.
        """
        size = tf.size(tensor, tf.int64)
        with tf.device("CPU:0"):
            step = tf.searchsorted(_PADDED_SIZES, size[None])[0]
            key = _FIRST_KEY + len(_SUMMABLE) * step + _SUMMABLE.index(_summable(tensor.dtype))
            spare = tf.gather(_PADDED_SIZES, step) - size
        padded = tf.concat([tf.reshape(tensor, [-1]), tf.zeros([spare], tensor.dtype)], 0)
        sums = [
            cluster_api.sum_under_key(self.strategy, replica, own, key)
            for replica, (own,) in enumerate(self._from_first_replica([padded]))
        ]
        return tf.reshape(tf.cast(sums[0][:size], tensor.dtype), tf.shape(tensor))

    def _across_workers(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        if self.workers.count == 1:
            return tensors
        sums = self.all_sum(self._from_first_replica(tensors))[0]
        with tf.device(self.devices[0]):
            return [tf.cast(s, t.dtype) for s, t in zip(sums, tensors, strict=True)]

    def _from_first_replica(self, tensors: list[tf.Tensor]) -> list[list[tf.Tensor]]:
        """What each replica adds to a sum in which this worker counts once."""
        each = []
        for replica, device in enumerate(self.devices):
            with tf.device(device):
                wide = [tf.cast(tensor, _summable(tensor.dtype)) for tensor in tensors]
                each.append([tf.zeros_like(t) if replica else tf.identity(t) for t in wide])
        return each

    def _add(self, values: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        with tf.device(self.devices[0]):
            return [tf.add_n(list(values))] * self.count

    def on_each[T, R](self, function: Callable[[T], R], values: Iterable[T]) -> list[R]:
        """Calls `function` on each replica's device, with that replica's value."""
        results = []
        for device, value in zip(self.devices, values, strict=True):
            with tf.device(device):
                results.append(function(value))
        return results

    def _distributed(self, values: Sequence[object]) -> tf.distribute.DistributedValues:
        supply = iter(values)
        return self.strategy.experimental_distribute_values_from_function(lambda _: next(supply))


def _carried(tensor: tf.Tensor) -> tf.Tensor:
    """A tensor in a dtype that every all-reduce takes. NCCL's has no bfloat16.

    TensorFlow splits its buffer after the sum, which no GPU can do for integers. So those travel
    as two halves in float64, whose sums are exact.
    """
    if tensor.dtype.is_floating:
        return tf.cast(tensor, tf.float32) if tensor.dtype == tf.bfloat16 else tensor
    wide = tf.cast(tensor, tf.int64)
    halves = tf.bitwise.right_shift(wide, 32), tf.bitwise.bitwise_and(wide, 2**32 - 1)
    return tf.stack([tf.cast(each, tf.float64) for each in halves])


def _restored(dtype: tf.DType, total: tf.Tensor) -> tf.Tensor:
    if not dtype.is_floating:
        high, low = (tf.cast(each, tf.int64) for each in tf.unstack(total, 2))
        total = high * 2**32 + low
    return tf.cast(total, dtype)


def _summable(dtype: tf.DType) -> tf.DType:
    if not dtype.is_floating:
        return tf.int64
    return tf.float64 if dtype == tf.float64 else tf.float32
