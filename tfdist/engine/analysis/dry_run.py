"""A model's step, run on the CPU with made-up variables to see all that it computes.

It computes in float64, so that the least true difference between two runs stands out from rounding.
"""

from __future__ import annotations

import collections
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfdist.engine.analysis import effects, rules
from tfdist.engine.analysis.probe import fractions
from tfdist.engine.analysis.sizes import SHAPE_OPERATIONS
from tfdist.engine.compiler import replaying
from tfdist.engine.model_step import FACTORS, KEY, ModelStep
from tfdist.engine.variables import is_metric
from tfdist.feeds.blocks import Tensors
from tfdist.internals import graphs, operations, optimizer_api
from tfdist.internals.precision import in_float64

_HOST = "CPU:0"
_COMPARISONS = "Equal", "Greater", "GreaterEqual", "Less", "LessEqual", "NotEqual"
_PRIME = 8191


class Setting(NamedTuple):
    """What a dry run assumes of all that the data do not decide."""

    seed: int = 0  # Of the weights.
    draws: int = 0  # Random draws are all as high (1) or low (-1) as can be, or else follow places.
    gates: int = 0  # Comparisons of computed numbers are all true (1) or false (-1), or else real.
    scalars: float | None = None  # The value of each counter, flag and other single number.


class Results(NamedTuple):
    """What a dry run has computed."""

    predictions: list[np.ndarray]
    gradients: list[np.ndarray]
    written: list[np.ndarray]  # The values that it has left in variables.


class ActsOutsideError(Exception):
    """A step does more than compute, so it must not see made-up rows."""


class DryRun:
    """A step without its optimizer's update. Running it changes none of the model's variables."""

    @graphs.tracing()
    def __init__(self, step: ModelStep, specs: Sequence[tf.TensorSpec]) -> None:
        recorder, self._variables = _Recorder(), step.variables
        step = ModelStep(step.model, step.variables, step.mode, step.element_spec, recorder)

        def results(*tensors: tf.Tensor) -> Tensors:
            predictions = step(*tensors)
            self._predictions = len(predictions)
            return [*predictions, *recorder.gradients]

        with warnings.catch_warnings(action="ignore"):
            trace = graphs.traced(results, [KEY, FACTORS, *specs])
        members, inner = replaying.working_operations(trace), dict(_captures(trace))
        self._held = {id(handle): spec for handle, spec in graphs.captured_variables(trace)}
        changed = (t for each in members for t in operations.resources_of(each)[1])
        self._written = list(dict.fromkeys(inner.get(id(effects.source_of(t))) for t in changed))
        if any(map(effects.acts_outside, members)) or not self._held.keys() >= {*self._written}:
            raise ActsOutsideError
        weights = {
            at
            for at, outer in inner.items()
            if outer in self._held
            if self._held[outer].dtype.is_floating
        }

        def steered(draws: tf.Tensor, gates: tf.Tensor, *tensors: tf.Tensor) -> Tensors:
            values = replaying.captured_by(trace)
            values |= zip(map(id, replaying.arguments_of(trace)), tensors, strict=True)
            _replay(members, values, weights, draws, gates)
            return [values[id(each)] for each in trace.outputs]

        twin = graphs.traced(steered, [tf.TensorSpec([])] * 2 + [KEY, FACTORS, *specs])
        self._call, self._captured = in_float64(twin), twin.captured_inputs

    def __call__(self, setting: Setting, batch: Sequence[np.ndarray]) -> Results:
        with tf.device(_HOST):
            stand_ins = {
                id(handle): self._stand_in(handle, place, setting)
                for place, handle in enumerate(self._captured)
                if id(handle) in self._held
            }
            given = [float(setting.draws), float(setting.gates), np.zeros(2, np.int64), np.ones(2)]
            inputs = [*map(_widened, [*given, *batch])]
            inputs += [
                stand_ins[id(each)].handle if id(each) in stand_ins else _widened(each)
                for each in self._captured
            ]
            outputs = list(map(np.asarray, self._call(inputs) or ()))
            written = [np.asarray(stand_ins[each].numpy()) for each in self._written if each]
        return Results(outputs[: self._predictions], outputs[self._predictions :], written)

    def _stand_in(self, handle: tf.Tensor, place: int, setting: Setting) -> tf.Variable:
        """No weight is zero, since that would hide what it multiplies."""
        spec, owner = self._held[id(handle)], self._variables.owner(handle)
        dtype = np.float64 if spec.dtype.is_floating else spec.dtype.as_numpy_dtype
        shape = spec.shape.as_list() if spec.shape.is_fully_defined() else []
        if spec.dtype == tf.string:
            value = np.full(shape, b"", object)
        elif owner is not None and is_metric(owner):
            value = np.zeros(shape)
        elif not shape and setting.scalars is not None:
            value = np.array(setting.scalars)
        elif not spec.dtype.is_floating:
            value = np.ones(shape)
        else:
            # A kernel keeps the scale of its input. The rest is positive, as a variance must be.
            limit = math.sqrt(3 / max(math.prod(shape[:-1]), 1))
            low, high = (-limit, limit) if math.prod(shape[:-1]) > 1 else (0.1, 0.9)
            value = fractions(shape, setting.seed << 32 | place, low, high)
        return tf.Variable(value.astype(dtype), shape=spec.shape, trainable=False)


class _Recorder:
    """An updater that keeps the gradients, and applies none."""

    def __init__(self) -> None:
        self.gradients: Tensors = []

    def apply(
        self,
        optimizer: Any,
        gradients: Sequence[Any],
        weights: Sequence[keras.Variable],
        factors: tf.Tensor,
    ) -> None:
        rule = optimizer_api.unwrapped(optimizer).update_step
        for gradient, weight in zip(gradients, weights, strict=True):
            if isinstance(gradient, tf.IndexedSlices):
                values, rows, count = gradient.values, gradient.indices, weight.shape[0]
                # Adam squares the slices before it adds them.
                self.gradients += [
                    tf.math.unsorted_segment_sum(values, rows, count),
                    tf.reduce_sum(tf.square(values)),
                ]
                if not rule.__module__.startswith("keras."):  # It may be lazy about other rows.
                    ones = tf.ones_like(rows)
                    self.gradients.append(tf.math.unsorted_segment_max(ones, rows, count))
            elif gradient is not None:
                self.gradients.append(tf.convert_to_tensor(gradient))


def _captures(trace: Any) -> Iterator[tuple[int, int]]:
    """The id of each captured tensor inside the trace, with its id outside."""
    return ((id(inner), id(outer)) for outer, inner in trace.graph.captures)


def _replay(
    members: Sequence[tf.Operation],
    values: dict[int, tf.Tensor],
    weights: set[int],
    draws: tf.Tensor,
    gates: tf.Tensor,
) -> None:
    """Copies operations into the current graph, with what `Setting` says of draws and gates.

    Otherwise a threshold that made-up weights happen not to reach would hide what lies behind it.
    """
    computed, counts = set(weights), collections.Counter[str]()
    for operation in members:
        replaying.replay([operation], values)
        if not operation.outputs or operation.type in SHAPE_OPERATIONS:
            continue
        kind, place = operation.type, id(operation.outputs[0])
        inputs = [values.get(id(each)) for each in operation.inputs]
        counts[kind] += 1
        if kind in rules.RANDOM:
            values[place] = _drawn(kind, values[place], inputs, counts[kind], draws)
        elif not computed.isdisjoint(map(id, operation.inputs)):
            computed.update(map(id, operation.outputs))
            if kind in _COMPARISONS and "gradient" not in operation.name:
                values[place] = (values[place] | (gates > 0)) & (gates >= 0)
            elif kind in ("Relu", "Relu6"):
                values[place] += tf.cast(tf.abs(gates) / 8, values[place].dtype) * inputs[0]


def _drawn(
    kind: str, drawn: tf.Tensor, inputs: list[tf.Tensor], number: int, draws: tf.Tensor
) -> tf.Tensor:
    """A stand-in for random numbers. Each follows from its place, so padding moves none."""
    if drawn.shape.rank is None or "Full" in kind or not ("Uniform" in kind or "Normal" in kind):
        return drawn
    shape, places = tf.shape(drawn, tf.int64), tf.constant(number, tf.int64)
    for axis in range(drawn.shape.rank):
        places = (places[..., None] * 131 + tf.range(shape[axis]) + 977) ** 2 % _PRIME
    fraction = tf.clip_by_value(tf.cast(places, tf.float32) / _PRIME + draws, 1e-4, 1 - 1e-4)
    if "Normal" in kind:
        return tf.cast(4 * fraction - 2, drawn.dtype)
    if drawn.dtype.is_floating:
        return tf.cast(fraction, drawn.dtype)
    low, high = inputs[-2:]
    return low + tf.cast(fraction * tf.cast(high - low, tf.float32), drawn.dtype)


def _widened(value: Any) -> tf.Tensor:
    tensor = tf.convert_to_tensor(value)
    return tf.cast(tensor, tf.float64) if tensor.dtype.is_floating else tensor
