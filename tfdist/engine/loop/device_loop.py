"""The loop for CPUs and GPUs: it traces and keeps a graph for each kind of block."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from operator import is_not
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.data.examples import present
from tfdist.engine.analysis.padding import PaddingProbe
from tfdist.engine.compiler import release
from tfdist.engine.compiler.ahead import Job
from tfdist.engine.loop.base import HOST, RunSteps, call_inputs, step_keys
from tfdist.engine.loop.graph import ShapeKey, run_steps
from tfdist.engine.metrics import RunningMetrics
from tfdist.engine.plan import StepPlan
from tfdist.engine.preparing import PreparedStep, Specs
from tfdist.engine.step import MicroBatch, Step, Work
from tfdist.feeds.blocks import Block, Tensors, on_zeros, to_transit, transit_specs
from tfdist.feeds.ready import VaryingBlock, varies
from tfdist.feeds.shapes import Padding
from tfdist.internals import graphs
from tfdist.internals.error_texts import hides_its_cause
from tfdist.internals.naming import named_by_content
from tfdist.machine import heartbeat

_UNROLL = 8
_LIGHT_STEPS = 64


class DeviceLoop:
    """Runs a step in a `tf.while_loop`, on data that is on the replicas' devices already."""

    def __init__(self, prepared: PreparedStep) -> None:
        self.prepared, self._replicas = prepared, prepared.variables.replicas
        follows_format_1 = prepared.options.follows_format_1
        self.padding: Padding | None = None if follows_format_1 else PaddingProbe(prepared)
        self.metrics: RunningMetrics | None = None
        self._traces: dict[Any, Any] = {}
        self._latest: tuple[ShapeKey, tuple[object, object], Step, Any] | None = None
        self._have_run: set[Any] = set()
        self._compiled = release.shapes_of(self)
        # The shapes of all rows so far. None once the model has failed on an unknown length.
        self._row_shapes: list[tf.TensorShape] | None = []

    def bind(
        self, block: Block, plan: StepPlan, seed: int, position: int, long_calls: bool
    ) -> RunSteps:
        key = self._key(block, plan, long_calls)
        length = block.padded_steps if key.fused else block.steps
        data = [leaf for micro_batch in block.data for leaf in micro_batch]
        if data and length > data[0].shape[0]:
            with tf.device(self._replicas.devices[0]):
                data = [_padded(leaf, length) for leaf in data]
        shapes = block.shapes if isinstance(block, VaryingBlock) else []
        device = self._replicas.devices[0] if key.fused else None
        arrays = step_keys(seed, position, length), np.array(block.spans, np.int64)
        ends = (np.array(each, np.int32) for each in zip(*shapes, strict=True) if key.lengths)
        constant = [
            *(to_transit(each, device or HOST) for each in arrays),
            *map(_host, ends),
            *data,
        ]
        step, function = self._call_for(block, data, key)
        kind = _kind(key, block)
        check_ids = functools.cache(lambda: self.prepared.check_ids(step, block))
        if key.compiles_shapes and self._replicas.on_cpu:
            self._compiled.update(shapes or [tuple(tuple(leaf.shape[1:]) for leaf in data)])

        def run(first: int, last: int, factors: np.ndarray | None) -> Tensors:
            varying = call_inputs(length, first, last, factors, device or HOST)
            if last > first:
                check_ids()
                self.prepared.make_ready(step)
            kinds = {kind, *((kind, each) for each in shapes[first:last] if key.compiles_shapes)}
            is_compiled = kinds <= self._have_run
            activity = heartbeat.Activity.STEPS if is_compiled else heartbeat.Activity.OWN_WORK
            with tf.device(device), heartbeat.doing(activity):
                try:
                    outputs: Tensors = function(*varying, *constant)
                except tf.errors.CancelledError as error:
                    if hides_its_cause(error) and self._replicas.workers.count == 1:
                        self._raise_cause(step, key, [*varying, *constant])
                    raise
            if last > first:
                self._have_run |= kinds
                step.end_call()
                self.prepared.variables.shards.end_call()
            if key.fused and last > first and self.prepared.options.mode == "predict":
                return [np.concatenate(np.asarray(each)[first:last]) for each in outputs]
            return outputs

        return run

    def compilations(self, outline: Block, plan: StepPlan, long_calls: bool) -> Iterator[Job]:
        """A worker that is idle in such blocks traces too, so that all number collectives alike."""
        replicas, key = self._replicas, self._key(outline, plan, long_calls)
        if (
            not plan.xla.value
            or varies(outline.element_spec)
            or _kind(key, outline) in self._have_run
        ):
            return
        is_divided = plan.division.value == "divided"
        if not outline.even or not (key.fused or (is_divided and self._replicas_share_code)):
            return
        block = on_zeros(outline, replicas)
        _, step = self._step_for(block, block.data[0] if block.data else [], plan)
        if not key.fused:
            # The other replicas find its code and its tuning. All at once, each would start anew.
            for data in {each[0].shape[1]: each for each in block.data}.values():
                yield self._rehearsal(step, block, data)
        if key.fused or self.prepared.options.mode != "predict":
            yield functools.partial(self.bind(block, plan, 0, 0, long_calls), 0, 0, None)

    def _call_for(self, block: Block, data: Tensors, key: ShapeKey) -> tuple[Step, Any]:
        """A loop over `train_on_batch` asks for the same one each time."""
        asked = block.element_spec, block.spans
        if (
            self._latest is None
            or self._latest[0] != key
            or any(map(is_not, self._latest[1], asked))
        ):
            specs, step = self._step_for(block, data, key.plan)
            self._latest = key, asked, step, self._function(step, specs, len(block.data), key)
        return self._latest[2:]

    def _raise_cause(self, step: Step, key: ShapeKey, inputs: Tensors) -> None:
        """Repeats failed steps stage by stage from Python, where an error cannot be hidden."""
        plan = dataclasses.replace(key.plan, loop=key.plan.loop._replace(value="eager"))
        with self.prepared.variables.unchanged():
            run_steps(step, self.prepared.variables, key._replace(plan=plan), *inputs)

    @graphs.tracing()
    def _rehearsal(self, step: Step, block: Block, data: Tensors) -> Job:
        variables = self.prepared.variables.on_first_replica_alone()

        def rehearse(*leaves: tf.Tensor) -> Tensors:
            key, rows = tf.zeros([2], tf.int64), tf.constant(block.spans[-1][1], tf.int64)
            micro_batch = MicroBatch(0, list(leaves), key, tf.ones([]), tf.zeros([], tf.int64))
            return step.rehearse(Work(variables, [micro_batch], key, [rows], [tf.ones([2])]))

        trace = graphs.traced(rehearse, self._specs(block, data))
        return functools.partial(_on_first_step, self._replicas.devices[0], trace, data)

    @property
    def _replicas_share_code(self) -> bool:
        return not self._replicas.on_cpu

    @graphs.tracing()
    def _step_for(self, block: Block, data: Tensors, plan: StepPlan) -> tuple[Specs, Step]:
        """A model may fail on a length that is left open, and then gets a trace for each."""
        specs = self._specs(block, data)
        try:
            return specs, self.prepared.step(specs, plan)
        except (TypeError, ValueError):
            self._row_shapes = None
            if self._specs(block, data) == specs:
                raise
        return self._step_for(block, data, plan)

    def _specs(self, block: Block, data: Tensors) -> Specs:
        """Those of a batch, less the lengths that differ between calls: traces are large."""
        specs = transit_specs(block.element_spec)
        shapes = [spec.shape for spec in specs]
        if self.prepared.traits.needs_fixed_rows:
            shapes = [each.shape[1:] for each in data] or [
                t.shape for t in self.prepared.sample.batch
            ]
        elif self._row_shapes is not None and not isinstance(block, VaryingBlock):
            pairs = zip(shapes, self._row_shapes or shapes, strict=True)
            shapes = self._row_shapes = [a.most_specific_compatible_shape(b) for a, b in pairs]
        return tuple(tf.TensorSpec(a, b.dtype) for a, b in zip(shapes, specs, strict=True))

    def _key(self, block: Block, plan: StepPlan, long_calls: bool) -> ShapeKey:
        count = len(block.spans)
        # With small batches the loop's own bookkeeping shows. Unrolling takes a while to trace.
        light = plan.xla.value and block.capacity >= _LIGHT_STEPS and count <= _UNROLL
        unroll = light and long_calls and self._replicas.workers.count == 1
        lengths = None
        if isinstance(block, VaryingBlock):
            lengths = tuple(tuple(spec.shape) for spec in present(block.element_spec))
        if not unroll or plan.loop.value == "xla":
            return ShapeKey(plan, count, 1, lengths)
        shares = {end - start for start, end in block.spans}
        is_balanced = len(shares) == 1 and not count % self._replicas.count and not lengths
        return ShapeKey(plan, count, _UNROLL, lengths, is_balanced)

    @graphs.tracing()
    def _function(self, step: Step, specs: Specs, micro_batches: int, key: ShapeKey) -> Any:
        def loop(*tensors: tf.Tensor) -> Tensors:
            """Fetching the logs apart would take as long as a small model's step."""
            outputs = run_steps(step, self.prepared.variables, key, *tensors)
            metrics = self.metrics if key.fused and self._replicas.count == 1 else None
            return [metrics.results()[0]] if metrics and metrics.are_plain else outputs

        if key.plan.loop.value == "eager":
            return loop
        if (kind := (key, specs)) not in self._traces:
            function = tf.function(loop, autograph=False, jit_compile=key.fused)
            trace = function.get_concrete_function(
                tf.TensorSpec([], tf.int64),
                tf.TensorSpec([], tf.int64),
                tf.TensorSpec([None, 2], tf.float32),
                tf.TensorSpec([None, 2], tf.int64),
                tf.TensorSpec([key.micro_batches, 2], tf.int64),
                *(tf.TensorSpec([None, len(each)], tf.int32) for each in key.lengths or ()),
                *(tf.TensorSpec([None, *spec.shape], spec.dtype) for spec in specs * micro_batches),
            )
            self._traces[kind] = graphs.bound(trace, named_by_content(trace) if key.fused else None)
        return self._traces[kind]


def _kind(key: ShapeKey, block: Block) -> Any:
    """What blocks have in common that share compiled code."""
    return key, (block.spans[0], block.spans[-1]) if key.compiles_shapes else None


def _host(array: np.ndarray) -> tf.Tensor:
    with tf.device(HOST):
        return tf.constant(array)


def _on_first_step(device: str, function: Callable[..., Any], data: Tensors) -> None:
    with tf.device(device):
        function(*(tf.reshape(leaf, leaf.shape[1:]) for leaf in data))


def _padded(leaf: tf.Tensor, length: int) -> tf.Tensor:
    if leaf.dtype == tf.float32 or "CPU" in leaf.device:
        widths = np.zeros((len(leaf.shape), 2), np.int32)
        widths[0, 1] = length - leaf.shape[0]
        return tf.raw_ops.Pad(input=leaf, paddings=widths)
    # A GPU can cast to every dtype, but cannot fill every one.
    filler = tf.zeros([length - leaf.shape[0], *leaf.shape[1:]], tf.bool)
    return tf.concat([leaf, tf.cast(filler, leaf.dtype)], axis=0)
