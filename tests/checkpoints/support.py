"""A small run that has every kind of state, and ways to cut it short."""

import keras
import numpy as np
import pytest
from keras import callbacks, layers

import tfdist
from tests.support import build_on, compiled, normal
from tfdist.callbacks import Checkpoint, EarlyStopping, Warmup

X, Y = normal(22, 4), normal(22, 2, seed=1)


class CrashError(Exception):
    pass


class At(callbacks.Callback):
    """Acts before the run's nth step. It keeps no state that a checkpoint could restore."""

    def __init__(self, step, action=None):
        super().__init__()
        self.is_due, self.action = lambda done: done == step, action

    def on_train_batch_begin(self, batch, logs=None):
        if self.is_due(int(self.model.optimizer.iterations.numpy())):
            if self.action is None:
                raise CrashError
            self.action()


def rich_model(optimizer=None):
    return compiled(
        layers.Dense(6, use_bias=False),
        layers.BatchNormalization(momentum=0.8),
        layers.Dropout(0.3),
        layers.Dense(2),
        optimizer=optimizer or keras.optimizers.Adam(0.1),
        metrics=["mae"],
    )


def rich_sgd_model():
    return rich_model(keras.optimizers.SGD(0.02, momentum=0.9))


def jitter(x, y, seed):
    return x + np.random.default_rng(seed).normal(size=4) / 10, y


def rich_fit(model, *more, batch_size=8, epochs=9, **options):
    """Validation on opposite targets gets worse, so that the rate is cut and the run stops."""
    history = tfdist.fit(
        model,
        tfdist.data.from_arrays((X, Y), batch_size).augment(jitter),
        validation_data=(X, -Y),
        epochs=epochs,
        verbose=0,
        callbacks=[
            Warmup(4, epochs=1.5),
            callbacks.LearningRateScheduler(lambda _, rate: rate * 0.9),
            callbacks.ReduceLROnPlateau(patience=1, min_delta=0.01),
            EarlyStopping(patience=2),
            *more,
        ],
        **options,
    )
    variables = [*model.weights, *model.optimizer.variables]
    return [each.numpy() for each in variables], history.history, history.epoch


def crash(fit, model, folder, step, **options):
    with pytest.raises(CrashError):
        fit(model, Checkpoint(folder, every_steps=1), At(step), **options)


def plain_fit(model, *own, x=X, y=Y, **options):
    options = {"epochs": 3, "verbose": 0, **options}
    if isinstance(x, np.ndarray):
        options = {"y": y, "batch_size": 8, **options}
    history = tfdist.fit(model, x, callbacks=list(own), **options)
    return model.get_weights(), history.history


def rewinder(model):
    """Returns a function that makes `model` new again, which spares tracing another."""
    variables = [*model.variables, *model.optimizer.variables]
    values = [each.numpy() for each in variables]

    def rewind():
        for variable in model.optimizer.variables:
            variable.assign(np.zeros(variable.shape))
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)
        vars(model).pop("_tfdist_phases", None)
        keras.utils.set_random_seed(1)
        return model

    return rewind


def new(build=rich_model, replicas=2):
    return build_on(replicas, build)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}
