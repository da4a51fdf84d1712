"""A model's step as a function of flat tensors, which can be traced or run eagerly."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfdist.data.composite_outputs import as_rows, from_rows
from tfdist.data.examples import present, restructure
from tfdist.engine.analysis.facts import Mode
from tfdist.engine.tracing import on_one_device, shadowed
from tfdist.engine.update.updater import Updater
from tfdist.engine.variables import ReplicaVariables
from tfdist.feeds.blocks import Tensors, from_transit
from tfdist.internals import graphs, keras_api

KEY, FACTORS = tf.TensorSpec([2], tf.int64), tf.TensorSpec([2])


@dataclasses.dataclass
class ModelStep:
    """Calls `train_step`, `test_step` or `predict_step` on a whole batch, as Keras would."""

    model: keras.Model
    variables: ReplicaVariables
    mode: Mode
    element_spec: Any
    updater: Updater
    _outputs: Any = None  # The structure of what it returns.
    _composites: dict[int, tf.TypeSpec] = dataclasses.field(default_factory=dict)  # By place.
    _logs: dict[int, tf.Variable] = dataclasses.field(default_factory=dict)

    def __call__(self, key: tf.Tensor, factors: tf.Tensor, *leaves: tf.Tensor) -> Tensors:
        """Returns the predictions, if any. It leaves its logs in variables."""
        apply = functools.partial(self.updater.apply, factors=factors)
        with on_one_device(self.model, self.variables, key, apply), contextlib.ExitStack() as stack:
            for tracker in keras_api.output_loss_trackers(self.model):
                by_rows = functools.partial(_count_by_rows, tracker.update_state, leaves[0])
                stack.enter_context(shadowed(tracker, {"update_state": by_rows}))
            step = getattr(self.model, f"{self.mode}_step")
            returned = step(from_transit(self.element_spec, leaves))
        if self.mode != "predict" and not self.has_own_logs:
            return []
        self._outputs = tf.nest.map_structure(lambda leaf: None if leaf is None else 0, returned)
        if self.mode == "predict":
            return [self._collectable(*each) for each in enumerate(present(returned))]
        for place, output in enumerate(map(tf.convert_to_tensor, present(returned))):
            value = output if output.dtype == tf.string else tf.cast(output, tf.float32)
            if place not in self._logs:
                self._logs[place] = self.variables.scratch(value)
            self._logs[place].assign(value)
        return []

    def trace(self, specs: Sequence[tf.TensorSpec], for_xla: bool = False) -> Any:
        def step(*tensors: tf.Tensor) -> Tensors:
            with graphs.as_if_under_xla() if for_xla else contextlib.nullcontext():
                return self(*tensors)

        return graphs.traced(step, [KEY, FACTORS, *specs], inlined=False)

    @property
    def has_own_logs(self) -> bool:
        """Whether the step may return anything else than the model's metrics."""
        methods = f"{self.mode}_step", "compute_metrics"
        return any(keras_api.overrides(self.model, method) for method in methods)

    def logs(self) -> Mapping[str, Any] | None:
        """What the latest step returned on the chief, unless that is just the model's metrics."""
        if not self.has_own_logs:
            return None
        workers = self.variables.replicas.workers
        values = workers.broadcast([each.numpy() for each in self._logs.values()])
        return restructure(self._outputs, values) or {}

    def structured(self, outputs: list[Any]) -> Any:
        specs = self._composites
        return restructure(
            self._outputs,
            (
                from_rows(each, specs[at]) if at in specs else each
                for at, each in enumerate(outputs)
            ),
        )

    def _collectable(self, place: int, output: Any) -> tf.Tensor:
        if isinstance(output, tf.RaggedTensor | tf.SparseTensor):
            spec = self._composites[place] = tf.type_spec_from_value(output)
            if isinstance(output, tf.RaggedTensor) and None in spec.shape[1 + spec.ragged_rank :]:
                raise ValueError(
                    f"The model returns a ragged tensor of shape {spec.shape}, whose items have no "
                    "known shape. Make those axes ragged too, or set their lengths."
                )
            return as_rows(output)
        output = tf.convert_to_tensor(output)
        return output[None] if output.shape.rank == 0 else output


@tf.autograph.experimental.do_not_convert
def _count_by_rows(update: Any, rows: tf.Tensor, values: Any, sample_weight: Any = None) -> None:
    """Keras weights each output's loss by its rows only where a trace knows their number."""
    update(values, tf.shape(rows)[0] if sample_weight is None else sample_weight)
