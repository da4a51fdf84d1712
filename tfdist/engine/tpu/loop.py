"""Many steps of `strategy.run` for each call from Python, fed from the host."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdist.data.examples import present
from tfdist.engine.analysis.facts import Mode
from tfdist.engine.analysis.sizes import DATA_DEPENDENT_SHAPES
from tfdist.engine.compiler.ahead import Job
from tfdist.engine.loop.base import HOST, RunSteps, call_inputs, step_keys
from tfdist.engine.metrics import RunningMetrics
from tfdist.engine.plan import StepPlan
from tfdist.engine.preparing import PreparedStep
from tfdist.engine.step import MicroBatch, Work
from tfdist.engine.tpu.core import Core, CoreVariables
from tfdist.engine.tpu.seating import Seating, places, seats_for
from tfdist.feeds.blocks import Block, Tensors
from tfdist.feeds.shapes import Padding
from tfdist.internals import graphs, keras_api, tf_api
from tfdist.machine import heartbeat

_HOST_ONLY = (tf.string, tf.float64, tf.complex128)
_HOST_OPERATIONS = (
    "EagerPyFunc",
    "PyFunc",
    "PyFuncStateless",
    "LookupTableFindV2",
    *DATA_DEPENDENT_SHAPES,
)


class TpuLoop:
    """Runs a step under `strategy.run`, with the same static shapes on every core."""

    padding: Padding | None = None
    metrics: RunningMetrics | None = None

    def __init__(self, prepared: PreparedStep) -> None:
        self.prepared, self._model = prepared, prepared.model_step.model
        self._strategy = self._model.distribute_strategy
        if refused := sorted(prepared.traits.operations.intersection(_HOST_OPERATIONS)):
            raise ValueError(
                f"Model {self._model.name!r} uses {' and '.join(refused)}, which a TPU cannot run. "
                "Move Python functions and look-ups into the input pipeline, with `.map`, and "
                "multiply by a mask in place of picking rows with it."
            )
        self._scratch: dict[int, tf.Variable] = {}
        self._traces: dict[Any, Any] = {}

    def bind(
        self, block: Block, plan: StepPlan, seed: int, position: int, long_calls: bool
    ) -> RunSteps:
        if not block.regular:
            raise ValueError(
                "The batches differ in shape, and a TPU would compile anew for each. Give all "
                "batches one size, all sequences one length and all groups one size."
            )
        cores, self._plan = self._strategy.num_replicas_in_sync, plan
        seating = Seating(seats_for(block.spans, cores), cores)
        keys = step_keys(seed, position, block.steps)
        with tf.device(HOST):
            inputs = tf.constant(keys + np.array([1, 0])), seating.stacked(block, keys)
        function = self.traced(seating, inputs)

        def run(first: int, last: int, factors: np.ndarray | None) -> Tensors:
            varying = call_inputs(block.steps, first, last, factors)
            with heartbeat.doing(heartbeat.Activity.OWN_WORK):
                outputs: Tensors = function(*varying, *inputs)
                self._wait_for(outputs)  # A call's time sets the next one's length.
            return outputs

        return run

    def compilations(self, outline: Block, plan: StepPlan, long_calls: bool) -> Iterator[Job]:
        return iter(())  # One program serves all cores.

    def traced(self, seating: Seating, inputs: Any) -> Any:
        specs = tf.nest.map_structure(
            lambda t: tf.TensorSpec([None, *t.shape[1:]], t.dtype), inputs
        )
        key = seating, tuple(tf.nest.flatten(specs))
        if key not in self._traces:
            leaves = inputs[1][0][0]["data"]
            rows = leaves[0].shape[1] if self.prepared.traits.needs_fixed_rows else None
            of_a_batch = tuple(tf.TensorSpec([rows, *t.shape[2:]], t.dtype) for t in leaves)
            self._step = self.prepared.step(of_a_batch, self._plan)
            function = tf.function(functools.partial(self._loop, seating), autograph=False)
            number, factors = tf.TensorSpec([], tf.int64), tf.TensorSpec([None, 2])
            self._traces[key] = function.get_concrete_function(number, number, factors, *specs)
        return self._traces[key]

    def distributed(self, seats: list[list[Any]], step: tf.Tensor | int) -> Any:
        """Each core's inputs of one step."""

        def own(context: tf.distribute.experimental.ValueContext) -> Any:
            inputs = [seat[context.replica_id_in_sync_group] for seat in seats]
            with tf.device(HOST):
                return tf.nest.map_structure(lambda stacked: tf.gather(stacked, step), inputs)

        return self._strategy.experimental_distribute_values_from_function(own)

    def _wait_for(self, predictions: Tensors) -> None:
        """Fetches something that the last step wrote, since `sync_devices` waits only for GPUs."""
        if predictions:
            np.asarray(predictions[0])
        elif tracker := keras_api.loss_tracker(self._model):
            total = keras_api.stored_variable(tracker.total)
            self._strategy.experimental_local_results(total)[0].numpy()

    def _loop(
        self,
        seating: Seating,
        first: tf.Tensor,
        last: tf.Tensor,
        factors: tf.Tensor,
        keys: tf.Tensor,
        seats: list[list[Any]],
    ) -> Tensors:
        first, last = tf.cast(first, tf.int32), tf.cast(last, tf.int32)
        on_core = tf.autograph.experimental.do_not_convert(
            lambda *inputs: self._on_core(seating, *inputs)
        )

        def one_step(step: tf.Tensor) -> Tensors:
            inputs = self.distributed(seats, step), tf.gather(keys, step), tf.gather(factors, step)
            cores = self._strategy.experimental_local_results(self._strategy.run(on_core, inputs))
            with tf.device(HOST):
                real = [
                    cores[core][seat]
                    for seat, core in places(seating.seats)
                    if seat < len(cores[0])
                ]
                real = real if self._step.returns_rows else real[:1]
                return [tf.concat(each, 0) for each in zip(*real, strict=True)]

        if self.prepared.options.mode != "predict":
            tf.while_loop(
                lambda step: step < last,
                lambda step: (one_step(step), [step + 1])[1],
                [first],
                parallel_iterations=1,
            )
            return []
        step_function = tf.function(one_step, autograph=False).get_concrete_function(first)
        dtypes = [output.dtype for output in step_function.structured_outputs]
        # A plain call would look for the cores' views of the variables, which may be gone by now.
        call = tf.autograph.experimental.do_not_convert(graphs.bound(step_function))
        stacked = tf.map_fn(
            call, tf.range(first, last), parallel_iterations=1, fn_output_signature=dtypes
        )
        return [tf.reshape(each, [-1, *each.shape[2:]]) for each in stacked]

    def _on_core(
        self, seating: Seating, seats: list[dict[str, Any]], key: tf.Tensor, factors: tf.Tensor
    ) -> list[Tensors]:
        """Returns each seat's predictions, if they are asked for."""
        core, model = Core(tf.distribute.get_replica_context(), seating), self._model
        # Keras would scale losses and all-reduce by itself if it saw the strategy.
        with tf_api.outside_strategy(), tf.device(core.devices[0]):
            variables = CoreVariables(model, self.prepared.variables, core, self._scratch)
            micro_batches = [MicroBatch(0, **seat) for seat in seats]
            with variables.counting_once():
                work = Work(variables, micro_batches, key, [tf.constant(seating.rows)], [factors])
                outputs = self._step(work)
            width = len(self._step.output_dtypes(True))
            return [list(each) for each in itertools.batched(outputs, width or 1)]


def check_for_tpu(model: keras.Model, mode: Mode, element_spec: Any) -> None:
    if refused := {spec.dtype.name for spec in present(element_spec) if spec.dtype in _HOST_ONLY}:
        raise TypeError(
            f"The data holds {' and '.join(sorted(refused))}, which a TPU cannot take. Turn it "
            "into ids or float32 in the input pipeline, with `.map`."
        )
    if model.run_eagerly:
        raise ValueError("run_eagerly=True does not work on a TPU. Debug on one_device('cpu').")
    if mode != "predict" and any(
        keras_api.overrides(model, m) for m in (f"{mode}_step", "compute_metrics")
    ):
        raise ValueError(
            f"Model {model.name!r} has its own {mode}_step or compute_metrics, whose logs tfdist "
            "cannot collect on a TPU. Override compute_loss instead, or use model.fit with "
            "Pipeline.for_keras."
        )
