"""Passes on to all workers what a callback has assigned on one of them."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from tfdist.engine.update.state import ShardedState
from tfdist.internals import keras_api
from tfdist.strategies.workers import Workers


class WeightSharing:
    """Notices on each worker which variables have changed between two steps.

    Comparing the workers with each other would not do: it does not tell whose value is the new one,
    and GPUs of one cluster drift apart by rounding.
    """

    def __init__(
        self, workers: Workers, variables: Sequence[tf.Variable], shards: ShardedState
    ) -> None:
        self._workers, self._variables = workers, [v for v in variables if _is_shared(v)]
        self._shards, self._before = shards, np.zeros(0)

    def mark(self) -> None:
        """Notes the variables' values as steps have left them."""
        self._before, self._shards.on_whole = self._sums(), self._mark_only

    def _mark_only(self, variables: Sequence[keras.Variable]) -> None:
        """A sharded variable is empty. It is whole again before a callback can change it."""
        stored = {id(keras_api.stored_variable(each)) for each in variables}
        chosen = [id(each) in stored for each in self._variables]
        self._before[chosen] = self._sums()[chosen]

    def share(self) -> None:
        """Sends out what has changed since `mark`. All workers call it, and the first one wins."""
        workers, now = self._workers, self._sums()
        changed = ~_same(now, self._before)
        if not workers.sum([bool(changed.any())])[0]:
            return
        self._shards.make_whole()
        now = self._sums()
        reports = [workers.broadcast([changed, now], rank) for rank in range(workers.count)]
        changers, sums = (np.stack(each) for each in zip(*reports, strict=True))
        for index in np.flatnonzero(changers.any(axis=0) & ~_same(sums, sums[0]).all(axis=0)):
            variable, sender = self._variables[index], int(changers[:, index].argmax())
            variable.assign(workers.broadcast([variable.numpy()], sender)[0])
        self.mark()

    def _sums(self) -> np.ndarray:
        return np.array(self._traced()) if self._variables else np.zeros((0, 2))

    @functools.cached_property
    def _traced(self) -> tf.types.experimental.Callable:
        def sums() -> tf.Tensor:
            values = [tf.cast(variable.read_value(), tf.float32) for variable in self._variables]
            return tf.stack([[tf.reduce_sum(each), tf.nn.l2_loss(each)] for each in values])

        return tf.function(sums, autograph=False).get_concrete_function()


def _is_shared(variable: tf.Variable) -> bool:
    counts_apart = variable.synchronization == tf.VariableSynchronization.ON_READ
    return not (counts_apart or variable.dtype == tf.string or keras_api.is_seed_state(variable))


def _same(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.asarray(np.isclose(first, second, 0, 0, equal_nan=True).all(axis=-1))
