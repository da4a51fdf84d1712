"""The models that are timed, and data from which they can learn."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

CLASSES = 10


@dataclasses.dataclass(frozen=True)
class Workload:
    layers: Callable[[Any, Any], Any]  # From Keras's `layers` module and the input, to logits.
    input_shape: tuple[int, ...]
    batch_size: int
    cpu_steps: int  # In an epoch.
    gpu_steps: int
    label_each_pixel: bool = False

    def model(self, keras: Any) -> Any:
        """`keras` is Keras 3 or tf-keras."""
        inputs = keras.Input(self.input_shape)
        return keras.Model(inputs, self.layers(keras.layers, inputs))

    def data(self, steps: int) -> tuple[np.ndarray, np.ndarray]:
        """Each class is a fixed pattern, under so much noise that the loss never reaches zero."""
        random = np.random.default_rng(0)
        rows = steps * self.batch_size
        labelled = self.input_shape[:-1] if self.label_each_pixel else ()
        y = random.integers(CLASSES, size=(rows, *labelled), dtype=np.int32)
        patterns = random.standard_normal((CLASSES, *self.input_shape[len(labelled) :]), np.float32)
        x = random.standard_normal((rows, *self.input_shape), np.float32)
        x += (patterns * np.float32(4 / np.sqrt(patterns[0].size)))[y]
        return x, y


def _tiny(layers: Any, x: Any) -> Any:
    return layers.Dense(CLASSES)(layers.Dense(10, activation="tanh")(x))


def _mlp(layers: Any, x: Any) -> Any:
    for width in (256, 128):
        x = layers.Dense(width, activation="relu")(x)
    return layers.Dense(CLASSES)(x)


def _cnn(layers: Any, x: Any) -> Any:
    for width in (32, 64):
        x = layers.MaxPooling2D()(layers.Conv2D(width, 3, activation="relu")(x))
    return layers.Dense(CLASSES)(layers.Flatten()(x))


def _unet(layers: Any, x: Any) -> Any:
    def level(x: Any, width: int) -> Any:
        for _ in range(2):
            x = layers.Conv2D(width, 3, padding="same", use_bias=False)(x)
            x = layers.ReLU()(layers.BatchNormalization()(x))
        return x

    skips = []
    for width in (32, 64, 128):
        skips.append(level(x, width))
        x = layers.MaxPooling2D()(skips[-1])
    x = level(x, 256)
    for skip in reversed(skips):
        x = layers.Conv2DTranspose(skip.shape[-1], 2, strides=2)(x)
        x = level(layers.Concatenate()([x, skip]), skip.shape[-1])
    return layers.Conv2D(CLASSES, 1, dtype="float32")(x)


WORKLOADS = {
    "tiny": Workload(_tiny, (2,), 32, cpu_steps=1000, gpu_steps=500),
    "mlp": Workload(_mlp, (784,), 128, cpu_steps=200, gpu_steps=300),
    "cnn": Workload(_cnn, (28, 28, 1), 128, cpu_steps=50, gpu_steps=300),
    "unet": Workload(_unet, (128, 128, 3), 32, cpu_steps=2, gpu_steps=50, label_each_pixel=True),
}
