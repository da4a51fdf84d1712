"""Makes a model's own methods run on tfdist."""

from __future__ import annotations

import functools

import keras

from tfdist.common.arguments import optional_whole_number
from tfdist.training import api, single_batch
from tfdist.training.checks import check_model

_METHODS = (
    api.fit,
    api.evaluate,
    api.predict,
    single_batch.train_on_batch,
    single_batch.test_on_batch,
    single_batch.predict_on_batch,
)


def attach[M: keras.Model](
    model: M, *, micro_batch_size: int | None = None, seed: int | None = None
) -> M:
    """Makes `model.fit(...)` the same as `tfdist.fit(model, ...)`, and returns the model.

    The same goes for `evaluate` and `predict`. `train_on_batch`, `test_on_batch` and
    `predict_on_batch` are divided among the replicas too. Only this object changes: a model that
    is loaded from its file, or cloned from it, is plain Keras again.

    Args:
        model: A Keras model that was built in a strategy's scope.
        micro_batch_size: The default for that argument of each of the six methods.
        seed: The default for that argument of each of the six methods.
    """
    check_model(model, "predict")
    defaults = {
        "micro_batch_size": optional_whole_number("micro_batch_size", micro_batch_size),
        "seed": seed,
    }
    for function in _METHODS:
        # Past Keras's `__setattr__`, so that it neither tracks nor saves them.
        method = vars(model)[function.__name__] = functools.partial(function, model, **defaults)
        method.__doc__ = function.__doc__
    return model
