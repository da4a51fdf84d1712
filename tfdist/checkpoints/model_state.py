"""A model's variables and its optimizers', as arrays."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdist import internals
from tfdist.training.own_optimizers import optimizers_of


def snapshot(model: keras.Model) -> dict[str, Any]:
    """Training may go on at once: TensorFlow copies a buffer before it writes to a shared one."""
    places = {id(variable): index for index, variable in enumerate(model.variables)}
    optimizers = {
        name: {
            "values": _values(optimizer.variables),
            "built_for": [places.get(id(w)) for w in internals.weights_of(optimizer)],
        }
        for name, optimizer in optimizers_of(model).items()
    }
    return {"values": _values(model.variables), "optimizers": optimizers}


def arrays_in(state: dict[str, Any]) -> list[np.ndarray]:
    return [*state["values"], *(a for each in state["optimizers"].values() for a in each["values"])]


def restore(model: keras.Model, state: dict[str, Any]) -> None:
    variables = list(model.variables)
    for name, stored in state["optimizers"].items():
        optimizer = optimizers_of(model)[name]
        if not optimizer.built and stored["built_for"]:  # An eager step builds it as it runs.
            with model.distribute_strategy.scope():
                optimizer.build([variables[index] for index in stored["built_for"]])
        variables += optimizer.variables
    arrays = arrays_in(state)
    if [tuple(each.shape) for each in variables] != [each.shape for each in arrays]:
        raise ValueError(
            f"The checkpoint's {len(arrays)} variables do not fit the {len(variables)} of model "
            f"{model.name!r} and its optimizer. Build both as the run that wrote it did."
        )
    for variable, array in zip(variables, arrays, strict=True):
        variable.assign(array)


def _values(variables: list[keras.Variable]) -> list[np.ndarray]:
    tensors = (internals.stored_variable(variable).read_value() for variable in variables)
    # Unlike `.numpy()`, this makes no second copy of what is in host memory.
    return [np.asarray(memoryview(t)) if t.dtype == tf.float32 else np.asarray(t) for t in tensors]
