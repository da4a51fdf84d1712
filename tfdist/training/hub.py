"""Applies a KerasHub task's preprocessor to a `Pipeline`, which the task's own methods refuse."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from tfdist.data.builders.arrays import from_arrays
from tfdist.data.examples import each_leaf
from tfdist.data.pipeline import Pipeline
from tfdist.feeds import inputs
from tfdist.internals.graphs import draws_statefully, operation_types

_packed = keras.utils.pack_x_y_sample_weight


def task_class(model: Any) -> type | None:
    """The class from which a KerasHub model has the methods that preprocess its input, if any."""
    classes = (each for each in reversed(type(model).__mro__) if "preprocess_samples" in vars(each))
    return next((each for each in classes if each.__module__.startswith("keras_hub.")), None)


def has_pipeline(*arguments: Any) -> bool:
    return any(isinstance(each, Pipeline) for each in arguments)


def preprocessed(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments of `fit`, `evaluate` or `predict`, with their data preprocessed."""
    given = dict(arguments)
    model, x = given["model"], given["x"]
    if getattr(model, "preprocessor", model) is None:
        return given
    if not inputs.is_batched(x):
        arrays = _packed(x, given.pop("y", None), given.pop("sample_weight", None))
        x = from_arrays(arrays, given.pop("batch_size", None) or inputs.DEFAULT_BATCH_SIZE)
    given["x"] = _applied(model, x)
    if (held_out := given.get("validation_data")) is not None:
        if not inputs.is_batched(held_out):
            size = given.pop("validation_batch_size", None) or getattr(x, "batch_size", None)
            arrays = _packed(*inputs.validation_arguments(held_out))
            held_out = from_arrays(arrays, size or inputs.DEFAULT_BATCH_SIZE)
        given["validation_data"] = _applied(model, held_out)
    return given


def _applied(model: keras.Model, data: Any) -> Any:
    def on_many(batch: Any) -> Any:
        return model.preprocess_samples(*keras.utils.unpack_x_y_sample_weight(batch))

    def on_one(example: Any, seed: Any) -> Any:
        batch = each_leaf(lambda leaf: tf.convert_to_tensor(leaf)[None], example)
        return each_leaf(lambda leaf: leaf[0], on_many(batch))

    if isinstance(data, tf.data.Dataset):
        return data.map(model.preprocess_samples, num_parallel_calls=tf.data.AUTOTUNE)
    if not isinstance(data, Pipeline):
        raise TypeError(
            f"A {type(data).__name__} cannot be preprocessed for model {model.name!r}. Pass "
            "arrays, a Pipeline or a tf.data.Dataset."
        )
    # A graph, as in the task's own `fit`. In Python, some layers round otherwise.
    traced = tf.function(on_many, [data.element_spec])
    try:
        graph = traced.get_concrete_function().graph
    except Exception as error:
        error.add_note(
            f"That came from the preprocessor of model {model.name!r}. If the pipeline's rows are "
            "preprocessed already, set model.preprocessor = None."
        )
        raise
    if not draws_statefully(operation_types(graph)):
        return data.map(lambda batch: traced(batch), batched=True)
    # As for a masked language model, whose evaluation needs masks too.
    return data.augment(on_one, in_evaluation=True).replace(training=data.training)
