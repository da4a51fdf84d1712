"""What more devices would give, by a model of the ring all-reduce. Nothing here is measured."""

from __future__ import annotations

import dataclasses

DEVICE_COUNTS = (2, 4, 8, 16, 32, 64, 128, 256)
GPUS_IN_A_MACHINE = 8


@dataclasses.dataclass(frozen=True)
class Link:
    """The bandwidth and latency of a connection between devices."""

    bytes_per_second: float
    seconds_per_hop: float

    def all_reduce_seconds(self, size: int, devices: int) -> float:
        return 2 * (devices - 1) * (size / devices / self.bytes_per_second + self.seconds_per_hop)

    def __str__(self) -> str:
        return f"{self.bytes_per_second / 1e9:g} GB/s and {self.seconds_per_hop * 1e6:g} µs a hop"


PCIE = Link(10e9, 20e-6)
NETWORK = Link(1.25e9, 50e-6)
GRPC = Link(1.25e9, 500e-6)  # What a hop of TensorFlow's ring takes between CPU workers.


@dataclasses.dataclass(frozen=True)
class Projection:
    """The estimated speed of training on a number of devices."""

    devices: int
    batch_size: int
    examples_per_second: float
    speedup: float  # Of an epoch.
    useful_speedup: float | None  # Of the time to one loss, since large batches need more epochs.


def project(
    on_gpu: bool,
    batch_size: int,
    step_seconds: float,
    input_seconds: float,
    gradient_bytes: int,
    noise_scale: float | None,
    network: Link | None = None,
) -> list[Projection]:
    """Projects each device count. A device keeps `batch_size` rows; a machine reads its own.

    `network` has the rate and the delay between machines, where those are known.
    """
    between_machines = NETWORK if on_gpu else GRPC
    if network:
        hop = between_machines.seconds_per_hop + network.seconds_per_hop
        between_machines = Link(network.bytes_per_second, hop)
    alone = max(step_seconds, input_seconds)
    projections = []
    for count in DEVICE_COUNTS:
        link = PCIE if on_gpu and count <= GPUS_IN_A_MACHINE else between_machines
        readers = min(count, GPUS_IN_A_MACHINE) if on_gpu else 1
        step = step_seconds + link.all_reduce_seconds(gradient_bytes, count)
        speedup = count * alone / max(step, input_seconds * readers)
        useful = None
        if noise_scale is not None:
            useful = speedup * (noise_scale + batch_size) / (noise_scale + batch_size * count)
        rate = speedup * batch_size / alone
        projections.append(Projection(count, batch_size * count, rate, speedup, useful))
    return projections


def assumptions(on_gpu: bool) -> str:
    links = (
        f"{PCIE} among up to {GPUS_IN_A_MACHINE} GPUs, and {NETWORK} beyond"
        if on_gpu
        else f"a machine like this one for each device, linked with {GRPC}"
    )
    return f"a ring all-reduce that overlaps nothing; {links}; each machine reads its own input"
