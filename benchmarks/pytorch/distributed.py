"""Makes a PyTorch module one of a cluster's workers, with `DistributedDataParallel` on Gloo."""

from __future__ import annotations

import os

import torch
from torch import nn

from benchmarks.hosts import INTERFACE
from tfdist.platforms import find_cluster


def across_hosts(model: nn.Module, bucket_megabytes: float) -> nn.Module:
    cluster = find_cluster()
    assert cluster
    os.environ["GLOO_SOCKET_IFNAME"] = INTERFACE
    torch.distributed.init_process_group(
        "gloo",
        f"tcp://{cluster.addresses[0]}",
        world_size=len(cluster.addresses),
        rank=cluster.rank,
    )
    return nn.parallel.DistributedDataParallel(
        model,
        bucket_cap_mb=bucket_megabytes or None,
        gradient_as_bucket_view=True,
        static_graph=True,
    )


def place() -> tuple[int, int]:
    """Returns this worker's rank, and the number of workers."""
    return torch.distributed.get_rank(), torch.distributed.get_world_size()
