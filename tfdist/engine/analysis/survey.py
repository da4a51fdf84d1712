"""Builds a model on a sample of its data, and reads its traits off its layers and its trace."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf

from tfdist.engine.analysis import effects, rules
from tfdist.engine.analysis.facts import Footprint, ModelTraits
from tfdist.engine.analysis.labels import LabelRange, label_ranges, traced_label_ranges
from tfdist.engine.model_step import KEY, ModelStep
from tfdist.engine.rewrites import REWRITES
from tfdist.engine.rewrites.base import rewritable
from tfdist.engine.tracing import in_update, on_one_device, optimizers_in_use, scope_of
from tfdist.engine.variables import ReplicaVariables, is_replicated
from tfdist.feeds.blocks import Sample, from_transit
from tfdist.internals import graphs, keras_api, operations, optimizer_api, tf_api

_SMALL_OUTPUT_ROW = 512  # Bytes.


def build(step: ModelStep, sample: Sample) -> ModelTraits:
    """Creates whatever variables are missing, under the model's strategy. It changes no others."""
    model, mode, ranges = step.model, step.mode, list[LabelRange]()
    is_custom, traces = keras_api.overrides(model, f"{mode}_step"), itertools.count()

    def run(batch: Any) -> None:
        if is_custom or mode == "predict":
            getattr(model, f"{mode}_step")(batch)
            return
        x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
        has_own_loss = keras_api.overrides(model, "compute_loss")
        if y is None and model.loss is not None and not has_own_loss:
            raise ValueError(
                f"x has no targets, but model {model.name!r} was compiled with a loss. "
                "Pass y, or data that yields (x, y)."
            )
        y_pred = keras_api.call_model(model, x, mode == "train")
        keras_api.compute_loss(model, x, y, y_pred, weights, mode == "train")
        model.compute_metrics(x, y, y_pred, weights)
        ranges[:] = [] if has_own_loss else label_ranges(model, batch, y_pred)

    def never_run(key: tf.Tensor, *leaves: tf.Tensor) -> None:
        if not next(traces):  # TensorFlow traces again once variables have been made.
            with on_one_device(model, step.variables, key, lambda *_: None):
                run(from_transit(sample.element_spec, leaves))

    used: list[tf.Variable] = []
    is_ready = mode == "predict" and all(each.built for each in keras_api.all_layers(model))
    if model.run_eagerly and not is_custom and not is_ready:
        with model.distribute_strategy.scope(), tf_api.watching_variables() as used:
            keras_api.run_without_effect(run, from_transit(sample.element_spec, sample.batch))
    elif not model.run_eagerly and (is_custom or not is_ready):
        graphs.traced(never_run, [KEY, *map(tf.TensorSpec.from_tensor, sample.batch)])
    if mode == "train" and not is_custom and not model.optimizer.built:
        with step.variables.creating():
            optimizer_api.build_in_scope(model.optimizer, model.trainable_variables)
    layers, on_cpu = keras_api.all_layers(model), step.variables.replicas.on_cpu
    return ModelTraits(
        runs_eagerly=model.run_eagerly,
        has_custom_step=is_custom and mode != "predict",
        label_ranges=ranges,
        refuses_xla=not model.supports_jit,
        had_no_xla_in_format_1=(is_custom and mode != "predict")
        or any(
            getattr(each, "synchronized", False)
            or (isinstance(each, keras.layers.Embedding) and on_cpu)
            or not each.supports_jit
            for each in layers
        ),
        eager_variables=used,
        has_update=mode == "train",
    )


def with_operations(traits: ModelTraits, trace: Any) -> ModelTraits:
    ordered = operations.in_order(trace.graph)
    update = [each for each in ordered if in_update(each)]
    types = {
        inner.type for each in ordered if not in_update(each) for inner in operations.within(each)
    }
    has_statistics = any(
        scope_of(each) and each.type in ("Mean", "Sum") and "gradient" not in each.name
        for each in ordered
    )
    arrays = trace.inputs[2 : len(trace.inputs) - len(trace.captured_inputs)]  # After KEY, FACTORS.
    given = (tensor for each in update for tensor in each.inputs if not in_update(tensor.op))
    return dataclasses.replace(
        traits,
        operations=frozenset(types),
        rewrites=rewritable(ordered, REWRITES),
        label_ranges=traits.label_ranges or traced_label_ranges(trace, arrays),
        depends_on_micro_batches=has_statistics or not types.isdisjoint(rules.RANDOM),
        has_small_outputs=sum(map(_row_bytes, trace.outputs)) <= _SMALL_OUTPUT_ROW,
        has_update=bool(update),
        has_sparse_gradients=any(each.shape.rank and each.shape[0] is None for each in given),
    )


def _row_bytes(tensor: tf.Tensor) -> float:
    elements = tensor.shape[1:].num_elements()
    return math.inf if elements is None else float(elements * tensor.dtype.size)


def optimizer_state(model: keras.Model) -> list[keras.Variable]:
    found = (variable for each in optimizers_in_use(model) for variable in each.variables)
    return list({id(each): each for each in found}.values())


def footprint(model: keras.Model) -> Footprint:
    groups = model.weights, model.trainable_weights, optimizer_state(model)
    return Footprint(*map(bytes_in, groups))


def bytes_in(variables: Iterable[keras.Variable]) -> int:
    return sum(math.prod(each.shape) * tf.as_dtype(each.dtype).size for each in variables)


def written_variables(trace: Any, variables: ReplicaVariables) -> list[keras.Variable]:
    """Those that a trace may change, and of which each replica has a copy."""
    handles = (t for each in trace.graph.get_operations() for t in operations.resources_of(each)[1])
    written = {id(effects.source_of(each)) for each in handles}
    owners = (
        variables.owner(outer) for outer, inner in trace.graph.captures if id(inner) in written
    )
    return [each for each in owners if each is not None and is_replicated(each)]
