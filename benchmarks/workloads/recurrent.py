"""Recurrent classifiers of token sequences."""

from __future__ import annotations

from typing import Any

from benchmarks.workloads.synthetic import VOCABULARY
from benchmarks.workloads.workload import CLASSES

WIDTH = 128


def bilstm(keras: Any, tokens: Any) -> Any:
    layers = keras.layers
    x = layers.Embedding(VOCABULARY, WIDTH)(tokens)
    x = layers.Bidirectional(layers.LSTM(WIDTH, return_sequences=True))(x)
    x = layers.Bidirectional(layers.LSTM(WIDTH))(x)
    return layers.Dense(CLASSES, dtype="float32")(x)


def gru(keras: Any, tokens: Any) -> Any:
    layers = keras.layers
    x = layers.Embedding(VOCABULARY, WIDTH)(tokens)
    x = layers.GRU(2 * WIDTH)(layers.GRU(2 * WIDTH, return_sequences=True)(x))
    return layers.Dense(CLASSES, dtype="float32")(x)
