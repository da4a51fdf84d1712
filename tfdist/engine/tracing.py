"""Runs a model's own step as one device would, on the variables of the first replica."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfdist.common.references import referenced_by
from tfdist.engine.variables import ReplicaScope, ReplicaVariables
from tfdist.internals import keras_api, optimizer_api

# Name scopes, by which the analysis knows these parts of a trace.
UPDATE_SCOPE, MICRO_BATCH_SCOPE = "tfdist_update", "tfdist_micro_batch_"
NO_XLA_SCOPE = "tfdist_without_xla"

type Apply = Callable[[Any, Sequence[Any], Sequence[keras.Variable]], None]

_scope_numbers = itertools.count()


def in_update(operation: tf.Operation) -> bool:
    return UPDATE_SCOPE in operation.name


def scope_of(operation: tf.Operation) -> str:
    """The name of the micro-batch scope that an operation or its gradient is in, if any."""
    found = re.findall(MICRO_BATCH_SCOPE + r"\d+", operation.name)
    return found[-1] if found else ""


def per_micro_batch[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Makes `function` take each micro-batch for the whole batch."""
    return _in_scope(lambda: f"{MICRO_BATCH_SCOPE}{next(_scope_numbers)}", function)


def _in_scope[**P, T](name: Callable[[], str], function: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function)
    def scoped(*arguments: P.args, **options: P.kwargs) -> T:
        with tf.name_scope(name()):
            return function(*arguments, **options)

    return scoped


@contextlib.contextmanager
def on_one_device(
    model: keras.Model, variables: ReplicaVariables, key: tf.Tensor, apply: Apply
) -> Iterator[None]:
    """Inside this, `model` knows of no strategy, and its optimizers hand gradients to `apply`."""
    layers = keras_api.all_layers(model)
    with contextlib.ExitStack() as stack:
        for layer in layers:
            # A `tf.function` would reuse an earlier trace, with the variables and seeds of then.
            stack.enter_context(shadowed(layer, keras_api.undecorated_methods(layer)))
            if isinstance(layer, keras.layers.BatchNormalization) and not layer.synchronized:
                stack.enter_context(shadowed(layer, {"call": per_micro_batch(layer.call)}))
            if layer is not model and _forbids_xla(layer):
                stack.enter_context(
                    shadowed(layer, {"call": _in_scope(lambda: NO_XLA_SCOPE, layer.call)})
                )
            if isinstance(layer, keras.Model):
                stack.enter_context(shadowed(layer, keras_api.WITHOUT_STRATEGY))
        for optimizer in optimizers_in_use(model):
            handed_on = functools.partial(_hand_on, variables, apply, optimizer)
            stack.enter_context(shadowed(optimizer, {"apply": handed_on}))
        stack.enter_context(ReplicaScope(variables, 0, key))
        yield


def _forbids_xla(layer: keras.Layer) -> bool:
    return not (layer.supports_jit or keras_api.refuses_xla_for_one_operation(layer))


def optimizers_in_use(model: keras.Model) -> list[Any]:
    named = (each for each in referenced_by(model.train_step) if isinstance(each, keras.Optimizer))
    return list(
        {id(o): o for o in (*optimizer_api.every_optimizer(model).values(), *named)}.values()
    )


@tf.autograph.experimental.do_not_convert
def _hand_on(
    variables: ReplicaVariables,
    apply: Apply,
    optimizer: Any,
    grads: Sequence[Any],
    trainable_variables: Sequence[keras.Variable] | None = None,
) -> None:
    weights = (
        optimizer_api.weights_of(optimizer) if trainable_variables is None else trainable_variables
    )
    if not optimizer.built:
        with variables.creating():
            optimizer_api.build_in_scope(optimizer, weights)
    with tf.name_scope(UPDATE_SCOPE):
        apply(optimizer, list(grads), list(weights))


@contextlib.contextmanager
def shadowed(owner: object, attributes: dict[str, Any]) -> Iterator[None]:
    """Gives one object other attributes for a while, past the tracking that Keras does."""
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)
