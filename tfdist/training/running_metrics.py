"""The model's metrics, which count on each replica apart."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdist.training.variables import ReplicaScope, ReplicaVariables


class RunningMetrics:
    def __init__(self, model: keras.Model, variables: ReplicaVariables) -> None:
        self._model, self._variables = model, variables
        self._state = list({id(v): v for v in model.metrics_variables}.values())
        self._read, self._clear = self._results, self._clear_others
        if not model.run_eagerly:
            self._read = tf.function(self._results, autograph=False).get_concrete_function()
            self._clear = tf.function(self._clear_others, autograph=False).get_concrete_function()

    def reset(self) -> None:
        # A metric may start from another value than zero. Only one replica must hold that.
        with ReplicaScope(self._variables, 0):
            self._model.reset_metrics()
        if self._variables.replicas.count > 1:
            self._clear()

    def logs(self) -> dict[str, Any]:
        return {name: as_python(value) for name, value in self._read().items()}

    def _clear_others(self) -> None:
        first_other = 1 if self._variables.replicas.workers.is_chief else 0
        for variable in self._state:
            for copy in self._variables.copies(variable)[first_other:]:
                copy.assign(tf.zeros(copy.shape, copy.dtype))

    def _results(self) -> dict[str, tf.Tensor]:
        replicas = self._variables.replicas
        totals = replicas.total(list(zip(*map(self._variables.copies, self._state), strict=True)))
        with keras.StatelessScope(list(zip(self._state, totals, strict=True))):
            return dict(self._model.get_metrics_result())


def as_python(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: as_python(item) for name, item in value.items()}
    array = np.asarray(value)
    return float(array) if array.ndim == 0 else array
