"""Choosing and making a strategy."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import tensorflow as tf

from tfdist.arguments import one_of, whole_number
from tfdist.log import log
from tfdist.strategies import unused
from tfdist.strategies.devices import are_whole_gpus, best_devices, device_type, named_device


def get_strategy(name: str = "auto") -> tf.distribute.Strategy:
    """Returns a strategy for the hardware at hand, and logs what it chose and why.

    Args:
        name: "auto", "one_device" or "mirrored". "auto" takes every GPU, or else every virtual
            CPU. It raises where GPUs are present but unusable.
    """
    one_of("name", name, ("auto", "one_device", "mirrored"))
    devices = best_devices()
    if name == "auto":
        reason = f"found {len(devices)} {device_type(devices[0])} device(s)"
        name = "mirrored" if len(devices) > 1 else "one_device"
    else:
        reason = f"asked for {name!r}"
    strategy = mirrored(devices) if name == "mirrored" else one_device(devices[0])
    used = ", ".join(devices[: strategy.num_replicas_in_sync])
    log.info("Using %s on %s: %s.", type(strategy).__name__, used, reason)
    return strategy


def one_device(device: str | None = None) -> tf.distribute.OneDeviceStrategy:
    """A strategy on `device`, such as "cpu" or "gpu:1". By default the first GPU, or the CPU."""
    name = best_devices()[0] if device is None else named_device("device", device)
    return unused.offer(tf.distribute.OneDeviceStrategy(name))


def mirrored(devices: int | Sequence[str] | None = None) -> tf.distribute.MirroredStrategy:
    """A strategy with a replica on each of `devices`: a count, a list of names, or all by default.

    Separate GPUs reduce with NCCL. CPUs and logical GPUs, where NCCL does not run, sum on the first
    device. Unlike TensorFlow's default, both work for any number of strategies in one process.
    """
    names = _choose(devices)
    if len(names) > 1 and are_whole_gpus(names) and sys.platform == "linux":
        all_reduce = tf.distribute.NcclAllReduce()
    else:
        all_reduce = tf.distribute.ReductionToOneDevice(reduce_to_device=names[0])
    return unused.offer(tf.distribute.MirroredStrategy(names, cross_device_ops=all_reduce))


def is_chief() -> bool:
    """True in the one process that should write files."""
    return True


def _choose(devices: int | Sequence[str] | None) -> list[str]:
    if devices is None:
        return best_devices()
    if not isinstance(devices, list | tuple):
        if isinstance(devices, str):
            raise TypeError(f"devices={devices!r} is one name. Pass a count or a list of names.")
        count, available = whole_number("devices", devices), best_devices()
        if count > len(available):
            raise ValueError(
                f"devices={count} is more than the {len(available)} that exist "
                f"({', '.join(available)}). Pass at most {len(available)}, or call "
                f"tfdist.virtual_devices({count}) first to split one device."
            )
        return available[:count]
    names = [named_device("devices", device) for device in devices]
    if len(set(names)) != len(names) or len({device_type(name) for name in names}) != 1:
        raise ValueError(
            f"devices={devices!r} is not valid. Pass one or more different devices of one kind."
        )
    return names
