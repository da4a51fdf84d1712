"""Finds a model's optimizers, reads them, and runs them apart from their strategy."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfdist.common.references import shallow_copy
from tfdist.internals.keras_api import all_layers, own_attributes

_MOST_ITEMS = 256  # A longer container is data, such as a vocabulary.


def optimizers_of(model: keras.Model) -> dict[str, keras.optimizers.Optimizer]:
    return {k: v for k, v in vars(model).items() if isinstance(v, keras.optimizers.Optimizer)}


def every_optimizer(model: keras.Model) -> dict[str, keras.optimizers.Optimizer]:
    """Those of `optimizers_of`, and those that its layers, lists and dicts hold, by their paths."""
    found: dict[int, tuple[str, keras.optimizers.Optimizer]] = {}

    def visit(path: str, value: Any) -> None:
        if isinstance(value, keras.optimizers.Optimizer):
            found.setdefault(id(value), (path, value))
        elif isinstance(value, dict | list | tuple) and len(value) <= _MOST_ITEMS:
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                visit(f"{path}[{key!r}]", item)

    direct = optimizers_of(model)
    for name, optimizer in direct.items():
        visit(name, optimizer)
    for index, layer in enumerate(all_layers(model)):
        for name, value in own_attributes(layer).items():
            visit(f"{name} of layer {index}", value)
    return direct | dict(found.values())


def unwrapped(optimizer: Any) -> Any:
    """The optimizer inside a `LossScaleOptimizer`, or else `optimizer` itself."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def current_rate(optimizer: Any) -> float:
    # A mirrored variable does not convert to a float by itself.
    return float(tf.convert_to_tensor(optimizer.learning_rate))


def learning_rate_source(optimizer: Any) -> object:
    """The variable, schedule or function from which an optimizer takes its rate."""
    return unwrapped(optimizer)._learning_rate


def weights_of(optimizer: Any) -> list[keras.Variable]:
    """Those that it was built for."""
    return list(getattr(unwrapped(optimizer), "_trainable_variables", ()))


def build_in_scope(optimizer: Any, weights: Sequence[keras.Variable]) -> None:
    """Builds it for the open strategy, also if a callback has made it outside of that."""
    inner = unwrapped(optimizer)
    for each in (optimizer, inner, *getattr(inner, "_inner_optimizers", ())):
        vars(each)["_distribution_strategy"] = tf.distribute.get_strategy()
    optimizer.build(list(weights))


def local_optimizer(optimizer: Any, rate_factor: Any, settings: Mapping[str, float]) -> Any:
    """A view of `optimizer` that shares its state and rules, but knows of no strategy.

    So it applies gradients as they are, where the original would all-reduce them again. Its
    learning rate is multiplied by `rate_factor`, and `settings` replace the attributes they name.
    """
    changes: dict[str, Any]
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        changes = {
            "inner_optimizer": local_optimizer(optimizer.inner_optimizer, rate_factor, settings)
        }
    elif isinstance(optimizer, keras.optimizers.MultiOptimizer):
        inner = [local_optimizer(each, rate_factor, {}) for each in optimizer._inner_optimizers]
        changes = {"_inner_optimizers": inner}
    else:
        rate = _scaled_rate(optimizer, rate_factor)
        changes = {**settings, "_learning_rate": lambda: rate}
    local = shallow_copy(optimizer, _distribution_strategy=tf.distribute.get_strategy(), **changes)
    vars(local).pop("apply", None)  # By which a trace hears of the original's gradients.
    return local


@contextlib.contextmanager
def adjusted(optimizer: Any, rate_factor: Any, settings: Mapping[str, float]) -> Iterator[None]:
    """Like `local_optimizer`, for Keras code that takes the optimizer from the model."""
    own = vars(inner := unwrapped(optimizer))
    before = {name: own[name] for name in ("_learning_rate", *settings)}
    untouched = shallow_copy(inner)
    own.update(settings, _learning_rate=lambda: _scaled_rate(untouched, rate_factor))
    try:
        yield
    finally:
        own.update(before)


def _scaled_rate(optimizer: Any, factor: Any) -> tf.Tensor:
    tuned = tf.convert_to_tensor(optimizer.learning_rate)
    return tuned * tf.cast(factor, tuned.dtype)
