"""What a model computes, in a few numbers: its wiring and its loss, which no setting describes.

The training pass runs once on the CPU, on made-up rows and with made-up values for all variables.
So the numbers follow from the script alone, whatever the seed, the data and the devices.
"""

from __future__ import annotations

import contextlib
import functools
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdist.common.seeds import mix
from tfdist.data.examples import present, restructure
from tfdist.data.marks import environment, marks_of
from tfdist.engine.tracing import on_one_device
from tfdist.engine.variables import ReplicaVariables
from tfdist.internals import graphs, keras_api, optimizer_api
from tfdist.internals.graphs import nodes_of, tracing
from tfdist.internals.optimizer_api import every_optimizer, unwrapped

type Findings = dict[str, Any]

_HOST = "CPU:0"
_ROWS, _UNKNOWN_LENGTH = 3, 32
_PERIOD = 8191
_SCHEDULED_STEPS = (0, 3, 30, 300, 3_000, 30_000, 300_000)
_TOLERANCE, _COARSE_TOLERANCE = 5e-4, 5e-2
_NUDGE, _MARGIN = 1e-6, 30


class Probe:
    """A model's training pass, traced for one device. Running it changes no variable."""

    def __init__(
        self, model: keras.Model, variables: ReplicaVariables, element_spec: Any, batch_size: int
    ) -> None:
        self._model, self._variables, self._spec = model, variables, element_spec
        self._batch_size = batch_size

    @functools.cached_property
    def findings(self) -> Findings:
        """Plain values, for a checkpoint. It has no marks if the model refuses made-up rows."""
        return {"marks": self._run(0.0), "made_in": environment()}

    def differences(self, stored: Findings) -> list[str]:
        """The names of the results that are not as `stored`, by more than rounding explains."""
        if stored["made_in"] != environment():  # Another Keras may draw other masks for Dropout.
            return []
        own, theirs = self.findings["marks"], stored["marks"]
        tolerance = _COARSE_TOLERANCE if own and self._is_coarse else _TOLERANCE
        gaps = {name: _gap(own[name], theirs[name]) for name in own if name in theirs}
        suspects = [name for name, gap in gaps.items() if gap > tolerance]
        # A deep network magnifies rounding, and Python code may be random. A second run shows both.
        nudged = self._run(_NUDGE) if suspects else {}
        return [
            name
            for name in suspects
            if name in nudged and gaps[name] > _MARGIN * _gap(own[name], nudged[name])
        ]

    def _run(self, nudge: float) -> dict[str, np.ndarray]:
        with contextlib.suppress(Exception), keras_api.keeping_random_state(), tf.device(_HOST):
            trace, rows = self._traced
            stand_ins = self._stand_ins(trace, nudge)
            inputs = [
                _made_up(spec, rows, index, nudge) for index, spec in enumerate(present(self._spec))
            ]
            inputs += [stand_ins.get(id(t), t) for t in trace.captured_inputs]
            inputs = [each.handle if isinstance(each, tf.Variable) else each for each in inputs]
            results = {name: np.asarray(t) for name, t in graphs.flat(trace)(inputs).items()}
            return {
                name: marks_of([array[None]])[0]
                for name, array in results.items()
                if array.dtype == object or np.isfinite(array.astype(np.float32)).all()
            }
        return {}

    @functools.cached_property
    def _traced(self) -> tuple[Any, int]:
        if self._model.run_eagerly and keras_api.has_custom_step(self._model, "train"):
            raise NotImplementedError("Such a step makes its variables as it runs.")
        try:
            return self._trace(_ROWS), _ROWS
        except (TypeError, ValueError):  # The model may take only whole batches.
            return self._trace(self._batch_size), self._batch_size

    @tracing()
    def _trace(self, rows: int) -> Any:
        specs = [tf.TensorSpec(_shape(spec, rows), spec.dtype) for spec in present(self._spec)]
        with tf.device(None), warnings.catch_warnings(action="ignore"):
            return tf.function(self._pass, autograph=False).get_concrete_function(*specs)

    def _pass(self, *leaves: tf.Tensor) -> dict[str, tf.Tensor]:
        model, data = self._model, restructure(self._spec, leaves)
        with on_one_device(model, self._variables, tf.zeros([2], tf.int64), lambda *_: None):
            if keras_api.has_custom_step(model, "train"):
                results = {"logged values": model.train_step(data)}
            else:
                x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
                outputs = keras_api.call_model(model, x, training=True)
                loss = keras_api.compute_loss(model, x, y, outputs, weights, training=True)
                metrics = model.compute_metrics(x, y, outputs, weights)
                results = {"outputs": outputs, "loss": loss, "metrics": metrics}
            results["learning-rate schedule"] = list(self._scheduled_rates())
        return {
            f"{name}/{index}": tf.convert_to_tensor(leaf)
            for name, result in results.items()
            for index, leaf in enumerate(present(result))
            if not isinstance(leaf, tf.RaggedTensor | tf.SparseTensor)
        }

    def _scheduled_rates(self) -> Iterator[tf.Tensor]:
        for optimizer in every_optimizer(self._model).values():
            source = optimizer_api.learning_rate_source(unwrapped(optimizer))
            if isinstance(source, keras.optimizers.schedules.LearningRateSchedule):
                yield from (source(tf.constant(step, tf.int64)) * 1e6 for step in _SCHEDULED_STEPS)

    def _stand_ins(self, trace: Any, nudge: float) -> dict[int, tf.Variable]:
        """A new variable for each that `trace` has captured, by the id of that one's handle."""
        model, copies = self._model, self._variables.copies
        places = {id(copies(each)[0].handle): place for place, each in enumerate(model.variables)}
        metrics = {id(copies(each)[0].handle) for each in model.metrics_variables}
        stand_ins = {}
        for order, (handle, spec) in enumerate(graphs.captured_variables(trace)):
            value = _weights(spec, places.get(id(handle), len(places) + order), nudge)
            stand_ins[id(handle)] = tf.Variable(value * 0 if id(handle) in metrics else value)
        return stand_ins

    @property
    def _is_coarse(self) -> bool:
        """Whether it computes with few bits, or with kernels that only a GPU has."""
        halves = {tf.float16.as_datatype_enum, tf.bfloat16.as_datatype_enum}
        return any(
            node.op.startswith("Cudnn") or (node.op == "Cast" and node.attr["DstT"].type in halves)
            for node in nodes_of(self._traced[0].graph)
        )


def _gap(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.abs(first - second).max())


def _shape(spec: tf.TensorSpec, rows: int) -> list[int]:
    return [rows, *(_UNKNOWN_LENGTH if size is None else size for size in spec.shape[1:])]


def _made_up(spec: tf.TensorSpec, rows: int, number: int, nudge: float) -> tf.Tensor:
    """Fractions, or the ids 0 and 1, which nearly every model and loss takes."""
    shape = _shape(spec, rows)
    if spec.dtype == tf.string:
        return tf.fill(shape, "the first and the last")
    values = fractions(shape, ~number, 0.05, 0.95, nudge)
    return tf.cast(values if spec.dtype.is_floating else values > 0.3, spec.dtype)


def _weights(spec: tf.TensorSpec, number: int, nudge: float) -> np.ndarray:
    """A kernel keeps the scale of its input. The rest is positive, as a variance must be."""
    shape, dtype = spec.shape.as_list(), spec.dtype.as_numpy_dtype
    if not spec.dtype.is_floating:
        return np.full(shape, b"" if spec.dtype == tf.string else 1, dtype)
    limit = math.sqrt(3 / max(math.prod(shape[:-1]), 1))
    low, high = (-limit, limit) if math.prod(shape[:-1]) > 1 else (0.1, 0.9)
    return fractions(shape, number, low, high, nudge).astype(dtype, copy=False)


def fractions(
    shape: Sequence[int], number: int, low: float, high: float, nudge: float = 0
) -> np.ndarray:
    """Evenly spread values that follow from `number`. A `nudge` moves each a little."""
    places = np.arange(min(math.prod(shape), _PERIOD))
    values = low + (high - low) * (mix(number % 2**63, places) / 2.0**64)
    return np.resize((values * (1 + nudge * np.cos(places))).astype(np.float32), shape)
