"""Finds by their ports which workers have started, ended or been cut off. TensorFlow cannot."""

from __future__ import annotations

import concurrent.futures
import socket
import time

from tfdist.common.log import log
from tfdist.platforms import Cluster
from tfdist.platforms.cluster import host_and_port, is_loopback

_SECONDS_TO_CONNECT = 2
_SECONDS_BETWEEN_NOTES = 30
_MOST_NAMED = 8
_THREADS = 32


def wait_for_all(cluster: Cluster, seconds: float, fix: str) -> None:
    """Waits until every worker of `cluster` listens on its port.

    Each worker listens there itself until it has seen all others, and then TensorFlow takes over.
    """
    host, port = host_and_port(cluster.addresses[cluster.rank])
    host = host if is_loopback(host) else ""
    both = socket.has_dualstack_ipv6() and not host
    try:
        listener = socket.create_server(
            (host, port),
            family=socket.AF_INET6 if both or ":" in host else socket.AF_INET,
            backlog=socket.SOMAXCONN,
            dualstack_ipv6=both,
        )
    except OSError as error:
        raise OSError(
            f"Worker {cluster.rank} cannot listen on port {port}, which {cluster.source} gives it "
            f"({error.strerror}). End the process that has that port, or choose another."
        ) from None
    missing = _others(cluster)
    began = noted = time.monotonic()
    with listener, concurrent.futures.ThreadPoolExecutor(_THREADS) as threads:
        while True:
            answers = zip(missing.items(), threads.map(_listens, missing.values()), strict=True)
            if not (missing := dict(worker for worker, listens in answers if not listens)):
                return
            listed = _listed(missing)
            if (now := time.monotonic()) > began + seconds:
                raise TimeoutError(
                    f"After {seconds:g} s, worker {cluster.rank} still misses {listed}. Check "
                    f"that it was started, and that its port is open; or {fix}."
                )
            if now > noted + _SECONDS_BETWEEN_NOTES:
                log.warning("Waiting for %s.", listed)
                noted = now
            time.sleep(min(0.05 + (now - began) / 30, 2))


def wait_until_gone(addresses: list[str], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for address in addresses:
        while time.monotonic() < deadline and _listens(address):
            time.sleep(0.05)


def out_of_reach(cluster: Cluster) -> str:
    """Names the workers whose machines do not answer at all, not even with a refusal.

    TensorFlow says of these too that they have crashed.
    """
    others = _others(cluster)
    with concurrent.futures.ThreadPoolExecutor(_THREADS) as threads:
        answers = zip(others.items(), threads.map(_listens, others.values()), strict=True)
        silent = _listed(dict(worker for worker, listens in answers if listens is None))
    return silent and f"{silent}. Nothing answers there: the network is cut, or a machine is down."


def _others(cluster: Cluster) -> dict[int, str]:
    return {rank: each for rank, each in enumerate(cluster.addresses) if rank != cluster.rank}


def _listed(workers: dict[int, str]) -> str:
    named = [f"worker {rank} ({address})" for rank, address in workers.items()]
    return ", ".join(named[:_MOST_NAMED]) + ", and others" * (len(named) > _MOST_NAMED)


def _listens(address: str) -> bool | None:
    """Returns whether a program listens at `address`, or None if its machine gives no answer."""
    try:
        with socket.create_connection(host_and_port(address), _SECONDS_TO_CONNECT) as connection:
            return connection.getsockname() != connection.getpeername()  # TCP can reach itself.
    except ConnectionError:
        return False
    except OSError:  # A name may resolve only once its machine has started.
        return None
