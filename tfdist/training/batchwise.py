"""`predict_batches`, for predictions that do not fit in memory."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from tfdist.data import subsets
from tfdist.data.pipeline import Pipeline
from tfdist.feeds import inputs
from tfdist.feeds.base import Feed
from tfdist.training.api import Verbose
from tfdist.training.checks import check_model
from tfdist.training.context import begin
from tfdist.training.hooks import Progress
from tfdist.training.overrides import through_own_method
from tfdist.training.pacing import Pacer
from tfdist.training.source_order import Batch, SourceOrder

type Predicted = Generator[tuple[Any, dict[str, np.ndarray]], None, None]


def predict_batches(
    model: keras.Model,
    x: Any,
    batch_size: int | None = None,
    verbose: Verbose = 0,
    steps: int | None = None,
    *,
    columns: str | Sequence[str] = (),
    micro_batch_size: int | None = None,
    seed: int | None = None,
) -> Predicted:
    """Yields what `predict` returns, a batch at a time, in source order.

    Each item is the batch's outputs, and a dict of what is known of its rows: their numbers as
    "row", and `columns`. On a cluster every worker must run the loop, and gets every batch.

    Args:
        model: A Keras model. It need not be compiled.
        x: Any input that `fit` takes.
        batch_size: The rows in a step, over all replicas; by default 32. Only arrays need it.
        verbose: 0 prints nothing, 1 or "auto" a progress bar, and 2 a single line.
        steps: How many batches to predict; by default all.
        columns: Names that `x.column` takes, such as "path" or a table's own. `x` must be a
            `Pipeline` for that.
        micro_batch_size: The most rows that a replica takes at once, as in `predict`.
        seed: Seeds the layers that draw random numbers outside training too.
    """
    check_model(model, "predict")
    names = [columns] if isinstance(columns, str) else list(columns)
    if names and not isinstance(x, Pipeline):
        raise TypeError(
            f"columns={columns!r} needs a Pipeline, and x is a {type(x).__name__}. Leave it out, "
            'and look up your own values by the numbers under "row".'
        )
    known = {name: subsets.column(x.source, name) for name in names}
    made: list[Predicted] = []

    @through_own_method
    @functools.wraps(_predicted, assigned=())
    def predict(*arguments: Any, **options: Any) -> Predicted:
        made.append(_predicted(*arguments, **options, known=known))
        return made[-1]

    options = {"batch_size": batch_size, "verbose": verbose, "steps": steps}
    refusal = (
        f"The own `predict` of model {model.name!r} works on the whole result, so that cannot "
        "come batch by batch. Move that work into `predict_step`, or call `predict` on parts of x."
    )
    try:
        result = predict(model, x, **options, micro_batch_size=micro_batch_size, seed=seed)
    except Exception as error:
        if made:
            raise TypeError(refusal) from error
        raise
    if not made or result is not made[-1]:
        raise TypeError(refusal)
    return result


def _predicted(
    model: keras.Model,
    x: Any,
    batch_size: int | None = None,
    verbose: Verbose = 0,
    steps: int | None = None,
    callbacks: Any = None,
    *,
    known: Mapping[str, np.ndarray] = {},
    micro_batch_size: int | None = None,
    seed: int | None = None,
) -> Predicted:
    with begin(model, "predict", micro_batch_size, seed) as call:
        feed = call.feed((x, None, None), inputs.Names(), batch_size=batch_size, steps=steps)
        callbacks = call.callbacks(callbacks, verbose, 1, feed)
        pacer = call.pacer(feed, callbacks)
        model.stop_predicting = False
        callbacks.on_predict_begin()
        with contextlib.closing(pacer.batches(Progress(0))) as calls:
            try:
                for batches in _in_order(pacer, calls, feed):
                    with call.suspended():
                        for outputs, rows in batches:
                            values = {"row": rows} | {k: each[rows] for k, each in known.items()}
                            yield pacer.runner.predictions.structured(outputs), values
            except GeneratorExit:
                model.stop_predicting = True
                for _ in calls:  # The workers agree to stop, so that none waits for another.
                    pass
            else:
                if model.stop_predicting and call.workers.count > 1:
                    raise RuntimeError(
                        "Another worker has left its loop over predict_batches early. Let all "
                        "workers leave it at the same batch."
                    )
        callbacks.on_predict_end()


def _in_order(pacer: Pacer, calls: Iterator[None], feed: Feed) -> Iterator[Iterator[Batch]]:
    """Yields the batches that each call of the loop has made ready."""
    predictions, order = pacer.runner.predictions, SourceOrder(feed)
    predictions.keeps = False
    for _ in calls:
        while predictions.latest:
            yield order.add(predictions.latest.pop(0))
    yield order.rest()
