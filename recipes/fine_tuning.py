"""Fine-tunes a pretrained text model on every GPU, or on two virtual CPUs.

python -m recipes.fine_tuning
python -m recipes.fine_tuning --csv=tickets.csv --text=body --label=team --lora_rank=8
"""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf
from absl import flags

import tfdist
from recipes import bundled, command
from tfdist.common.extras import require
from tfdist.data import Pipeline

MODEL = "hf://distilbert/distilbert-base-uncased"

_MODEL = flags.DEFINE_string("model", MODEL, "A KerasHub preset of BERT's kind.")
_CSV = flags.DEFINE_string("csv", None, "Your own texts; by default, reviews of films.")
_TEXT = flags.DEFINE_string("text", "text", "The column of texts.")
_LABEL = flags.DEFINE_string("label", "label", "The column of classes.")
_ROWS = flags.DEFINE_integer("rows", None, "Trains on only so many texts.", lower_bound=10)
_LORA_RANK = flags.DEFINE_integer("lora_rank", None, "Trains adapters only.", lower_bound=1)
_EPOCHS = flags.DEFINE_integer("epochs", 2, "The epochs to train for.", lower_bound=1)
_BATCH_SIZE = flags.DEFINE_integer("batch_size", 32, "Rows over all replicas.", lower_bound=1)
_MAX_LENGTH = flags.DEFINE_integer("max_length", 128, "The most tokens of a text.", lower_bound=4)


def load(
    csv: str | None = None, text: str = "text", label: str = "label", batch_size: int = 32
) -> Pipeline:
    file = csv or bundled.film_reviews()
    texts = tfdist.data.from_csv(file, batch_size, features=text, label=label)
    if not csv:
        texts = texts.subset(texts.column("source") == "rotten_tomatoes")
    if texts.element_spec[0].dtype != tf.string or not texts.element_spec[1].dtype.is_integer:
        raise ValueError(
            f"Column {text!r} must hold texts, and {label!r} classes. Pass --text and --label."
        )
    return texts


def some_of(texts: Pipeline, rows: int | None) -> Pipeline:
    """About so many texts, with the same share of each class."""
    if not rows or rows >= texts.num_rows:
        return texts
    return texts.split(rows / texts.num_rows, stratify=True)[0]


def tokenized(texts: Pipeline, preprocessor: keras.Layer) -> Pipeline:
    """The preprocessor pads every text to its full length. This pads each batch to its own."""

    def unpadded(text: Any, label: Any) -> Any:
        x = preprocessor(text)
        mask = tf.cast(x["padding_mask"], tf.bool)
        return {name: tf.ragged.boolean_mask(each, mask) for name, each in x.items()}, label

    # Which id pads makes no difference, since the mask is padded with false.
    tokens = texts.map(unpadded, batched=True)
    return tokens.padded(max_length=preprocessor.sequence_length, by_length=True)


def build_model(name: str, classes: int, steps: int, lora_rank: int | None = None) -> keras.Model:
    task = require("keras_hub", "text").models.TextClassifier
    model = task.from_preset(name, num_classes=classes)
    if lora_rank:
        model.backbone.enable_lora(lora_rank)
    peak, warmup = 5e-4 if lora_rank else 5e-5, steps // 10
    rate = keras.optimizers.schedules.CosineDecay(
        peak / 10, steps - warmup, warmup_target=peak, warmup_steps=warmup
    )
    model.compile(
        keras.optimizers.AdamW(rate, weight_decay=0.01, global_clipnorm=1.0),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    return model


def train(
    texts: Pipeline,
    strategy: tf.distribute.Strategy,
    name: str = MODEL,
    epochs: int = 2,
    max_length: int = 128,
    lora_rank: int | None = None,
) -> keras.Model:
    """Returns the task with its preprocessor, so that it takes raw text."""
    classes = 1 + max(texts.class_weights())
    with strategy.scope():
        model = tfdist.attach(build_model(name, classes, epochs * texts.steps_per_epoch, lora_rank))
    preprocessor, model.preprocessor = model.preprocessor, None
    preprocessor.sequence_length = max_length
    model.fit(tokenized(texts, preprocessor), epochs=epochs, verbose=2)
    model.preprocessor = preprocessor
    return model


def accuracy(model: keras.Model, texts: Pipeline) -> float:
    """The share of `texts` that the model classifies rightly, in batches of their own lengths."""
    preprocessor, model.preprocessor = model.preprocessor, None
    try:
        scores = model.evaluate(tokenized(texts, preprocessor), verbose=0, return_dict=True)
    finally:
        model.preprocessor = preprocessor
    return float(scores["accuracy"])


def main() -> None:
    strategy = command.strategy(replicas=2)
    with command.explaining_bad_input():
        require("keras_hub", "text")
        texts = load(_CSV.value, _TEXT.value, _LABEL.value, _BATCH_SIZE.value)
        seen, held_out = texts.split(0.9, stratify=True)
        seen = some_of(seen, _ROWS.value)
    model = train(seen, strategy, _MODEL.value, _EPOCHS.value, _MAX_LENGTH.value, _LORA_RANK.value)
    score = accuracy(model, held_out)
    if tfdist.is_chief():
        print(f"Held-out accuracy: {score:.2%} on {held_out.num_rows} texts")


if __name__ == "__main__":
    command.run(main)
