"""Choosing and making a strategy."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Sequence

import tensorflow as tf

from tfdist.common import seeds
from tfdist.common.arguments import one_of, whole_number
from tfdist.common.log import log
from tfdist.internals import cluster_api, tf_api
from tfdist.platforms import find_cluster
from tfdist.platforms import tpu as tpu_platform
from tfdist.strategies import all_reduce, unused
from tfdist.strategies.devices import (
    best_devices,
    device_type,
    named_device,
    prepare_split_gpus,
    take_share_of_gpus,
)
from tfdist.strategies.joining import join
from tfdist.strategies.tpu_system import tpu
from tfdist.strategies.workers import workers_of


def get_strategy(name: str = "auto") -> tf.distribute.Strategy:
    """Returns a strategy for the hardware at hand, and logs what it chose and why.

    Args:
        name: "auto", "one_device", "mirrored", "multi_worker" or "tpu". "auto" takes a TPU, or
            else the cluster that the environment describes, or else every GPU, or else every
            virtual CPU. It raises where a TPU or GPUs are present but unusable.
    """
    factories: dict[str, Callable[[], tf.distribute.Strategy]] = {
        "one_device": one_device,
        "mirrored": mirrored,
        "multi_worker": multi_worker,
        "tpu": tpu,
    }
    one_of("name", name, ("auto", *factories))
    if name != "auto":
        reason = f"asked for {name!r}"
    elif tpu_platform.is_present():
        name, reason = "tpu", "found a TPU"
    elif cluster := find_cluster():
        name, reason = "multi_worker", f"found {cluster.size} workers through {cluster.source}"
    else:
        devices = best_devices()
        name = "mirrored" if len(devices) > 1 else "one_device"
        reason = f"found {len(devices)} {device_type(devices[0])} device(s)"
    strategy = factories[name]()
    log.info(
        "Using the %s strategy with %d %s replica(s): %s.",
        name,
        strategy.num_replicas_in_sync,
        device_type(strategy.extended.worker_devices[0]),
        reason,
    )
    return strategy


def one_device(device: str | None = None) -> tf.distribute.OneDeviceStrategy:
    """Returns a strategy that runs on one device.

    Args:
        device: Its name, such as "cpu" or "gpu:1". By default the first GPU, or else the CPU.
    """
    name = best_devices()[0] if device is None else named_device("device", device)
    return unused.offer(tf.distribute.OneDeviceStrategy(name))


def mirrored(devices: int | Sequence[str] | None = None) -> tf.distribute.MirroredStrategy:
    """Returns a strategy with a replica on each of several devices of this machine.

    Separate GPUs reduce with NCCL, once a trial has shown that it works. Otherwise the first device
    sums. Unlike TensorFlow's default, both work for any number of strategies in one process.

    Args:
        devices: A count, or a list of names. By default every GPU, or else every CPU device.
    """
    names = _choose(devices)
    prepare_split_gpus()
    return unused.offer(all_reduce.strategy_with(all_reduce.working_method(tuple(names)), names))


@functools.cache
def multi_worker() -> tf.distribute.MultiWorkerMirroredStrategy:
    """A strategy over every device of every worker in the cluster. It waits for them all.

    Separate GPUs reduce with NCCL, once a trial has shown that it works. Otherwise they use a ring.
    The first call must come before any tensor or model is made. Later ones return the same object.
    """
    cluster = find_cluster()
    if cluster is None:
        raise RuntimeError(
            "multi_worker() found no cluster of several workers. Start the script with srun or "
            "`tfdist launch --workers N -- python ...`, or let tfdist.get_strategy() choose."
        )
    if tf_api.devices_are_set_up():
        raise RuntimeError(
            "multi_worker() came too late: TensorFlow has already set up its devices. "
            "Get the strategy first, before any tensor, dataset or model is made."
        )
    take_share_of_gpus(*cluster.share_of_gpus)
    devices = best_devices()
    strategy = join(cluster)
    workers = workers_of(strategy)
    if not workers.is_chief:
        log.setLevel(logging.ERROR)
    counts, seeds_of_workers = zip(
        *workers.meet("tfdist.multi_worker", [len(devices), seeds.process_seed]), strict=True
    )
    if len(set(counts)) > 1:
        raise RuntimeError(
            f"The workers have {list(counts)} devices, but each needs equally many. "
            "Hide the spare GPUs with CUDA_VISIBLE_DEVICES."
        )
    seeds.process_seed = seeds_of_workers[0]
    cluster_api.place_replicas(
        strategy, devices, all_reduce.agreed_method(cluster, workers, devices)
    )
    return unused.offer(strategy)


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
