"""The private parts of TensorFlow's clusters and collectives that tfdist needs."""

from __future__ import annotations

import contextlib
import functools
import queue
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import collective_all_reduce_strategy
from tensorflow.python.eager import context
from tensorflow.python.framework import (
    auto_control_deps,
)

from tfdist.common.references import shallow_copy


class _OnChosenDevices(collective_all_reduce_strategy.CollectiveAllReduceExtended):
    """The workings of a cluster's strategy. TensorFlow's own would take every GPU, or one CPU."""

    chosen: Sequence[str] = ("/device:CPU:0",)

    def _initialize_local_devices(self, _: Any, worker_device: str) -> Any:
        kind = tf.DeviceSpec.from_string(self.chosen[0]).device_type
        return tuple(worker_device + device for device in self.chosen), kind


def multi_worker_strategy(resolver: Any) -> Any:
    """Starts this worker's server. The strategy has one replica here, on the CPU."""
    runtime = context.context()
    runtime._config = runtime._config or tf.compat.v1.ConfigProto()
    # By default a tensor travels in pieces of 4 kB, each of which is allocated and copied apart.
    runtime._config.experimental.recv_buf_max_chunk = 256 << 10
    strategy = object.__new__(tf.distribute.MultiWorkerMirroredStrategy)
    options = tf.distribute.experimental.CommunicationOptions()
    tf.distribute.Strategy.__init__(strategy, _OnChosenDevices(strategy, resolver, options))
    return strategy


def place_replicas(strategy: Any, devices: Sequence[str], implementation: str) -> None:
    """Gives an unused `multi_worker_strategy` its devices, and "NCCL" or "RING" to reduce with."""
    extended, experimental = strategy.extended, tf.distribute.experimental
    extended.chosen = devices
    extended._communication_options = experimental.CommunicationOptions(
        implementation=experimental.CommunicationImplementation[implementation]
    )
    extended._initialize_multi_worker(strategy.cluster_resolver)


def place_in_cluster(strategy: tf.distribute.Strategy) -> tuple[int, int]:
    """This worker's rank, and the number of workers."""
    if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return 0, 1
    return strategy.extended._id_in_cluster, strategy.extended._num_workers


def post(key: str, value: str) -> None:
    """Sends a value to the store that TensorFlow's coordination service keeps on the chief.

    It returns at once, and `fetch` tells when the value is there. A key keeps its first value.
    """
    _outbox().put((key, value))


@functools.cache
def _outbox() -> queue.SimpleQueue[tuple[str, str]]:
    """Starts the thread that writes. On a dead link, TensorFlow's write does not time out."""
    outbox: queue.SimpleQueue[tuple[str, str]] = queue.SimpleQueue()

    def write() -> None:
        while True:
            with contextlib.suppress(tf.errors.OpError):
                context.context().set_config_key_value(*outbox.get())

    threading.Thread(target=write, name="tfdist-outbox", daemon=True).start()
    return outbox


def fetch(key: str, milliseconds: int) -> str | None:
    try:
        return str(context.context().get_config_key_value(key, milliseconds))
    except tf.errors.DeadlineExceededError:
        return None


@contextlib.contextmanager
def keeping_collectives() -> Iterator[None]:
    """Makes the collectives that are traced here run, even where their results go unused.

    TensorFlow drops such an `NcclAllReduce` from one device, and the others wait for it for ever.
    """
    graph = tf.compat.v1.get_default_graph()
    earlier = graph.num_operations()
    yield
    if manager := getattr(graph, "experimental_acd_manager", None):  # Eager code drops nothing.
        for operation in graph.get_operations()[earlier:]:
            if operation.type in auto_control_deps.ASYNC_STATEFUL_OPS:
                manager.run_independently(operation)


def sums_on_the_host(strategy: tf.distribute.Strategy) -> bool:
    """Whether a strategy was told to sum on the CPU, as for GPUs whose direct copies are broken."""
    operations = getattr(strategy.extended, "_cross_device_ops", None)
    return "CPU" in (getattr(operations, "reduce_to_device", None) or "") and any(
        "GPU" in device for device in strategy.extended.worker_devices
    )


def sum_under_key(strategy: Any, replica: int, tensor: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
    """One replica's part in a cluster's all-reduce, with an instance key that the graph computes.

    It takes its turn among the strategy's own collectives, and goes the same way as they do.
    """
    launcher = strategy.extended._cross_device_ops._launchers[replica]
    return shallow_copy(launcher, _next_instance_key=lambda: key).all_reduce(tensor)


def abort_collectives(reason: str) -> None:
    """Makes this process's collectives fail, those that are waiting and all later ones."""
    context.context().abort_collective_ops(tf.errors.ABORTED, reason)
