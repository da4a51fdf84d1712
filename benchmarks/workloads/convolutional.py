"""Convolutional classifiers, and a U-Net."""

from __future__ import annotations

from typing import Any

from benchmarks.workloads.workload import CLASSES, classifying

UNET_WIDTHS = (32, 64, 128, 256)
MOST_TURN, MOST_ZOOM = 0.1, 0.1  # As shares of a full circle, and of the image's side.


def cnn(keras: Any, x: Any) -> Any:
    layers = keras.layers
    for width in (32, 64):
        x = layers.MaxPooling2D()(layers.Conv2D(width, 3, activation="relu")(x))
    return layers.Dense(CLASSES)(layers.Flatten()(x))


def unet(keras: Any, x: Any) -> Any:
    layers = keras.layers

    def level(x: Any, width: int) -> Any:
        for _ in range(2):
            x = layers.Conv2D(width, 3, padding="same", use_bias=False)(x)
            x = layers.ReLU()(layers.BatchNormalization()(x))
        return x

    skips = []
    for width in UNET_WIDTHS[:-1]:
        skips.append(level(x, width))
        x = layers.MaxPooling2D()(skips[-1])
    x = level(x, UNET_WIDTHS[-1])
    for skip in reversed(skips):
        x = layers.Conv2DTranspose(skip.shape[-1], 2, strides=2)(x)
        x = level(layers.Concatenate()([x, skip]), skip.shape[-1])
    return layers.Conv2D(CLASSES, 1, dtype="float32")(x)


def focal_objective(keras: Any) -> dict[str, Any]:
    ops = keras.ops

    def focal_loss(labels: Any, logits: Any) -> Any:
        surprise = ops.sparse_categorical_crossentropy(labels, logits, from_logits=True)
        return ops.mean(ops.square(1 - ops.exp(-surprise)) * surprise)

    return {**classifying(keras), "loss": focal_loss}


def resnet50(keras: Any, x: Any) -> Any:
    features = keras.applications.ResNet50(include_top=False, weights=None, pooling="avg")(x)
    return keras.layers.Dense(CLASSES, dtype="float32")(features)


def augmented(keras: Any, x: Any) -> Any:
    layers = keras.layers
    x = layers.RandomZoom(MOST_ZOOM)(layers.RandomRotation(MOST_TURN)(layers.RandomFlip()(x)))
    base = keras.applications.MobileNetV2(
        x.shape[1:], include_top=False, weights=None, pooling="avg"
    )
    return layers.Dense(CLASSES, dtype="float32")(base(x))
