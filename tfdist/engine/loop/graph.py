"""The graph of the loop: it picks each step's data from a block, and runs the step on it."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfdist.engine.loop.base import HOST
from tfdist.engine.plan import StepPlan
from tfdist.engine.step import MicroBatch, Step, Work
from tfdist.engine.variables import ReplicaVariables
from tfdist.feeds.blocks import Tensors
from tfdist.feeds.shapes import OpenShapes


class ShapeKey(NamedTuple):
    """What is fixed in one trace of the loop."""

    plan: StepPlan
    micro_batches: int
    unroll: int
    # For each array, the lengths that all steps have, if they may differ in others.
    lengths: OpenShapes | None = None
    is_balanced: bool = False  # Whether all replicas run the same programs in an unrolled loop.

    @property
    def fused(self) -> bool:
        """Whether XLA compiles the loop itself too."""
        return self.plan.loop.value == "xla"

    @property
    def compiles_shapes(self) -> bool:
        """Whether any part of a step is compiled anew for each batch shape."""
        return self.plan.xla.value or bool(self.plan.rewrites.value)


def run_steps(
    run_step: Step,
    variables: ReplicaVariables,
    key: ShapeKey,
    first: tf.Tensor,
    last: tf.Tensor,
    factors: tf.Tensor,
    keys: tf.Tensor,
    spans: tf.Tensor,
    *leaves: tf.Tensor,
) -> Tensors:
    """With `key.lengths`, the first leaves say where each array's data end in each step.

    A loop that is `fused` returns each output as [step, row, ...], for all steps of the block.
    """
    plan, count, unroll, lengths, is_balanced = key
    ends, leaves = leaves[: len(lengths or ())], leaves[len(lengths or ()) :]
    replicas, devices = variables.replicas, variables.replicas.devices
    owners = replicas.owners(count)
    width = len(leaves) // max(len(owners), 1)

    # Whatever does not change from step to step goes to its device once, before the loop.
    def number(device: str, count: tf.Tensor) -> tf.Tensor:
        """XLA wants it on its device, and TensorFlow computes shapes on the host."""
        return _on(device, tf.cast(count, tf.int64)) if plan.xla.value else count

    with tf.device(HOST):
        first, last, spans = (tf.cast(each, tf.int32) for each in (first, last, spans))
        batch_rows, batch_keys = [number(d, spans[-1, 1]) for d in devices], tf.add(keys, [1, 0])
    stacked = []
    for slot, (index, replica) in enumerate(owners.items()):
        with tf.device(HOST):
            rows = spans[index]
            share = tf.cast((rows[1] - rows[0]) / spans[-1, 1], tf.float32)
            start = number(devices[replica], rows[0])
            own_keys = tf.add(keys, [index + 1, 0])
        device = devices[replica]
        data = [_on(device, leaf) for leaf in leaves[slot * width : (slot + 1) * width]]
        stacked.append(MicroBatch(replica, data, _on(device, own_keys), _on(device, share), start))
    all_factors = [_on(device, factors) for device in devices]

    def body(step: tf.Tensor, collected: list[tf.TensorArray], is_last: bool = True) -> Any:
        with tf.device(HOST):
            begin = step[None]
            end = begin + 1

        def pick(device: str, tensor: tf.Tensor) -> tf.Tensor:
            with tf.device(HOST if tensor.dtype == tf.string else device):
                if key.fused:
                    return tf.gather(tensor, step)  # XLA would compile a slice for each step.
                return tf.strided_slice(tensor, begin, end, shrink_axis_mask=1)

        def data_of(device: str, at: int, leaf: tf.Tensor) -> tf.Tensor:
            if not lengths or None not in lengths[at][1:]:
                return pick(device, leaf)
            with tf.device(HOST):
                stop = tf.concat([end, ends[at][step]], 0)
                start = tf.concat([begin, tf.zeros(len(lengths[at]), tf.int32)], 0)
            with tf.device(HOST if leaf.dtype == tf.string else device):
                part = tf.strided_slice(leaf, start, stop, shrink_axis_mask=1)
            part.set_shape(lengths[at])
            return part

        micro_batches = [
            dataclasses.replace(
                m,
                data=[data_of(devices[m.replica], *each) for each in enumerate(m.data)],
                key=pick(devices[m.replica], m.key),
            )
            for m in stacked
        ]
        own_factors = list(map(pick, devices, all_factors))
        batch_key, is_followed = pick(HOST, batch_keys), is_balanced and not is_last
        outputs = run_step(
            Work(variables, micro_batches, batch_key, batch_rows, own_factors, is_followed)
        )
        with tf.device(HOST):
            collected = [
                (array or _array(output.dtype, room)).write(step - offset, output)
                for array, output in itertools.zip_longest(collected, outputs)
            ]
            return step + 1, collected

    with tf.device(HOST):
        dtypes = run_step.output_dtypes(bool(owners))
        # XLA would compile anew for each number of steps, so it fills room for all.
        room, offset = (tf.shape(keys)[0], 0) if key.fused else (last - first, first)
        collected = [_array(dtype, room) for dtype in dtypes]
    if plan.loop.value == "eager":
        for step in tf.range(first, last):
            _, collected = body(step, collected)
    else:
        state = _on(HOST, first), collected
        for stride in sorted({unroll, 1}, reverse=True):
            state = _repeat(body, devices[0], state, last, stride)
        collected = state[1]
    with tf.device(HOST):
        return [array.stack() if key.fused else _joined(array) for array in collected]


def _repeat(body: Callable[..., Any], device: str, state: Any, last: tf.Tensor, stride: int) -> Any:
    """Runs `body` on `(step, ...)`, `stride` times an iteration, while that many steps remain."""

    def strides(*state: Any) -> Any:
        with tf.device(device):
            for turn in range(1, stride + 1):
                state = body(*state, is_last=turn == stride)
        return state

    def room_left(step: tf.Tensor, _: Any) -> tf.Tensor:
        with tf.device(HOST):
            return step + stride <= last

    # A loop on a GPU sends its condition there and back, which waits for all earlier work.
    with tf.device(HOST):
        return tf.while_loop(room_left, strides, state, parallel_iterations=2)


def _joined(array: tf.TensorArray) -> tf.Tensor:
    """Large outputs come a step at a time, and are then not copied."""
    return tf.cond(array.size() == 1, lambda: array.read(0), array.concat)


def _array(dtype: tf.DType, size: tf.Tensor) -> tf.TensorArray:
    return tf.TensorArray(dtype, size, infer_shape=False)


def _on(device: str, tensor: tf.Tensor) -> tf.Tensor:
    with tf.device(HOST if tensor.dtype == tf.string else device):
        return tf.identity(tensor)
