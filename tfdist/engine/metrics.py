"""The model's metrics. Steps count each whole batch on the first replica of each worker."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdist.engine.variables import ReplicaScope, ReplicaVariables
from tfdist.internals import graphs, keras_api


class RunningMetrics:
    """Resets, reads, saves and restores a model's metrics over all replicas."""

    def __init__(self, model: keras.Model, variables: ReplicaVariables) -> None:
        self._model, self._variables = model, variables
        self._state = list({id(v): v for v in model.metrics_variables}.values())
        self._read: Callable[[], Any] = self.results
        self._reset, self._clear = self._reset_first, self._clear_others
        self._names: list[str] = []  # Of the results, in order.
        # Whether they are Keras's own, and give only numbers. A user's may reset Python values too.
        self.are_plain = not model.run_eagerly and _are_keras_own(model)
        if self.are_plain:
            self._reset = graphs.bound(graphs.traced(self._reset_first, []))
        if not model.run_eagerly:
            self._read = graphs.bound(graphs.traced(self.results, []))
            self._clear = graphs.bound(graphs.traced(self._clear_others, []))

    def reset(self) -> None:
        self._reset()
        if self._variables.replicas.count > 1:
            self._clear()

    def logs(self, scalars: tf.Tensor | None = None) -> dict[str, Any]:
        """`scalars` are what `results` has just given, for metrics that `are_plain`."""
        others: dict[str, Any] = {}
        if scalars is None:
            scalars, others = self._read()
        numbers = iter(np.asarray(scalars).tolist())
        if not others:
            return dict(zip(self._names, numbers, strict=True))
        return as_python(
            {name: others[name] if name in others else next(numbers) for name in self._names}
        )

    def place_of_loss(self) -> list[int]:
        """Which of a replica's `values` make up the loss."""
        tracker = keras_api.loss_tracker(self._model)
        own = set(map(id, tracker.variables if tracker else ()))
        return [index for index, variable in enumerate(self._state) if id(variable) in own]

    def values(self) -> list[list[np.ndarray]]:
        """The state of each replica here."""
        copies = zip(*map(self._variables.copies, self._state), strict=True)
        return [[np.asarray(copy.numpy()) for copy in each] for each in copies]

    def assign(self, values: list[list[np.ndarray]]) -> None:
        """After a reset, restores what `values` gave on any number of replicas."""
        for variable, *parts in zip(self._state, *values, strict=True):
            self._variables.copies(variable)[0].assign(np.sum(parts, axis=0, dtype=parts[0].dtype))

    def _reset_first(self) -> None:
        # A metric may start from another value than zero. Only one replica must hold that.
        with ReplicaScope(self._variables, 0):
            self._model.reset_metrics()

    def _clear_others(self) -> None:
        for variable in self._state:
            for copy in self._variables.copies(variable)[1:]:
                copy.assign(tf.zeros(copy.shape, copy.dtype))

    def results(self) -> tuple[tf.Tensor, dict[str, Any]]:
        """Plain numbers come as one tensor, since each fetch from a GPU takes a while."""
        replicas = self._variables.replicas
        own = list(zip(*map(self._variables.copies, self._state), strict=True))
        if not replicas.workers.is_chief:  # A callback on the chief alone may have reset some.
            own = [tuple(map(tf.zeros_like, own[0]))] if own else []
        totals = replicas.total(own)
        with keras.StatelessScope(list(zip(self._state, totals, strict=True))):
            results = dict(self._model.get_metrics_result())
        self._names = list(results)
        scalars = {name: each for name, each in results.items() if _is_scalar(each)}
        self.are_plain &= len(scalars) == len(results)
        with tf.device(replicas.data_device(0)):
            stacked = tf.stack(list(scalars.values()))
        return stacked, {name: each for name, each in results.items() if name not in scalars}


def _is_scalar(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and value.shape.rank == 0 and value.dtype == tf.float32


def _are_keras_own(model: keras.Model) -> bool:
    metrics = [*model.metrics, *keras_api.compiled_metrics(model)]
    methods = [model.reset_metrics, model.get_metrics_result]
    methods += [method for each in metrics for method in (each.reset_state, each.result)]
    return all(each.__module__.startswith("keras.") for each in methods)


def as_python(logs: Mapping[str, Any]) -> dict[str, Any]:
    """Like Keras, it brings the entries of nested logs to the top."""
    flat: dict[str, Any] = {}
    for name, value in logs.items():
        if isinstance(value, Mapping):
            flat |= as_python(value)
        else:
            array = np.asarray(value)
            flat[name] = float(array) if array.ndim == 0 and array.dtype != object else array
    return flat
