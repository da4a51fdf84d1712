"""The private parts of Keras's models, losses, metrics and callbacks that tfdist needs."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import random
import traceback
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.backend.common import global_state, variables
from keras.src.backend.tensorflow import rnn
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.ops import summary_ops_v2

from tfdist.common.references import shallow_copy

# What Keras attaches to a tensor: its mask, and the logits that its activation came from.
MASK, LOGITS = "_keras_mask", "_keras_logits"
WITHOUT_STRATEGY = {
    "_distribute_strategy": None
}  # A model's attributes, to make it forget its own.


@contextlib.contextmanager
def outside_keras_scope() -> Iterator[None]:
    """Suspends any `keras.StatelessScope` that is open."""
    scope = global_state.get_global_attribute("stateless_scope")
    global_state.set_global_attribute("stateless_scope", None)
    try:
        yield
    finally:
        global_state.set_global_attribute("stateless_scope", scope)


def in_keras_scope() -> bool:
    return global_state.get_global_attribute("stateless_scope") is not None


@contextlib.contextmanager
def keeping_random_state() -> Iterator[None]:
    """Takes back the draws from the global generators of Python, NumPy and Keras."""
    python, numpy = random.getstate(), np.random.get_state()
    kept = global_state.get_global_attribute("global_seed_generator")
    global_state.set_global_attribute("global_seed_generator", None)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        global_state.set_global_attribute("global_seed_generator", kept)


def stored_variable(variable: keras.Variable) -> tf.Variable:
    """The TensorFlow variable behind a Keras one, whatever Keras scopes are open."""
    return variable._value


def watch(variable: keras.Variable, before_use: Callable[[], None] | None) -> None:
    """Has `before_use` called whenever anything asks for this variable's value, or ends that."""
    if before_use:
        vars(variable)["_before_use"], variable.__class__ = before_use, _watched(variable.__class__)
    elif vars(variable).pop("_before_use", None):
        variable.__class__ = type(variable).__base__


@functools.cache
def _watched(plain: type) -> type:
    def value(variable: Any) -> tf.Variable:
        variable._before_use()
        return vars(variable)["_value"]

    return type(plain.__name__, (plain,), {"_value": property(value)})


def variable_strategy(variable: keras.Variable) -> tf.distribute.Strategy | None:
    return stored_variable(variable)._distribute_strategy


def overrides(model: keras.Model, method: str) -> bool:
    return getattr(getattr(model, method), "__func__", None) is not getattr(keras.Model, method)


def has_custom_step(model: keras.Model, mode: str) -> bool:
    return mode != "predict" and overrides(model, f"{mode}_step")


def undecorated_methods(layer: keras.Layer) -> dict[str, Any]:
    """The layer's methods that are `tf.function`s, as Python code that AutoGraph converts."""
    owners = [each for each in type(layer).__mro__ if not each.__module__.startswith("keras.")]
    convert = autograph.convert(True, conversion_ctx=ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED))
    found: dict[str, Any] = {}
    for owner in (*reversed(owners), layer):
        for name, value in vars(owner).items():
            found.pop(name, None)
            if isinstance(value, tf.types.experimental.PolymorphicFunction):
                python = value.python_function
                converted = convert(python) if value._autograph else python
                found[name] = converted if owner is layer else types.MethodType(converted, layer)
    return found


def initialize_variables() -> None:
    """Gives their values to the variables that were made inside a `keras.StatelessScope`."""
    variables.initialize_all_variables()


def summary_writer() -> object:
    """The writer that `tf.summary` uses now, which a trace keeps."""
    return summary_ops_v2._summary_state.writer


def refuses_xla_for_one_operation(layer: keras.Layer) -> bool:
    """Whether Keras itself has cleared `supports_jit`, for an operation that a trace shows."""
    kind, layers = type(layer), keras.layers
    if kind in (layers.LSTM, layers.GRU):
        cell, reset_after = layer.cell, getattr(layer.cell, "reset_after", None)
        settings = cell.activation, cell.recurrent_activation, layer.unroll, cell.use_bias
        return bool(layer.use_cudnn and rnn.cudnn_ok(*settings, reset_after))
    warps = layers.RandomRotation, layers.RandomShear, layers.RandomTranslation, layers.RandomZoom
    return kind in warps or (kind is layers.IntegerLookup and layer.output_mode == "int")


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    return list(model._flatten_layers())


def own_attributes(layer: keras.Layer) -> dict[str, Any]:
    """Its attributes, less the tables in which TensorFlow lists them again."""
    return {name: value for name, value in vars(layer).items() if not name.startswith("_self_")}


def seed_generators(model: keras.Model) -> list[keras.random.SeedGenerator]:
    return [generator for layer in all_layers(model) for generator in layer._seed_generators]


def is_seed_state(variable: keras.Variable | tf.Variable) -> bool:
    return "seed_generator_state" in variable.name


def run_without_effect(function: Callable[[Any], None], data: Any) -> None:
    """Runs Keras code eagerly, so that it builds its layers but changes no variable."""
    with keras.SymbolicScope(), keras.StatelessScope(collect_losses=True):
        function(data)


def call_model(model: keras.Model, x: Any, training: bool) -> Any:
    return model(x, training=training) if model._call_has_training_arg else model(x)


def compute_loss(model: keras.Model, x: Any, y: Any, y_pred: Any, w: Any, training: bool) -> Any:
    return model._compute_loss(x, y, y_pred, w, training=training)


def loss_tracker(model: keras.Model) -> keras.metrics.Mean | None:
    """The metric named "loss". Each `compile` makes a new one."""
    return model._loss_tracker


def compiled_metrics(model: keras.Model) -> list[keras.Metric]:
    return [] if model._compile_metrics is None else list(model._compile_metrics.metrics)


def compiled_losses(model: keras.Model) -> list[keras.Loss]:
    flat = model._compile_loss and model._compile_loss._flat_losses
    return [entry.loss for entry in flat or ()]


def output_loss_trackers(model: keras.Model) -> list[keras.metrics.Mean]:
    """With several outputs, the metrics of their losses."""
    return [] if model._compile_loss is None else list(model._compile_loss.metrics)


def loss_weights(model: keras.Model) -> list[float]:
    flat = model._compile_loss and model._compile_loss._flat_losses
    weights = [entry.loss_weights for entry in flat or ()]
    return [float(each) if isinstance(each, int | float) else 1.0 for each in weights]


def wrapped_function(wrapper: keras.Loss | keras.Metric) -> tuple[Any, Mapping[str, Any]]:
    """The function in a loss or metric that wraps one (or else None), and its keyword arguments."""
    function = getattr(wrapper, "fn" if isinstance(wrapper, keras.Loss) else "_fn", None)
    return function, getattr(wrapper, "_fn_kwargs", {})


@dataclasses.dataclass
class LossTerm:
    """One compiled loss, with the tensors that Keras matches to it."""

    loss: keras.Loss
    y_true: Any
    y_pred: Any
    sample_weight: Any
    weight: float | None
    tracker: keras.metrics.Mean | None


def loss_terms(model: keras.Model, y: Any, y_pred: Any, w: Any) -> list[LossTerm]:
    """Lets Keras match outputs, targets and weights to losses, but computes none of them."""
    compiled = model._compile_loss
    if compiled is None:
        return []
    terms: list[LossTerm] = []

    def recording(entry: Any, tracker: keras.metrics.Mean | None) -> Any:
        def record(y_true: Any, y_pred: Any, sample_weight: Any) -> float:
            terms.append(
                LossTerm(entry.loss, y_true, y_pred, sample_weight, entry.loss_weights, tracker)
            )
            return 0.0

        return entry._replace(loss=record, loss_weights=None)

    untracked = [None] * len(compiled._flat_losses)
    recorders = list(map(recording, compiled._flat_losses, compiled.metrics or untracked))
    shallow_copy(compiled, _flat_losses=recorders, _metrics=untracked)(y, y_pred, w)
    return terms


def stock_fit_argument(name: str) -> Any:
    """A local variable of the `model.fit` that is calling back, which tells callbacks little."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "fit" and frame.f_globals["__name__"].startswith("keras."):
            return frame.f_locals[name]
    return None


def results_in_order(model: keras.Model, logs: Mapping[str, Any]) -> Any:
    """Logs as `model.evaluate` returns them without `return_dict`."""
    return model._flatten_metrics_in_order(logs)


def restored_epoch(model: keras.Model) -> int | None:
    """Where `keras.callbacks.BackupAndRestore` wants training to go on."""
    epoch: int | None = model._initial_epoch
    return epoch


def watches_batches(callback: keras.callbacks.TensorBoard) -> bool:
    return bool(callback.update_freq != "epoch" or callback._should_trace)


def lasting_attributes(callback: keras.callbacks.Callback) -> dict[str, Any]:
    """Those that mean the same in another process."""
    stock = keras.callbacks
    if isinstance(callback, stock.History | stock.CSVLogger | stock.ProgbarLogger):
        return {}
    if isinstance(callback, stock.TensorBoard):
        return {
            name: vars(callback)[name] for name in ("_global_train_batch", "_global_test_batch")
        }
    # A monitoring callback turns the sign of `min_delta` when it first compares.
    skipped = ("params", "_model", "min_delta" if hasattr(callback, "monitor_op") else "")
    return {name: value for name, value in vars(callback).items() if name not in skipped}
