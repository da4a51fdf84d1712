"""The peer that an expert writes by hand: `strategy.run` inside `tf.range`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf


def train(
    model: keras.Model,
    strategy: tf.distribute.Strategy,
    data: tuple[np.ndarray, np.ndarray],
    batch_size: int,
    epochs: int,
    end_epoch: Callable[[Any], None],
) -> None:
    rows = len(data[0])
    dataset = tf.data.Dataset.from_tensor_slices(data).shuffle(rows, seed=0).repeat()
    batches = dataset.batch(batch_size, drop_remainder=True).prefetch(tf.data.AUTOTUNE)
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    batches = batches.with_options(options)
    iterator = iter(strategy.experimental_distribute_dataset(batches))
    with strategy.scope():
        model.optimizer.build(model.trainable_variables)
        mean_loss = keras.metrics.Mean()
        accuracy = keras.metrics.SparseCategoricalAccuracy()

    def step(x: tf.Tensor, y: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            logits = model(x, training=True)
            losses = keras.losses.sparse_categorical_crossentropy(y, logits, from_logits=True)
            loss = tf.reduce_mean(losses) / strategy.num_replicas_in_sync
        weights = model.trainable_variables
        model.optimizer.apply(tape.gradient(loss, weights), weights)
        mean_loss.update_state(losses)
        accuracy.update_state(y, logits)

    @tf.function
    def epoch() -> None:
        for _ in tf.range(rows // batch_size):
            strategy.run(step, next(iterator))

    for _ in range(epochs):
        mean_loss.reset_state()
        accuracy.reset_state()
        epoch()
        end_epoch(mean_loss.result())
