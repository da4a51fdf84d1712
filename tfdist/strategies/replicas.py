"""The replicas of a strategy, and the two ways in which they exchange tensors."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfdist.strategies.devices import are_whole_gpus, device_type


class Replicas:
    """Lists of per-replica values follow `devices`."""

    def __init__(self, strategy: tf.distribute.Strategy, devices: Sequence[str]) -> None:
        self.strategy = strategy
        self.devices = tuple(devices)
        self.count = len(self.devices)
        self.on_cpu = device_type(self.devices[0]) == "CPU"
        self._plain_sum = not are_whole_gpus(self.devices)

    def owners(self, micro_batches: int) -> dict[int, int]:
        """Maps each micro-batch of a step to the replica that runs it, in order."""
        spread = max(micro_batches, self.count)
        return {index: index * self.count // spread for index in range(micro_batches)}

    def first_alone(self) -> Replicas:
        return Replicas(self.strategy, self.devices[:1])

    def total(self, values: Sequence[tf.Tensor | tf.Variable]) -> tf.Tensor:
        """The sum of all replicas' values, on the first device. For values that are small."""
        with tf.device(self.devices[0]):
            return functools.reduce(tf.add, map(tf.convert_to_tensor, values))

    def all_sum(self, values: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Gives every replica the sum of all replicas' values."""
        if self.count == 1:
            return list(values)
        if self._plain_sum and self.count == 2 and (not self.on_cpu or values[0].shape.num_elements() <= 4096):
            # A swap takes as many copies as going through one device, and half the waiting.
            return [_on(device, tf.add_n, list(values)) for device in self.devices]
        if self._plain_sum:
            # Parts of one chip gain nothing from a collective, and TensorFlow's break there.
            with tf.device(self.devices[0]):
                return [tf.add_n(list(values))] * self.count
        supply = iter(values)
        each = self.strategy.experimental_distribute_values_from_function(lambda _: next(supply))
        (total,) = self.strategy.extended.batch_reduce_to("SUM", [(each, each)])
        return list(self.strategy.experimental_local_results(total))

    def gather(self, parts: Sequence[tf.Tensor]) -> tf.Tensor:
        """Joins the micro-batches' tensors along their first axis, on the first device."""
        with tf.device(self.devices[0]):
            return tf.concat(list(parts), axis=0)


def _on(device: str, operation: Any, *arguments: Any) -> tf.Tensor:
    with tf.device(device):
        return operation(*arguments)
