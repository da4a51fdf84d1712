"""`fit`, `evaluate` and `predict`, with Keras's arguments and return values."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Collection, Mapping
from typing import Any, Literal

import keras

from tfdist.common.arguments import whole_number
from tfdist.data.pipeline import Pipeline
from tfdist.engine.plan import StepPlan
from tfdist.feeds import inputs
from tfdist.internals import keras_api, tf_api
from tfdist.training import hub
from tfdist.training.context import begin
from tfdist.training.events import may_steer
from tfdist.training.hooks import FitOptions, Progress
from tfdist.training.overrides import through_own_method
from tfdist.training.trainer import Trainer

type Verbose = int | Literal["auto"]


@through_own_method
def fit(
    model: keras.Model,
    x: Any,
    y: Any = None,
    batch_size: int | None = None,
    epochs: int = 1,
    verbose: Verbose = "auto",
    callbacks: Any = None,
    validation_split: float = 0.0,
    validation_data: Any = None,
    shuffle: bool = True,
    class_weight: Mapping[Any, float] | None = None,
    sample_weight: Any = None,
    initial_epoch: int = 0,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    validation_batch_size: int | None = None,
    validation_freq: int | Collection[int] = 1,
    *,
    micro_batch_size: int | None = None,
    seed: int | None = None,
) -> keras.callbacks.History:
    """Trains `model` on the strategy in whose scope it was built, as one device would.

    It takes the arguments of `keras.Model.fit`, in the same order, and two more.

    Args:
        model: A Keras model that was built and compiled in a strategy's scope.
        x: A `Pipeline`, arrays, a `tf.data.Dataset`, a `PyDataset`, a Grain dataset or a generator.
            An array may also be a DataFrame, a SciPy matrix, or a ragged or sparse tensor.
        y: The targets, if `x` is arrays. Other inputs bring their own.
        batch_size: The rows in a step, over all replicas; by default 32. Only arrays need it.
        epochs: The epoch at whose end training stops.
        verbose: 0 prints nothing, 1 or "auto" a progress bar, and 2 a line for each epoch.
        callbacks: A list of Keras's callbacks, tfdist's or your own.
        validation_split: The share of the arrays, from their end, to hold out for validation.
        validation_data: What to evaluate after an epoch: `(x, y)`, `(x, y, sample_weight)`, or
            another input that `x` may be. It takes the place of `validation_split`.
        shuffle: Whether arrays come in a new order in each epoch.
        class_weight: A weight in the loss for each class, by its id.
        sample_weight: A weight in the loss for each row of the arrays.
        initial_epoch: How many epochs count as done already.
        steps_per_epoch: The steps in an epoch; by default, one pass over the data. The next epoch
            carries on through the data, and starts it again where it ends.
        validation_steps: How many batches of `validation_data` to evaluate; by default all.
        validation_batch_size: The batch size for validation arrays; by default that of training.
        validation_freq: Validates after every so many epochs, or after each epoch in a list.
        micro_batch_size: The most rows that a replica takes at once; by default its share of a
            batch. Setting it bounds memory, and makes Dropout and BatchNorm give the same result
            on any number of replicas.
        seed: Seeds the random layers and the order of arrays. By default it follows
            `keras.utils.set_random_seed`. A `Pipeline` has its own seed for its order. A further
            `fit` on the same model goes on with new orders and new noise.

    Returns:
        Keras's `History`, which is the same on every worker.
    """
    whole_number("epochs", epochs, minimum=0)
    whole_number("initial_epoch", initial_epoch, minimum=0)
    if (most := keras.config.max_epochs()) and most < epochs:
        warnings.warn(f"Limiting epochs to {most}", stacklevel=3)
        epochs = most
    if not isinstance(validation_freq, Collection):
        every = whole_number("validation_freq", validation_freq)
        validation_freq = range(every, epochs + 1, every)

    with begin(model, "train", micro_batch_size, seed) as call:
        data = inputs.for_inputs_of(model, x), y, sample_weight
        if validation_split and validation_data is None:
            data, validation_data = inputs.hold_out(data, validation_split)
        feed = call.feed(
            data,
            inputs.TRAINING,
            batch_size=batch_size,
            steps=steps_per_epoch,
            shuffle_seed=call.seed if shuffle else None,
            class_weight=class_weight,
            steered=may_steer(callbacks),
        )
        validation_feed, held_out = None, (None, None, None)
        if validation_data is not None:
            held_out = inputs.validation_arguments(validation_data)
            if validation_batch_size is None and not inputs.is_batched(held_out[0]):
                validation_batch_size = feed.batch_size
            validation_feed = call.feed(
                held_out,
                inputs.VALIDATION,
                batch_size=validation_batch_size,
                steps=validation_steps,
                run_length=x.order.run_length if isinstance(x, Pipeline) else 1,
                steered=may_steer(callbacks),
            )
        arguments = {
            "seed": tf_api.global_seed() if seed is None else seed,
            "the seed of the data": x.given_seed if isinstance(x, Pipeline) else None,
            "initial_epoch": initial_epoch,
            "steps_per_epoch": steps_per_epoch,
            "class_weight": class_weight
            and sorted((int(k), float(v)) for k, v in class_weight.items()),
        }
        evaluation: dict[str, Any] = dict(zip(("x", "y", "sample_weight"), held_out, strict=True))
        evaluation |= {"batch_size": validation_batch_size, "steps": validation_steps}
        options = FitOptions(range(initial_epoch, epochs), validation_freq, arguments, evaluation)
        callbacks = call.callbacks(callbacks, verbose, epochs, feed)
        Trainer(call, feed, validation_feed, callbacks, options).train()
    return model.history


@through_own_method
def evaluate(
    model: keras.Model,
    x: Any,
    y: Any = None,
    batch_size: int | None = None,
    verbose: Verbose = "auto",
    sample_weight: Any = None,
    steps: int | None = None,
    callbacks: Any = None,
    return_dict: bool = False,
    *,
    micro_batch_size: int | None = None,
    seed: int | None = None,
) -> Any:
    """Computes the loss and the metrics as `keras.Model.evaluate` does. Each row counts once.

    Args:
        model: A Keras model that was built and compiled in a strategy's scope.
        x: Any input that `fit` takes.
        y: The targets, if `x` is arrays.
        batch_size: The rows in a step, over all replicas; by default 32. Only arrays need it.
        verbose: 0 prints nothing, 1 or "auto" a progress bar, and 2 a single line.
        sample_weight: A weight for each row of the arrays.
        steps: How many batches to evaluate; by default all.
        callbacks: A list of Keras callbacks.
        return_dict: Whether to return the results by name.
        micro_batch_size: The most rows that a replica takes at once; by default its share of a
            batch.
        seed: Seeds the layers that draw random numbers outside training too.

    Returns:
        The loss, or a list of the loss and the metrics, or with `return_dict` a dict of them.
    """
    with begin(model, "test", micro_batch_size, seed) as call:
        feed = call.feed(
            (x, y, sample_weight),
            inputs.Names(),
            batch_size=batch_size,
            steps=steps,
            steered=may_steer(callbacks),
        )
        logs = call.pacer(feed, call.callbacks(callbacks, verbose, 1, feed)).evaluate(0)
    return logs if return_dict else keras_api.results_in_order(model, logs)


@through_own_method
def predict(
    model: keras.Model,
    x: Any,
    batch_size: int | None = None,
    verbose: Verbose = "auto",
    steps: int | None = None,
    callbacks: Any = None,
    *,
    micro_batch_size: int | None = None,
    seed: int | None = None,
) -> Any:
    """Computes the model's outputs as `keras.Model.predict` does.

    Args:
        model: A Keras model that was built in a strategy's scope.
        x: Any input that `fit` takes.
        batch_size: The rows in a step, over all replicas; by default 32. Only arrays need it.
        verbose: 0 prints nothing, 1 or "auto" a progress bar, and 2 a single line.
        steps: How many batches to predict; by default all.
        callbacks: A list of Keras callbacks.
        micro_batch_size: The most rows that a replica takes at once; by default its share of a
            batch.
        seed: Seeds the layers that draw random numbers outside training too.

    Returns:
        The outputs as NumPy arrays, in source order even for a shuffled pipeline. Every worker
            gets all of them.
    """
    with begin(model, "predict", micro_batch_size, seed) as call:
        feed = call.feed(
            (x, None, None),
            inputs.Names(),
            batch_size=batch_size,
            steps=steps,
            steered=may_steer(callbacks),
        )
        callbacks = call.callbacks(callbacks, verbose, 1, feed)
        pacer = call.pacer(feed, callbacks)
        pacer.runner.predictions.expected_rows = (feed.steps_per_epoch or 0) * feed.batch_size
        model.stop_predicting = False
        callbacks.on_predict_begin()
        pacer.run_epoch(Progress(0))
        callbacks.on_predict_end()
        return pacer.runner.predictions.take(feed.left_out)


def explain(model: keras.Model, x: Any, y: Any = None, **fit_options: Any) -> StepPlan:
    """Prints and returns the plan by which `fit` would train `model`, and trains nothing.

    On a cluster every worker must call it, and only the chief prints.

    Args:
        model: A Keras model that was built and compiled in a strategy's scope.
        x: Any input that `fit` takes.
        y: The targets, if `x` is arrays.
        **fit_options: Further arguments of `fit`. With `verbose=0` it prints nothing.

    Returns:
        The plan. Each of its attributes has a `value` and a `reason`.
    """
    given = inspect.signature(fit).bind(model, x, y, **fit_options).arguments
    option = (hub.preprocessed(given) if hub.task_class(model) else given).get
    with begin(model, "train", option("micro_batch_size"), option("seed")) as call:
        feed = call.feed(
            (option("x"), option("y"), option("sample_weight")),
            inputs.TRAINING,
            batch_size=option("batch_size"),
            steps=option("steps_per_epoch", 1),
            class_weight=option("class_weight"),
        )
        plan = call.runner(feed, "train").plan
        if option("verbose") != 0 and call.workers.is_chief:
            print(plan)
    return plan
