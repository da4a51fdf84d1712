"""Times the 900-point network as advised, and under stock Keras on the GPU, compiling included."""

from __future__ import annotations

import time

import numpy as np
import tensorflow as tf

import tfdist
from recipes import autoregression
from tfdist.strategies.devices import best_devices

EPOCHS = 200


def main() -> None:
    windows = np.lib.stride_tricks.sliding_window_view(
        autoregression.read("sine").astype("float32"), autoregression.LAGS + 1
    )
    x, y = windows[:, :-1], windows[:, -1:]
    advice = tfdist.advise(autoregression.build_model, (x, y), epochs=EPOCHS)
    device = best_devices()[0]
    with tf.device(device):
        tf.zeros(()).numpy()  # Starting the device is no part of either side.

    started = time.perf_counter()
    model = advice.best.build(autoregression.build_model)
    ours = tfdist.fit(model, x, y, epochs=EPOCHS, verbose=0).history["loss"][-1]
    middle = time.perf_counter()
    with tf.distribute.OneDeviceStrategy(device).scope():
        model = autoregression.build_model()
    theirs = model.fit(x, y, epochs=EPOCHS, verbose=0).history["loss"][-1]
    advised, stock = middle - started, time.perf_counter() - middle
    print(f"\ntfdist on {advice.best}: {advised:.2f} s, to a loss of {ours:.2g}")
    print(f"stock on {device}: {stock:.2f} s, to a loss of {theirs:.2g}; {stock / advised:.1f}x")


if __name__ == "__main__":
    main()
