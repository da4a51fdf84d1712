"""A cluster on one host's loopback, and an outsider that prints which of its ports let it in."""

import json
import os
import select
import socket
import subprocess
import sys
import time

OPEN_PORT, WORKER_PORTS = 7000, (7001, 7002)


def outsider(address):
    reached = set()
    while not select.select([sys.stdin], [], [], 0.005)[0]:
        for port in {OPEN_PORT, *WORKER_PORTS} - reached:
            with socket.socket() as attempt:
                attempt.settimeout(0.05)
                if not attempt.connect_ex((address, port)):
                    reached.add(port)
    print(sorted(reached))


def worker():
    import tfdist
    from tfdist.strategies import all_reduce, arrival, loopback

    def then_linger(*arguments, wait=arrival.wait_for_all):
        wait(*arguments)
        time.sleep(not tfdist.is_chief())  # Meanwhile the chief's server is up, and waits.

    time.sleep(not tfdist.is_chief())  # Meanwhile the chief listens for this worker's arrival.
    arrival.wait_for_all = then_linger
    if not tfdist.is_chief():  # As on a kernel that lets only root do that.
        loopback._tie_to_loopback = lambda *_: False
    all_reduce.check_sum(tfdist.multi_worker())
    sockets = ["ss", "--listening", "--tcp", "--numeric", f"sport = {WORKER_PORTS[0]}"]
    if tfdist.is_chief():
        _, server = subprocess.check_output(sockets, text=True).splitlines()
        assert "%lo:" in server
    assert os.environ["NCCL_SOCKET_IFNAME"] == "lo"


def cluster():
    jobs = {"worker": [f"localhost:{port}" for port in WORKER_PORTS]}
    configs = [{"cluster": jobs, "task": {"type": "worker", "index": n}} for n in (0, 1)]
    with socket.create_server(("", OPEN_PORT)):
        command = [sys.executable, __file__, "worker"]
        workers = [
            subprocess.Popen(command, env=os.environ | {"TF_CONFIG": json.dumps(config)})
            for config in configs
        ]
        codes = [each.wait() for each in workers]
    sys.exit(any(codes))


if __name__ == "__main__":
    {"outsider": outsider, "worker": worker, "cluster": cluster}[sys.argv[1]](*sys.argv[2:])
