"""Runs a model's own method, such as `fit`, and lets its `super()` call reach tfdist."""

from __future__ import annotations

import contextlib
import functools
import inspect
import traceback
from collections.abc import Callable, Iterator
from typing import Any, cast

import keras

from tfdist.training import hub

_OWN_ARGUMENTS = "micro_batch_size", "seed"


def through_own_method[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Makes `function(model, ...)` go by way of the model's method of that name, if it has one."""
    name = function.__name__

    @functools.wraps(function)
    def call(model: keras.Model, *arguments: Any, **options: Any) -> T:
        if not is_waiting(model, name):
            with _as_class(model, vars(type(model)).get("_tfdist_original", type(model))):
                return cast(Callable[..., T], function)(model, *arguments, **options)
        own = {key: options.pop(key) for key in _OWN_ARGUMENTS if key in options}
        base: Callable[..., T] = call
        parent = keras.Model
        if (task := hub.task_class(model)) and hub.has_pipeline(*arguments, *options.values()):
            base, parent = call_on_preprocessed, task  # KerasHub's own methods take no Pipeline.
        method = functools.partialmethod(base, **own)
        result: T = run_own(model, name, method, arguments, options, parent)
        return result

    def call_on_preprocessed(model: keras.Model, *arguments: Any, **options: Any) -> T:
        given = inspect.signature(function).bind(model, *arguments, **options).arguments
        with _as_class(model, vars(type(model))["_tfdist_original"]):
            return cast(Callable[..., T], function)(**hub.preprocessed(given))

    return cast(Callable[P, T], call)


def is_waiting(model: Any, name: str) -> bool:
    """Whether the model's class has its own method, and that is not what has called tfdist."""
    if not isinstance(model, keras.Model):
        return False
    if getattr(type(model), name) is getattr(keras.Model, name):
        return False
    return not any(
        frame.f_code.co_name == name
        and not frame.f_globals["__name__"].startswith("tfdist.")
        and any(each is model for each in frame.f_locals.values())
        for frame, _ in traceback.walk_stack(None)
    )


def run_own(
    model: keras.Model,
    name: str,
    base: Any,
    arguments: tuple[Any, ...],
    options: dict[str, Any],
    parent: type = keras.Model,
) -> Any:
    """Calls the model's own method, with `base` as the one that it inherits from `parent`."""
    own = type(model)
    between = type("Model", (parent,), {name: base})
    original = vars(own).get("_tfdist_original", own)
    members = {"__module__": own.__module__, "_tfdist_original": original}
    with _as_class(model, type(own.__name__, (original, between), members)):
        return getattr(type(model), name)(model, *arguments, **options)


@contextlib.contextmanager
def _as_class(model: Any, kind: type) -> Iterator[None]:
    before = type(model)
    if kind is not before:
        object.__setattr__(model, "__class__", kind)
    try:
        yield
    finally:
        if kind is not before:
            object.__setattr__(model, "__class__", before)
