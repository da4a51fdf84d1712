"""A worker of the tests on hosts. Its arguments are a folder, and the parts to run in turn."""

import pickle
import sys
import time
from pathlib import Path

import keras

import tfdist
from tests.checkpoints.support import At, X, Y, new, plain_fit, rich_model
from tests.support import assert_fits_like_keras, compiled, mlp, normal

READY_FOR_THE_CUT = "ready for the cut"


def main(folder, parts):
    strategy = tfdist.multi_worker()
    own = folder / ("chief" if tfdist.is_chief() else "other")

    def await_the_cut():
        print(READY_FOR_THE_CUT)
        while not (folder / "cut").exists():
            time.sleep(0.01)

    def train(name, step_of_cut=None):
        steps = []
        result = plain_fit(
            new(rich_model, strategy),
            tfdist.callbacks.Checkpoint(own / name, every_steps=2),
            At(step_of_cut, await_the_cut),
            keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: steps.append(1)),
        )
        (own / f"{name}.result").write_bytes(pickle.dumps((result, len(steps))))

    def send_for_ever():
        """On a slow link it is nearly always sending gradients, inside the compiled loop."""
        model = new(lambda: compiled(keras.layers.Dense(999), shape=(999,)), strategy)
        rows = normal(99, 999)
        ready = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: print(READY_FOR_THE_CUT))
        plain_fit(model, ready, x=rows, y=rows, epochs=10**6)

    built = []
    own.mkdir(exist_ok=True)
    for part in parts:
        {
            "like-keras": lambda: assert_fits_like_keras(mlp, X, Y, on=strategy),
            "unharmed": lambda: train("unharmed"),
            "harmed": lambda: train("harmed", 5),
            "resumed": lambda: train("harmed"),
            "sending": send_for_ever,
            "build": lambda: built.append(new(mlp, strategy)),
            "fit": lambda: plain_fit(built.pop()),
            "cut": await_the_cut,
        }[part]()
        print(f"finished {part}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
