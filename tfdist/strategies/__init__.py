"""Factories for `tf.distribute` strategies, and communication between their replicas."""

from tfdist.strategies.devices import virtual_devices
from tfdist.strategies.factories import get_strategy, mirrored, multi_worker, one_device
from tfdist.strategies.tpu_system import tpu

__all__ = ["get_strategy", "mirrored", "multi_worker", "one_device", "tpu", "virtual_devices"]
