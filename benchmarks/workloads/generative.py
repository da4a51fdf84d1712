"""A VAE and a GAN on small images, with steps of their own that are written for TensorFlow."""

from __future__ import annotations

import importlib
from typing import Any

IMAGE = (28, 28, 1)
LATENT = 16
_STRIDED = {"kernel_size": 3, "strides": 2, "padding": "same", "activation": "relu"}


def own_objective(keras: Any) -> dict[str, Any]:
    return {}  # The model's steps compute the loss.


def vae(keras: Any) -> Any:
    tf, ops = importlib.import_module("tensorflow"), keras.ops

    class Vae(keras.Model):
        """A convolutional variational autoencoder."""

        def __init__(self) -> None:
            super().__init__()
            self.encoder, self.decoder = _encoder(keras, 2 * LATENT), _decoder(keras)
            self.seeds = keras.random.SeedGenerator()
            self.mean_loss = keras.metrics.Mean(name="loss")
            self.built = True

        def call(self, images: Any) -> Any:
            return ops.sigmoid(self.decoder(self.encoder(images)[:, :LATENT]))

        def train_step(self, images: Any) -> dict[str, Any]:
            with tf.GradientTape() as tape:
                loss = self._negative_bound(images)
            weights = self.trainable_weights
            self.optimizer.apply(tape.gradient(loss, weights), weights)
            return {"loss": self.mean_loss(loss)}

        def test_step(self, images: Any) -> dict[str, Any]:
            return {"loss": self.mean_loss(self._negative_bound(images))}

        def _negative_bound(self, images: Any) -> Any:
            mean, log_variance = ops.split(self.encoder(images), 2, axis=1)
            noise = keras.random.normal(ops.shape(mean), dtype="float32", seed=self.seeds)
            logits = self.decoder(mean + ops.exp(log_variance / 2) * noise)
            errors = ops.binary_crossentropy(images, logits, from_logits=True)
            divergence = (ops.square(mean) + ops.exp(log_variance) - log_variance - 1) / 2
            return ops.mean(ops.sum(errors, axis=(1, 2, 3)) + ops.sum(divergence, axis=1))

    return Vae()


def gan(keras: Any) -> Any:
    tf, ops = importlib.import_module("tensorflow"), keras.ops

    class Gan(keras.Model):
        """A generator and a critic, each with an optimizer. It predicts the critic's scores.

        Neither side's loss need fall as they learn. So what it logs as "loss" is the distance
        between the mean fake image and the mean real one.
        """

        def __init__(self) -> None:
            super().__init__()
            self.critic, self.generator = _encoder(keras, 1), _decoder(keras)
            self.seeds = keras.random.SeedGenerator()
            self.means = [keras.metrics.Mean(name=n) for n in ("critic", "generator", "loss")]
            self.built = True

        def compile(self, optimizer: Any, **options: Any) -> None:
            super().compile(optimizer, **options)
            self.generator_optimizer = type(optimizer).from_config(optimizer.get_config())

        def call(self, images: Any) -> Any:
            return self.critic(images)

        def train_step(self, real: Any) -> dict[str, Any]:
            with tf.GradientTape(persistent=True) as tape:
                losses = self._contest(real)
            parts = self.critic.trainable_weights, self.generator.trainable_weights
            gradients = list(map(tape.gradient, losses[:2], parts))
            self.optimizer.apply(gradients[0], parts[0])
            self.generator_optimizer.apply(gradients[1], parts[1])
            return self._logged(losses)

        def test_step(self, real: Any) -> dict[str, Any]:
            return self._logged(self._contest(real))

        def _contest(self, real: Any) -> tuple[Any, Any, Any]:
            noise = keras.random.normal((ops.shape(real)[0], LATENT), seed=self.seeds)
            fake = ops.sigmoid(self.generator(noise))
            on_real, on_fake = self.critic(real), self.critic(fake)
            return (
                ops.mean(ops.softplus(-on_real) + ops.softplus(on_fake)),
                ops.mean(ops.softplus(-on_fake)),
                ops.mean(ops.abs(ops.mean(fake, axis=0) - ops.mean(real, axis=0))),
            )

        def _logged(self, losses: tuple[Any, ...]) -> dict[str, Any]:
            return {mean.name: mean(loss) for mean, loss in zip(self.means, losses, strict=True)}

    return Gan()


def _encoder(keras: Any, outputs: int) -> Any:
    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input(IMAGE),
            layers.Conv2D(32, **_STRIDED),
            layers.Conv2D(64, **_STRIDED),
            layers.Flatten(),
            layers.Dense(outputs, dtype="float32"),
        ]
    )


def _decoder(keras: Any) -> Any:
    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input((LATENT,)),
            layers.Dense(7 * 7 * 64, activation="relu"),
            layers.Reshape((7, 7, 64)),
            layers.Conv2DTranspose(64, **_STRIDED),
            layers.Conv2DTranspose(32, **_STRIDED),
            layers.Conv2D(1, 3, padding="same", dtype="float32"),
        ]
    )
