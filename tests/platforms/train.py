"""The one script that every platform runs. Its first argument is a folder for the results."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import keras
import numpy as np

import tfdist


def train(strategy, callbacks=()):
    x, y = np.split(np.random.default_rng(0).normal(size=(37, 6)), [4], axis=1)
    keras.utils.set_random_seed(0)
    with strategy.scope():
        stack = keras.layers.Dense(6), keras.layers.Dropout(0.2), keras.layers.Dense(2)
        model = keras.Sequential([keras.Input((4,)), *stack])
        model.compile(keras.optimizers.SGD(0.05, momentum=0.9), "mse", metrics=["mae"])
    options = {"batch_size": 8, "micro_batch_size": 4, "epochs": 3, "verbose": 0}
    tfdist.fit(model, x, y, callbacks=callbacks, **options)
    return model


class KillOnce(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        if (
            epoch == 1
            and not tfdist.is_chief()
            and not (killed := Path(sys.argv[1], "killed")).exists()
        ):
            killed.touch()
            os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    on_vertex = "AIP_MODEL_DIR" in os.environ
    callbacks = [tfdist.callbacks.Checkpoint(every_steps=2), KillOnce()] if on_vertex else []
    model = train(strategy := tfdist.get_strategy(), callbacks)
    if on_vertex:
        tfdist.export(model)
        time.sleep(0 if tfdist.is_chief() else 3)  # The job would end with a chief that left now.
    result = [
        strategy.num_replicas_in_sync,
        sys.argv[2:],
        [w.tolist() for w in model.get_weights()],
    ]
    Path(sys.argv[1], f"chief-{tfdist.is_chief()}").write_text(json.dumps(result))
