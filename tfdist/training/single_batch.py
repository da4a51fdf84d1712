"""`train_on_batch`, `test_on_batch` and `predict_on_batch`, for loops that users write."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from tfdist.data.examples import present, restructure
from tfdist.engine.analysis.facts import Mode
from tfdist.engine.cache import ModelCache
from tfdist.feeds import inputs
from tfdist.feeds.class_weights import ClassWeights
from tfdist.feeds.ready import OneBatch
from tfdist.internals import keras_api
from tfdist.training.agreement import follow_chief
from tfdist.training.context import begin
from tfdist.training.experience import Experience
from tfdist.training.hooks import Progress
from tfdist.training.overrides import through_own_method


@through_own_method
def train_on_batch(
    model: keras.Model,
    x: Any,
    y: Any = None,
    sample_weight: Any = None,
    class_weight: Mapping[Any, float] | None = None,
    return_dict: bool = False,
    *,
    micro_batch_size: int | None = None,
    seed: int | None = None,
) -> Any:
    """Takes one step on a batch, and returns its loss and metrics."""
    batch = _batch(model, x, y, sample_weight)
    batch = batch if class_weight is None else ClassWeights(class_weight).add_to(batch)
    logs = _step(model, "train", batch, micro_batch_size, seed)
    return logs if return_dict else keras_api.results_in_order(model, logs)


@through_own_method
def test_on_batch(
    model: keras.Model,
    x: Any,
    y: Any = None,
    sample_weight: Any = None,
    return_dict: bool = False,
    *,
    micro_batch_size: int | None = None,
    seed: int | None = None,
) -> Any:
    """Returns the loss and metrics of one batch."""
    logs = _step(model, "test", _batch(model, x, y, sample_weight), micro_batch_size, seed)
    return logs if return_dict else keras_api.results_in_order(model, logs)


@through_own_method
def predict_on_batch(
    model: keras.Model, x: Any, *, micro_batch_size: int | None = None, seed: int | None = None
) -> Any:
    """Returns the model's outputs for one batch."""
    return _step(model, "predict", _batch(model, x)[:1], micro_batch_size, seed)


def _batch(model: keras.Model, x: Any, y: Any = None, sample_weight: Any = None) -> Any:
    x = inputs.for_inputs_of(model, x)
    batch = inputs.checked_arrays((x, y, sample_weight), inputs.Names(), is_batch=True)
    if not len(present(batch)[0]):
        raise ValueError("x has no rows. Pass a batch of at least one.")
    return batch


def _kind(batch: Any) -> object:
    """A batch's structure, with the dtype and the rank of each array."""
    if isinstance(batch, np.ndarray):
        return batch.dtype, batch.ndim
    items = batch.items() if isinstance(batch, Mapping) else enumerate(batch or ())
    return type(batch), *((name, _kind(each)) for name, each in items)


def _step(model: keras.Model, mode: Mode, batch: Any, limit: int | None, seed: int | None) -> Any:
    """Returns the logs of one step, or its predictions. On a cluster, the chief's batch counts."""
    key = mode, limit, _kind(batch)
    with begin(model, mode, limit, seed, key in ModelCache.single_batches_of(model)) as call:
        if call.workers.count > 1:
            call.check_agreement()
            follow_chief(model, call.workers)
            batch = restructure(batch, call.workers.broadcast(present(batch)))
            key = mode, limit, _kind(batch)
        kept = ModelCache.of(model).single_batches
        experience = Experience.of(model)
        if key not in kept:
            feed = OneBatch(call.replicas, batch)
            kept[key] = feed, call.runner(feed, mode)
            if mode == "train":
                earlier = call.workers.meet("the model's progress", experience.epochs_so_far(model))
                experience.record(model, earlier[0])
        feed, runner = kept[key]
        feed.replace(present(batch))
        runner.reseed(call.seed)
        runner.reset_metrics()
        # Each training step counts as an epoch, and so draws new noise.
        progress = Progress(0, earlier_epochs=experience.epochs if mode == "train" else 0)
        for steps in runner.run(0, progress, every_step=True):
            runner.advance(progress, steps, None)
        experience.epochs += mode == "train"
        return runner.predictions.take() if mode == "predict" else runner.logs(of_epoch=False)
