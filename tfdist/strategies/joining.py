"""Makes this process a worker of a cluster: starts its server, and connects it to the others."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
from types import TracebackType

import tensorflow as tf

from tfdist.internals import cluster_api
from tfdist.machine import environment
from tfdist.machine.cores import CORES
from tfdist.platforms import network_interface, restarting_exit_code
from tfdist.platforms.cluster import Cluster, host_and_port
from tfdist.strategies import arrival, loopback
from tfdist.strategies.workers import TIMEOUT_VARIABLE, OtherWorkerError, timeout_seconds

_SECONDS_TO_ARRIVE = 3600
_FEWEST_THREADS = 4
_ERRORS_OF_A_LOSS = (
    tf.errors.AbortedError,
    tf.errors.DeadlineExceededError,  # On a worker that is cut off from the chief.
    tf.errors.UnavailableError,
)


def join(cluster: Cluster) -> tf.distribute.MultiWorkerMirroredStrategy:
    """Waits for all workers, and returns the cluster's strategy.

    The strategy holds no GPU until `cluster_api.place_replicas`.
    """
    if interface := network_interface(cluster):
        environment.put_default("NCCL_SOCKET_IFNAME", interface)
    hosts, ports = zip(*map(host_and_port, cluster.addresses), strict=True)
    if cluster.is_on_loopback:  # No proxy can reach it. This variable replaces `no_proxy` in gRPC.
        direct = {*hosts, os.environ.get("no_proxy", "")} - {""}
        environment.put_default("no_grpc_proxy", ",".join(direct))
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec(cluster.jobs), task_type=cluster.task_type, task_id=cluster.task_id
    )
    patience = timeout_seconds(_SECONDS_TO_ARRIVE)
    arrival.wait_for_all(cluster, patience, f"set {TIMEOUT_VARIABLE} to wait longer")
    # The threads that run a step also answer other workers, which must not wait for it to end.
    environment.put_default("TF_NUM_INTEROP_THREADS", str(max(CORES, _FEWEST_THREADS)))
    port = ports[cluster.rank]
    with loopback.confining(port) if cluster.is_on_loopback else contextlib.nullcontext():
        strategy = cluster_api.multi_worker_strategy(resolver)
    if threading.current_thread() is threading.main_thread():
        # TensorFlow has just taken SIGTERM, and would only log it.
        signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)
    _report_losses(cluster, restarting_exit_code())
    return strategy


def _report_losses(cluster: Cluster, exit_code: int | None) -> None:
    """Makes a program that a lost worker ends name the cause, and ask for a restart."""
    report = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, stack: TracebackType | None) -> None:
        # Outside tfdist's calls, as when variables are made, the error is TensorFlow's own.
        if (lost := isinstance(error, _ERRORS_OF_A_LOSS)) and (
            who := arrival.out_of_reach(cluster)
        ):
            error.add_note(f"Worker {cluster.rank} lost {who}")
        report(kind, error, stack)
        # Workers that disagree raise no error of TensorFlow's, and would only disagree again.
        if isinstance(error, OtherWorkerError):
            lost = isinstance(error.__cause__, tf.errors.OpError)
        if lost and exit_code:
            raise SystemExit(exit_code)

    sys.excepthook = hook
