"""Makes `tf.random` in a trace draw from generators that follow a seed.

TensorFlow's own operations keep their state inside their kernels, where no checkpoint reaches it,
and under XLA they ignore every seed.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Callable
from typing import Protocol

import tensorflow as tf
from tensorflow.python.eager import context

from tfdist.internals import graphs

_ANONYMOUS = context.anonymous_name()  # A variable of this name is new in each run.


class SeedSource(Protocol):
    """Gives a new seed for each draw, as `keras.random.SeedGenerator` does."""

    def next(self) -> tf.Tensor: ...


class SeedCounter:
    """Seeds that follow from one. Each run of the graph counts for itself, in loops too."""

    def __init__(self, seed: tf.Tensor) -> None:
        self._seed = tf.cast(seed, tf.int64)
        self._count = tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[], shared_name=_ANONYMOUS)
        tf.raw_ops.AssignVariableOp(resource=self._count, value=tf.constant(0, tf.int64))

    def next(self) -> tf.Tensor:
        tf.raw_ops.AssignAddVariableOp(resource=self._count, value=tf.constant(1, tf.int64))
        count = tf.raw_ops.ReadVariableOp(resource=self._count, dtype=tf.int64)
        return tf.random.fold_in(self._seed, tf.reshape(count, []), "philox")


def _shuffled(values: tf.Tensor, seed: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tf.gather(values, tf.argsort(tf.random.stateless_uniform(tf.shape(values)[:1], seed)))


def _uniform_integers(
    shape: tf.Tensor, low: tf.Tensor, high: tf.Tensor, seed: tf.Tensor, dtype: tf.DType
) -> tf.Tensor:
    return tf.random.stateless_uniform(shape, seed, low, high, dtype)


def _gamma(shape: tf.Tensor, alpha: tf.Tensor, seed: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tf.random.stateless_gamma(_for_each(shape, alpha), seed, alpha, dtype=dtype)


def _poisson(shape: tf.Tensor, rate: tf.Tensor, seed: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tf.random.stateless_poisson(_for_each(shape, rate), seed, rate, dtype)


def _for_each(shape: tf.Tensor, parameters: tf.Tensor) -> tf.Tensor:
    return tf.concat([shape, tf.shape(parameters, shape.dtype)], 0)


# Each takes the inputs of the operation that it replaces, and then a seed and a dtype.
_STATELESS: dict[str, Callable[..., tf.Tensor]] = {
    "RandomUniform": tf.random.stateless_uniform,
    "RandomUniformInt": _uniform_integers,
    "RandomStandardNormal": tf.random.stateless_normal,
    "TruncatedNormal": tf.random.stateless_truncated_normal,
    "Multinomial": tf.random.stateless_categorical,
    "RandomGamma": _gamma,
    "RandomPoissonV2": _poisson,
    "RandomShuffle": _shuffled,
}


def drawing_from(
    generator_for: Callable[[int, int | None], SeedSource],
) -> contextlib.AbstractContextManager[None]:
    """While tracing, the nth use of `tf.random` draws from `generator_for(n, its own seed)`."""
    numbers = itertools.count()
    outermost = tf.compat.v1.get_default_graph()
    automatic = collections.Counter({outermost: graphs.automatic_seeds(outermost)})

    def replace(operation: tf.Operation) -> tf.Tensor | None:
        if operation.type not in _STATELESS:
            return None
        graph, (original,) = operation.graph, operation.outputs
        before, automatic[graph] = automatic[graph], graphs.automatic_seeds(graph)
        seeds = operation.get_attr("seed"), operation.get_attr("seed2")
        has_own_seed = any(seeds) and automatic[graph] == before
        seed = generator_for(next(numbers), seeds[1] if has_own_seed else None).next()
        drawn = _STATELESS[operation.type](*operation.inputs, seed=seed, dtype=original.dtype)
        drawn.set_shape(original.shape)
        graphs.retire(operation)
        return drawn

    return graphs.replacing_outputs(replace)
