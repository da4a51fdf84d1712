"""Trains an image classifier on every GPU, or on two virtual CPUs.

python -m recipes.classify
python -m recipes.classify --dataset=fashion-mnist --epochs=8
"""

from __future__ import annotations

import keras
import tensorflow as tf
from absl import flags

import tfdist
from recipes import command, image_data

_DATASET = flags.DEFINE_string(
    "dataset", "digits", "digits, fashion-mnist, a folder of IDX files, or a TFDS name."
)
_EPOCHS = flags.DEFINE_integer("epochs", 40, "The most epochs to train for.", lower_bound=1)
_BATCH_SIZE = flags.DEFINE_integer("batch_size", 32, "Rows for each replica.", lower_bound=1)

BASE_BATCH_SIZE = 32


def build_model(data: image_data.ImageData) -> keras.Model:
    images = data.train[0]
    model = keras.Sequential(
        [
            keras.Input(images.shape[1:]),
            keras.layers.Rescaling(1 / float(images.max())),
            keras.layers.Conv2D(32, 3, padding="same", activation="relu"),
            keras.layers.MaxPooling2D(),
            keras.layers.Conv2D(64, 3, padding="same", activation="relu"),
            keras.layers.MaxPooling2D(),
            keras.layers.Flatten(),
            keras.layers.Dense(128, activation="relu"),
            keras.layers.Dropout(0.3),
            keras.layers.Dense(data.classes),
        ]
    )
    model.compile(
        keras.optimizers.Adam(1e-3),  # As tuned for BASE_BATCH_SIZE.
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    return model


def train(
    data: image_data.ImageData,
    strategy: tf.distribute.Strategy,
    epochs: int = 40,
    batch_size_per_replica: int = BASE_BATCH_SIZE,
) -> keras.Model:
    batch_size = batch_size_per_replica * strategy.num_replicas_in_sync
    with strategy.scope():
        model = build_model(data)
    tfdist.fit(
        model,
        tfdist.data.from_arrays(data.train, batch_size),
        validation_data=data.validation,
        epochs=epochs,
        verbose=2,
        callbacks=[
            tfdist.callbacks.Warmup(BASE_BATCH_SIZE, epochs=min(3, epochs / 4)),
            tfdist.callbacks.EarlyStopping(patience=6),
        ],
    )
    return model


def main() -> None:
    strategy = command.strategy(replicas=2)
    with command.explaining_bad_input():
        data = image_data.load(_DATASET.value)
    model = train(data, strategy, _EPOCHS.value, _BATCH_SIZE.value)
    scores = tfdist.evaluate(model, *data.test, batch_size=256, verbose=0, return_dict=True)
    if tfdist.is_chief():
        print(f"Held-out accuracy: {scores['accuracy']:.2%} on {len(data.test[1])} images")


if __name__ == "__main__":
    command.run(main)
