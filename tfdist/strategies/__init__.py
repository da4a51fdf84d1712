"""Factories for `tf.distribute` strategies, and communication between their replicas."""

from tfdist.strategies.devices import virtual_devices
from tfdist.strategies.factories import get_strategy, is_chief, mirrored, multi_worker, one_device

__all__ = ["get_strategy", "is_chief", "mirrored", "multi_worker", "one_device", "virtual_devices"]
