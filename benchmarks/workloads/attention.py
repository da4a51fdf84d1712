"""Transformers: two of KerasHub's, and others made of Keras's own layers."""

from __future__ import annotations

import dataclasses
from typing import Any

from benchmarks.workloads.synthetic import VOCABULARY
from benchmarks.workloads.workload import CLASSES, classifying
from tfdist.common.extras import require

DROPOUT = 0.1


@dataclasses.dataclass(frozen=True)
class Size:
    """A transformer's dimensions. Its feed-forward layers are four times as wide."""

    blocks: int
    width: int
    heads: int
    words: int = VOCABULARY


GPT2 = Size(blocks=12, width=768, heads=12, words=50257)
BERT = Size(blocks=12, width=768, heads=12, words=30522)
MEDIUM = Size(blocks=4, width=256, heads=4)
SMALL = Size(blocks=2, width=128, heads=4)
TINY = Size(blocks=2, width=64, heads=2)
VIT = Size(blocks=6, width=192, heads=3)
TRANSLATOR = Size(blocks=3, width=256, heads=4, words=1000)
_PATCH = 8


def gpt2(length: int, keras: Any) -> Any:
    models = require("keras_hub", "hub").models
    backbone = models.GPT2Backbone(**_for_hub(GPT2), max_sequence_length=max(length, 1024))
    return models.GPT2CausalLM(backbone, preprocessor=None)


def next_word_objective(keras: Any) -> dict[str, Any]:
    return {"loss": classifying(keras)["loss"]}  # KerasHub adds the accuracy.


def bert(keras: Any) -> Any:
    models = require("keras_hub", "hub").models
    backbone = models.BertBackbone(**_for_hub(BERT))
    return models.BertTextClassifier(backbone, CLASSES, preprocessor=None, dropout=DROPOUT)


def _for_hub(size: Size) -> dict[str, Any]:
    return {
        "vocabulary_size": size.words,
        "num_layers": size.blocks,
        "num_heads": size.heads,
        "hidden_dim": size.width,
        "intermediate_dim": 4 * size.width,
        "dropout": DROPOUT,
    }


def classifier(size: Size, keras: Any, tokens: Any, mask_zero: bool = False) -> Any:
    x = keras.layers.Embedding(size.words, size.width, mask_zero=mask_zero)(tokens)
    return _pooled_logits(keras, _encoded(size, keras, x))


def vit(keras: Any, images: Any) -> Any:
    layers = keras.layers
    patches = layers.Conv2D(VIT.width, _PATCH, strides=_PATCH)(images)
    x = _with_positions(keras, layers.Reshape((-1, VIT.width))(patches))
    for _ in range(VIT.blocks):
        normal = layers.LayerNormalization()(x)
        x = _added(keras, x, _attention(VIT, keras, dropout=DROPOUT)(normal, normal))
        x = _added(keras, x, _mixed(keras, layers.LayerNormalization()(x), "gelu"))
    return _pooled_logits(keras, layers.LayerNormalization()(x))


def encoder_decoder(length: int, keras: Any) -> Any:
    layers, size = keras.layers, TRANSLATOR
    lengths = {"source": length, "target": 3 * length // 4}
    inputs = {name: keras.Input((n,), dtype="int32", name=name) for name, n in lengths.items()}
    source, x = (
        _with_positions(keras, layers.Embedding(size.words, size.width, mask_zero=True)(tokens))
        for tokens in inputs.values()
    )
    memory, present = _encoded(size, keras, source), keras.ops.not_equal(inputs["source"], 0)
    for _ in range(size.blocks):
        x = _normalised(keras, x, _attention(size, keras)(x, x, use_causal_mask=True))
        x = _normalised(keras, x, _attention(size, keras)(x, memory, value_mask=present))
        x = _normalised(keras, x, _mixed(keras, x, "relu"))
    return keras.Model(inputs, layers.Dense(size.words, dtype="float32")(x))


def _encoded(size: Size, keras: Any, x: Any) -> Any:
    for _ in range(size.blocks):
        x = _normalised(keras, x, _attention(size, keras)(x, x))
        x = _normalised(keras, x, _mixed(keras, x, "relu"))
    return x


def _attention(size: Size, keras: Any, **options: Any) -> Any:
    return keras.layers.MultiHeadAttention(size.heads, size.width // size.heads, **options)


def _mixed(keras: Any, x: Any, activation: str) -> Any:
    dense, width = keras.layers.Dense, x.shape[-1]
    return dense(width)(dense(4 * width, activation=activation)(x))


def _added(keras: Any, x: Any, change: Any) -> Any:
    class Residual(keras.layers.Layer):
        """Adds a change to `x`, and passes on the change's mask.

        Attention strips the masks from its inputs, so after `Add` the padding would count.
        """

        def call(self, pair: list[Any]) -> Any:
            return pair[0] + pair[1]

        def compute_mask(self, pair: list[Any], masks: list[Any] | None = None) -> Any:
            return masks[1] if masks else None

    return Residual()([x, keras.layers.Dropout(DROPOUT)(change)])


def _normalised(keras: Any, x: Any, change: Any) -> Any:
    return keras.layers.LayerNormalization()(_added(keras, x, change))


def _pooled_logits(keras: Any, x: Any) -> Any:
    return keras.layers.Dense(CLASSES, dtype="float32")(keras.layers.GlobalAveragePooling1D()(x))


def _with_positions(keras: Any, x: Any) -> Any:
    class Positions(keras.layers.Layer):
        """Adds a learned vector to each position, and passes the mask on."""

        def __init__(self) -> None:
            super().__init__()
            self.supports_masking = True

        def build(self, shape: tuple[int, ...]) -> None:
            self.table = self.add_weight(shape=shape[1:], initializer="random_normal")

        def call(self, x: Any) -> Any:
            return x + self.table

    return Positions()(x)
