"""A switch that holds each packet back for a while, since many kernels lack `netem`.

Its arguments are the seconds and its ports' interfaces. It runs until its input is closed.
"""

from __future__ import annotations

import collections
import contextlib
import select
import socket
import sys
import time

# Linux's numbers. With this option a packet keeps its header for offloading, so TCP's large
# packets pass whole, and with their checksums still open.
_ALL_PROTOCOLS, _PACKET_LEVEL, _KEEP_OFFLOADS = 3, 263, 15
_DESTINATION = slice(10, 16)
_LARGEST_PACKET = 1 << 17


def hardware_address(port: int) -> str:
    """Returns the address by which this switch knows the host on a port."""
    return f"02:00:00:00:00:{port + 1:02x}"


def main(delay: float, interfaces: list[str]) -> None:
    ports = {hardware_address(port): _open(name) for port, name in enumerate(interfaces)}
    held: collections.deque[tuple[float, socket.socket, bytes]] = collections.deque()
    print(flush=True)
    while True:
        patience = max(held[0][0] - time.monotonic(), 0) if held else None
        for source in select.select([sys.stdin, *ports.values()], [], [], patience)[0]:
            if not isinstance(source, socket.socket):
                return
            packet = source.recv(_LARGEST_PACKET)
            if port := ports.get(packet[_DESTINATION].hex(":")):
                held.append((time.monotonic() + delay, port, packet))
        while held and held[0][0] <= time.monotonic():
            _, port, packet = held.popleft()
            with contextlib.suppress(OSError):  # The link is cut.
                port.send(packet)


def _open(interface: str) -> socket.socket:
    port = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
    port.setsockopt(_PACKET_LEVEL, _KEEP_OFFLOADS, 1)
    port.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 24)
    port.bind((interface, _ALL_PROTOCOLS))
    return port


if __name__ == "__main__":
    main(float(sys.argv[1]), sys.argv[2:])
