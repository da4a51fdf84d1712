"""Models of dense layers, some of which look their inputs up first."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np

from benchmarks.workloads.synthetic import VOCABULARY, known_ids
from benchmarks.workloads.workload import CLASSES, functional

MLP_WIDTHS = (256, 128)
WIDE, WIDE_LAYERS = 1024, 6
TABLE_ROWS, TABLE_WIDTH = 1_000_000, 64  # The first row is for unknown ids.


def tiny(keras: Any, x: Any) -> Any:
    return keras.layers.Dense(CLASSES)(keras.layers.Dense(10, activation="tanh")(x))


def mlp(keras: Any, x: Any, widths: tuple[int, ...] = MLP_WIDTHS) -> Any:
    layers = keras.layers
    for width in widths:
        x = layers.Dense(width, activation="relu")(x)
    return layers.Dense(CLASSES)(x)


def mlp_with_own_step(keras: Any) -> Any:
    tf = importlib.import_module("tensorflow")

    class OwnStep(keras.Model):
        """A model that computes its loss and applies its gradients itself."""

        def train_step(self, data: Any) -> dict[str, Any]:
            with tf.GradientTape() as tape:
                logits = self(data[0], training=True)
                loss = tf.reduce_mean(
                    tf.nn.sparse_softmax_cross_entropy_with_logits(data[1], logits)
                )
            weights = self.trainable_weights
            self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
            self.metrics[0].update_state(loss)
            self.metrics[1].update_state(data[1], logits)
            return dict(self.get_metrics_result())

    plain = functional(mlp, (784,))(keras)
    return OwnStep(plain.input, plain.output)


def lookups(keras: Any, tokens: Any) -> Any:
    layers = keras.layers
    ids = layers.IntegerLookup(vocabulary=np.arange(VOCABULARY))(tokens)
    return mlp(keras, layers.Flatten()(layers.Embedding(VOCABULARY + 1, 16)(ids)))


def large_lookups(keras: Any) -> Any:
    layers = keras.layers

    def embedded(ids: Any) -> Any:
        rows = layers.IntegerLookup(vocabulary=known_ids(TABLE_ROWS - 1))(ids)
        return layers.Embedding(TABLE_ROWS, TABLE_WIDTH)(rows)

    inputs = {name: keras.Input((), dtype="int64", name=name) for name in ("user", "item")}
    features = layers.Concatenate()(list(map(embedded, inputs.values())))
    return keras.Model(inputs, mlp(keras, features))
