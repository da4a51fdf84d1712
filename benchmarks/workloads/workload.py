"""What a workload consists of. Keras is handed in, so that describing one imports no framework."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

CLASSES = 10
PRECISIONS = ("float32", "mixed_bfloat16")


def classifying(keras: Any) -> dict[str, Any]:
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return {"loss": loss, "metrics": ["accuracy"]}


@dataclasses.dataclass(frozen=True)
class Workload:
    """A model to time, with its synthetic data and the way in which it is trained.

    Attributes:
        model: Builds the model with the module `keras`, which is Keras 3 or tf-keras.
        draw: Makes the data from a random generator, the number of steps and the batch size.
        cpu_steps: The steps in an epoch on a CPU.
        gpu_steps: The same on a GPU, where the slowest peer should take about a second.
        objective: Gives the loss and the metrics, as arguments of `compile`.
        weight_decay: With it the optimizer is AdamW, and otherwise Adam.
        feed: "arrays" hands `(x, y)` to `fit`, and "dataset" puts them in a `tf.data.Dataset`.
            With "batches", `draw` returns a list of `(x, y)`, which may differ in shape.
        watches_steps: Whether a callback reads the loss after every step.
        suits_xla: Whether Keras can compile the whole step with XLA.
        suits_jax: Whether the model runs on Keras's JAX back end.
    """

    model: Callable[[Any], Any]
    draw: Callable[[np.random.Generator, int, int], Any]
    batch_size: int
    cpu_steps: int
    gpu_steps: int
    precision: str = "float32"
    objective: Callable[[Any], dict[str, Any]] = classifying
    learning_rate: float = 1e-3
    weight_decay: float = 0.0
    feed: Literal["arrays", "dataset", "batches"] = "arrays"
    watches_steps: bool = False
    suits_xla: bool = True
    suits_jax: bool = True

    def compiled(self, keras: Any, **options: Any) -> Any:
        """Builds and compiles the model, in the precision that is Keras's global policy."""
        model = self.model(keras)
        if self.weight_decay:
            optimizer = keras.optimizers.AdamW(self.learning_rate, self.weight_decay)
        else:
            optimizer = keras.optimizers.Adam(self.learning_rate)
        model.compile(optimizer, **self.objective(keras), **options)
        return model

    def steps(self, on_gpu: bool) -> int:
        return self.gpu_steps if on_gpu else self.cpu_steps

    def data(self, steps: int) -> Any:
        """Returns an epoch's data, which is the same for every contender."""
        return self.draw(np.random.default_rng(0), steps, self.batch_size)


def functional(
    logits: Callable[[Any, Any], Any], shape: tuple[int | None, ...], dtype: str = "float32"
) -> Callable[[Any], Any]:
    """Returns a builder of the model that applies `logits(keras, x)` to one input."""

    def build(keras: Any) -> Any:
        inputs = keras.Input(shape, dtype=dtype)
        return keras.Model(inputs, logits(keras, inputs))

    return build
