"""Times a bare TCP connection between two hosts, with both sending at once as a ring's do."""

from __future__ import annotations

import concurrent.futures
import os
import socket
import subprocess
import sys
import time

from benchmarks.hosts import Hosts
from tfdist.machine import child

_PORT = 5000


def seconds_to_swap(hosts: Hosts, size: int, rounds: int = 10) -> list[float]:
    """Returns, for each round, how long it took to send and to receive `size` bytes."""
    command = sys.executable, "-m", __name__, hosts.addresses[0], str(size), str(rounds)
    environment = {**os.environ, **child.import_path()}
    with subprocess.Popen(
        hosts.on(0, *command, "listen"), stdout=subprocess.PIPE, env=environment
    ) as listener:
        try:
            assert listener.stdout and listener.stdout.readline()
            printed = subprocess.check_output(hosts.on(1, *command, "connect"), env=environment)
        finally:
            listener.kill()
    return list(map(float, printed.split()))


def _swap(address: str, size: int, rounds: int, listens: bool) -> None:
    if listens:
        with socket.create_server((address, _PORT)) as server:
            print(flush=True)
            connection = server.accept()[0]
    else:
        connection = socket.create_connection((address, _PORT))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sent, received = bytes(size), bytearray(size)
    with connection, concurrent.futures.ThreadPoolExecutor(1) as thread:
        for _ in range(rounds):
            began = time.perf_counter()
            sending = thread.submit(connection.sendall, sent)
            if connection.recv_into(received, size, socket.MSG_WAITALL) < size:
                raise ConnectionError("The other host has gone.")
            sending.result()
            print(time.perf_counter() - began)


if __name__ == "__main__":
    _swap(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4] == "listen")
