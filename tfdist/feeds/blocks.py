"""Many steps' data, cut into micro-batches and placed on the replicas that will run them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from tfdist.data.composites import unpacked
from tfdist.data.examples import present, restructure
from tfdist.machine.cores import in_threads
from tfdist.strategies.replicas import Replicas

_BYTES_A_THREAD = 4 << 20
_JOINED_ON_A_GPU = np.float16, np.float32, np.uint8

type Tensors = list[tf.Tensor]
type Division = Literal["divided", "whole"]


@dataclasses.dataclass(frozen=True)
class Block:
    """Consecutive steps whose micro-batches have the same shapes."""

    first_step: int  # In the epoch.
    steps: int
    capacity: int  # The most steps that a block of this feed and these shapes has.
    spans: list[tuple[int, int]]  # Where each micro-batch starts and stops, on all workers.
    # For each micro-batch here, its arrays as [step, row, ...], which may go on after `steps`.
    data: list[list[tf.Tensor]]
    element_spec: Any
    regular: bool  # Whether so few shapes occur that each can be compiled.
    source_rows: np.ndarray | None = None  # [step, row], where rows may come out of order.
    even: bool = True  # Whether all arrays of a batch have equally many rows.
    single: bool = False  # Whether it is an epoch's remainder, whose shapes no other step has.

    @property
    def padded_steps(self) -> int:
        """XLA compiles for each shape, so a loop inside it needs blocks of one length."""
        return self.capacity if self.regular and not self.single else self.steps


@dataclasses.dataclass(frozen=True)
class Sample:
    """One batch, for tracing."""

    element_spec: Any
    batch: list[tf.Tensor]
    group_size: int  # Every micro-batch has a multiple of so many rows.


# Blocks are read in a thread of their own, which talks to the other workers on this channel.
INPUT_CHANNEL = 1


def place(
    replicas: Replicas,
    spans: Sequence[tuple[int, int]],
    read: Callable[[int, int, int], Sequence[Any]],
) -> list[list[tf.Tensor]]:
    """Puts `read(replica, start, stop)` for each micro-batch on its replica."""
    data = []
    for index, replica in replicas.owners(len(spans)).items():
        arrays = read(replica, *spans[index])
        data.append([to_transit(array, replicas.data_device(replica)) for array in arrays])
    return data


def on_zeros(outline: Block, replicas: Replicas) -> Block:
    """`outline`, with one step of zeros as its data."""

    def zeros(_: int, start: int, stop: int) -> list[np.ndarray]:
        specs = present(outline.element_spec)
        return [_zeros((1, stop - start, *spec.shape[1:]), spec.dtype) for spec in specs]

    return dataclasses.replace(outline, steps=1, data=place(replicas, outline.spans, zeros))


def _zeros(shape: tuple[int, ...], dtype: tf.DType) -> np.ndarray:
    is_text = dtype == tf.string
    return np.full(shape, b"", object) if is_text else np.zeros(shape, dtype.as_numpy_dtype)


def to_transit(array: np.ndarray | tf.Tensor, device: str) -> tf.Tensor:
    if isinstance(array, tf.Tensor):
        return array
    if "GPU" in device and array.nbytes >= 2 * _BYTES_A_THREAD and array.dtype in _JOINED_ON_A_GPU:
        return _sent_in_threads(array, device)
    if array.dtype == np.int32:
        array = array.view(transit_dtype(tf.int32).as_numpy_dtype)
    with tf.device("CPU:0"):
        if array.dtype.kind in "OUS":
            return tf.constant(array)
        shared = tf.raw_ops.Identity(input=array)  # `tf.constant` would copy it.
    if device.endswith("CPU:0"):
        return shared
    with tf.device(device):
        return tf.identity(shared)


def _sent_in_threads(array: np.ndarray, device: str) -> tf.Tensor:
    """TensorFlow first copies an array to pinned memory, at a fraction of the link's speed."""
    flat, length = array.reshape(-1), _BYTES_A_THREAD // array.itemsize
    parts = [flat[start : start + length] for start in range(0, len(flat), length)]
    sent = in_threads(lambda part: to_transit(part, device), parts)
    with tf.device(device):
        return tf.reshape(tf.concat(sent, 0), array.shape)


def transit_dtype(dtype: tf.DType) -> tf.DType:
    return tf.uint32 if dtype == tf.int32 else dtype  # A GPU would keep int32 in host memory.


def transit_specs(element_spec: Any) -> list[tf.TensorSpec]:
    return [tf.TensorSpec(spec.shape, transit_dtype(spec.dtype)) for spec in present(element_spec)]


def from_transit(element_spec: Any, data: Sequence[tf.Tensor]) -> Any:
    specs = present(element_spec)
    leaves = (tf.cast(t, s.dtype) for t, s in zip(data, specs, strict=True))
    return unpacked(restructure(element_spec, leaves))
