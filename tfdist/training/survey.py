"""Builds a model on a sample of its data, and finds out how its batches may be divided."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal

import keras
import tensorflow as tf

from tfdist import internals
from tfdist.data.pipeline import present
from tfdist.training import losses
from tfdist.training.compiler import operation_types
from tfdist.training.row_wise import loss_is_row_wise, metrics_are_row_wise

Mode = Literal["train", "test", "predict"]

# These give another result when a forward pass is run again.
_UNREPEATABLE = ("Random", "TruncatedNormal", "Multinomial", "PyFunc", "EagerPyFunc", "RngRead")


@dataclasses.dataclass(frozen=True)
class Survey:
    row_wise_loss: bool
    row_wise_metrics: bool
    has_denominators: bool  # Whether masks or weights decide what a loss divides by.
    indivisible_because: str | None


def survey(model: keras.Model, mode: Mode, sample: Any) -> Survey:
    """Creates whatever variables are missing, under the model's strategy. Changes no others."""
    found = [Survey(True, True, False, None)]

    def run(data: Any) -> None:
        batch = losses.Batch(*keras.utils.unpack_x_y_sample_weight(data))
        if mode == "predict":
            model.predict_step((batch.x,))
        else:
            found.append(_examine(model, batch, training=mode == "train"))

    with model.distribute_strategy.scope():
        if mode != "predict" or not all(layer.built for layer in internals.all_layers(model)):
            internals.run_without_effect(run, sample, eager=model.run_eagerly)
        if mode == "train" and not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)
    if reason := _layer_that_needs_whole_batches(model, mode):
        return dataclasses.replace(found[-1], indivisible_because=reason)
    return found[-1]


def _examine(model: keras.Model, batch: losses.Batch, training: bool) -> Survey:
    y_pred = internals.call_model(model, batch.x, training)
    operations = set(operation_types(tf.compat.v1.get_default_graph()))
    internals.compute_loss(model, batch.x, batch.y, y_pred, batch.sample_weight, training)
    model.compute_metrics(batch.x, batch.y, y_pred, batch.sample_weight)

    lowest_rank = min(output.shape.rank or 0 for output in present(y_pred))
    row_wise = loss_is_row_wise(model, lowest_rank)
    has_denominators = row_wise and bool(present(losses.denominators(model, batch, y_pred)))
    reason = None
    unrepeatable = sorted(kind for kind in operations if kind.startswith(_UNREPEATABLE))
    if training and unrepeatable and not row_wise:
        reason = (
            f"its loss needs a second forward pass, which {unrepeatable[0]} would not repeat "
            "(keras.random would)"
        )
    return Survey(row_wise, metrics_are_row_wise(model, lowest_rank), has_denominators, reason)


def _layer_that_needs_whole_batches(model: keras.Model, mode: Mode) -> str | None:
    for layer in internals.all_layers(model):
        if isinstance(layer, keras.layers.RNN) and layer.stateful:
            return f"layer {layer.name!r} keeps a state for each row of the batch"
        if mode == "train" and layer.trainable and getattr(layer, "synchronized", False):
            return f"layer {layer.name!r} normalises over the whole batch"
    return None
