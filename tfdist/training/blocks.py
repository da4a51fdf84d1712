"""Many steps' data, cut into micro-batches and placed on the replicas that will run them."""

from __future__ import annotations

import concurrent.futures
import dataclasses
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from tfdist.data.pipeline import present, restructure
from tfdist.strategies.replicas import Replicas

T = TypeVar("T")

MAX_STEPS = 256


@dataclasses.dataclass(frozen=True)
class Block:
    """Consecutive steps whose micro-batches have the same shapes."""

    steps: int
    capacity: int  # The most steps that a block of this feed and these shapes has.
    bounds: list[int]  # Where each batch is cut.
    data: list[list[tf.Tensor]]  # For each micro-batch, its arrays as [step, row, ...].
    element_spec: Any
    regular: bool  # Whether so few shapes occur that each can be compiled.
    source_rows: np.ndarray | None = None  # [step, row], where rows may come out of order.


def steps_per_block(replicas: Replicas, batch_bytes: int) -> int:
    # On a CPU, small blocks stay in cache and are reused by the allocator.
    limit = (4 if replicas.on_cpu else 64) << 20
    return min(max(limit // max(batch_bytes, 1), 1), MAX_STEPS)


def place(
    replicas: Replicas, bounds: Sequence[int], read: Callable[[int, int, int], Sequence[Any]]
) -> list[list[tf.Tensor]]:
    """Puts `read(replica, start, stop)` for each micro-batch on its replica."""
    data = []
    for index, replica in replicas.owners(len(bounds) - 1).items():
        arrays = read(replica, bounds[index], bounds[index + 1])
        data.append([to_transit(array, replicas.devices[replica]) for array in arrays])
    return data


def to_transit(array: np.ndarray | tf.Tensor, device: str) -> tf.Tensor:
    if isinstance(array, tf.Tensor):
        return array
    if array.dtype == np.int32:
        array = array.astype(np.int64)  # A GPU would keep int32 in host memory.
    with tf.device("CPU:0" if array.dtype.kind in "OUS" else device):
        return tf.identity(tf.constant(array))


def from_transit(element_spec: Any, data: Sequence[tf.Tensor]) -> Any:
    specs = present(element_spec)
    return restructure(
        element_spec, (tf.cast(t, s.dtype) for t, s in zip(data, specs, strict=True))
    )


def read_ahead(items: Iterator[T]) -> Generator[T, None, None]:
    """Prepares the next item in a thread, while the caller works on this one."""
    item = next(items, None)
    with concurrent.futures.ThreadPoolExecutor(1, "tfdist-input") as thread:
        while item is not None:
            coming = thread.submit(next, items, None)
            yield item
            item = coming.result()
