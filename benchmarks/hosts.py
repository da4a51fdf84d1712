"""Several hosts on one Linux machine: network namespaces, joined by a switch.

python -m benchmarks.hosts --gigabits=1 --milliseconds=2 -- python train.py

The namespaces have no names and no way out, and need no privilege. Each lasts as long as a process
that waits for its input to close, so nothing is left behind however their maker ends.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence

from benchmarks import delaying
from tfdist.launch import local
from tfdist.launch.resources import allot
from tfdist.launch.worker import Show, Worker
from tfdist.machine import child

INTERFACE = "eth0"

_PORT = 2222
_BURST_BYTES = 1 << 17  # Twice the largest packet that TCP hands to an interface.
_HOLD = ["sh", "-c", "echo; read _"]


class UnavailableError(RuntimeError):
    """Raised where this machine cannot make such hosts."""


class Hosts:
    """Hosts with an address each. Use it in a `with` block.

    Each sends at most `bytes_per_second`, if that is given, and packets arrive `delay` seconds
    late. A delay costs processor time, since a program holds each packet back.
    """

    def __init__(
        self, count: int = 2, bytes_per_second: float | None = None, delay: float = 0
    ) -> None:
        self.addresses = [f"10.0.0.{host + 1}" for host in range(count)]
        self._ports = [f"port{host}" for host in range(count)]
        with contextlib.ExitStack() as self._holders:
            self._switch = self._hold("unshare", "--map-root-user", "--net", *_HOLD)
            inside = _entering(self._switch)
            self._hosts = [self._hold(*inside, "unshare", "--net", *_HOLD) for _ in range(count)]
            for host in range(count):
                self._plug_in(host)
                if bytes_per_second:
                    limit = f"rate {bytes_per_second:.0f}bps burst {_BURST_BYTES} latency 1s"
                    shaper = f"qdisc add dev {INTERFACE} root tbf {limit}"
                    _configure(self._hosts[host], "tc", shaper)
            if delay:
                self._hold(*inside, sys.executable, delaying.__file__, str(delay), *self._ports)
            else:
                joins = (f"link set {port} master switch" for port in self._ports)
                _configure(self._switch, "ip", "link add name switch up type bridge", *joins)
            self._holders = self._holders.pop_all()

    def __enter__(self) -> Hosts:
        return self

    def __exit__(self, *_: object) -> None:
        self._holders.close()

    def on(self, host: int, *command: str) -> list[str]:
        """Returns the command that runs `command` on a host."""
        return [*_entering(self._hosts[host]), *command]

    def cluster(
        self, command: Sequence[str], show: Show, environment: Mapping[str, str] | None = None
    ) -> contextlib.AbstractContextManager[list[Worker]]:
        """Starts `command` as a worker on each host, with its share of the cores."""
        cluster = {"worker": [f"{address}:{_PORT}" for address in self.addresses]}
        members = []
        for host, share in enumerate(allot(len(self.addresses))):
            config = {"cluster": cluster, "task": {"type": "worker", "index": host}}
            own = {"TF_CONFIG": json.dumps(config), "no_grpc_proxy": ",".join(self.addresses)}
            share = dataclasses.replace(share, environment=share.environment | own)
            members.append((self.on(host, *command), share))
        return local.started(members, show, {**child.import_path(), **(environment or {})})

    @contextlib.contextmanager
    def cut(self) -> Iterator[None]:
        """Makes the switch drop every packet. No host is told, and no interface goes down."""
        _configure(
            self._switch, "tc", *(f"qdisc add dev {p} root pfifo limit 0" for p in self._ports)
        )
        try:
            yield
        finally:
            _configure(self._switch, "tc", *(f"qdisc del dev {p} root" for p in self._ports))

    def _plug_in(self, host: int) -> None:
        peer = f"name {INTERFACE} address {delaying.hardware_address(host)}"
        cable = f"name {self._ports[host]} up type veth peer {peer} netns {self._hosts[host]}"
        _configure(self._switch, "ip", f"link add {cable}")
        _configure(
            self._hosts[host],
            "ip",
            "link set lo up",
            f"link set {INTERFACE} up",
            f"address add {self.addresses[host]}/24 dev {INTERFACE}",
            # Linux's usual choice, whatever this machine's is. BBR fills the link less steadily.
            f"route replace 10.0.0.0/24 dev {INTERFACE} congctl cubic",
            # A host that had to ask for its neighbours would learn of a cut from their silence.
            *(
                f"neighbour add {address} lladdr {delaying.hardware_address(other)} dev {INTERFACE}"
                for other, address in enumerate(self.addresses)
            ),
        )

    def _hold(self, *command: str) -> int:
        """Starts a process that prints a line once it is ready, and returns its id."""
        pipe = subprocess.PIPE
        try:
            # In a session of its own, it outlasts Ctrl-C, after which workers still save.
            holder = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=pipe, text=True, start_new_session=True
            )
        except OSError as error:
            raise _unavailable(str(error)) from None
        self._holders.enter_context(holder)
        assert holder.stdout and holder.stderr
        if not holder.stdout.readline():
            raise _unavailable(holder.stderr.read())
        return holder.pid


def _entering(holder: int) -> list[str]:
    return ["nsenter", f"--target={holder}", "--user", "--net", "--preserve-credentials"]


def _configure(holder: int, tool: str, *lines: str) -> None:
    result = subprocess.run(
        [*_entering(holder), tool, "-batch", "-"],
        input="\n".join(lines) + "\n",
        env={"PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"},  # Not on every user's path.
        capture_output=True,
        text=True,
    )
    if result.returncode:
        raise _unavailable(result.stderr)


def _unavailable(reason: str) -> UnavailableError:
    return UnavailableError(
        "Hosts need Linux with util-linux and iproute2, and the right to make network namespaces: "
        + reason.strip()
    )


def main(command: list[str], gigabits: float, milliseconds: float) -> str | None:
    def show(worker: int, is_stderr: bool, line: str) -> None:
        print(f"[worker {worker}] {line}", file=sys.stderr if is_stderr else None, flush=True)

    with (
        Hosts(2, gigabits * 1e9 / 8, milliseconds / 1e3) as hosts,
        hosts.cluster(command, show) as group,
    ):
        failure = local.watch(group)
    return str(failure) if failure else None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Runs a command as two workers on two hosts.")
    parser.add_argument("--gigabits", type=float, default=0, help="a second; 0 is unlimited")
    parser.add_argument("--milliseconds", type=float, default=0, help="of delay, each way")
    parser.add_argument("command", nargs="+")
    sys.exit(main(**vars(parser.parse_args())))
