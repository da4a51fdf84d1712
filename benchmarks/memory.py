"""How the memory of a process grows with a large array, with epochs, and with calls of `fit`.

With `--weights`, how much of it each weight of a large model takes on each replica.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import dataclasses
import functools
import math
import resource
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import psutil
import tensorflow as tf

import tfdist
from benchmarks.workloads import WORKLOADS, dense, synthetic
from benchmarks.workloads.workload import functional


def _megabytes() -> np.ndarray:
    """Returns the megabytes in use on the host, and on all GPUs."""
    gpus = tf.config.list_logical_devices("GPU")
    on_gpus = sum(tf.config.experimental.get_memory_info(gpu.name)["current"] for gpu in gpus)
    return np.array([psutil.Process().memory_info().rss, on_gpus]) / 1e6


def _peak_during(work: Callable[[], object]) -> float:
    peak = 0.0
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        done = thread.submit(work)
        while concurrent.futures.wait([done], timeout=0.002).not_done:
            peak = max(peak, psutil.Process().memory_info().rss / 1e6)
        done.result()
    return peak


def _say(what: str, growth: np.ndarray) -> None:
    print(f"{what}: {growth[0]:+.0f} MB on the host, {growth[1]:+.0f} MB on GPUs", flush=True)


def _measure_weights(millions: float, layers: int = 12) -> None:
    """Builds and trains an MLP with Adam. The peak is the kernel's count, which misses nothing."""
    width = math.isqrt(int(millions * 1e6) // layers)
    workload = dataclasses.replace(
        WORKLOADS["mlp"],
        model=functional(functools.partial(dense.mlp, widths=(width,) * layers), (width,)),
        draw=functools.partial(synthetic.patterns, (width,)),
    )
    x, y = workload.data(3)
    before = psutil.Process().memory_info().rss
    with tfdist.get_strategy().scope():
        model = workload.compiled(keras)
    tfdist.fit(model, x, y, batch_size=workload.batch_size, epochs=2, verbose=0)
    growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    weights, replicas = model.count_params(), model.distribute_strategy.num_replicas_in_sync
    print(
        f"{weights / 1e6:.1f}M weights on {replicas} replicas: {growth / 1e6:+.0f} MB at the "
        f"host's peak, {growth / weights / replicas:.1f} bytes a weight on each"
    )


def _measure_growth(megabytes: int) -> None:
    workload = WORKLOADS["mlp"]
    x, y = workload.data(20)
    with tfdist.get_strategy().scope():
        model = workload.compiled(keras)
    options: dict[str, Any] = {"batch_size": 128, "verbose": 0, "validation_split": 0.2}

    readings: list[np.ndarray] = []
    read = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: readings.append(_megabytes()))
    tfdist.fit(model, x, y, epochs=110, callbacks=[read], **options)
    _say("100 epochs, after the first 10", readings[-1] - readings[9])

    readings.clear()
    for _ in range(22):
        tfdist.fit(model, x, y, callbacks=[read], **options)
    _say("20 calls of fit, after the first 2", readings[-1] - readings[1])

    for dtype in ("float32", "float64", "uint8"):
        # A whole number of the batches that are compiled already, on both sides of the split.
        rows = megabytes * 10**6 // np.ones(x.shape[1:], dtype).nbytes // len(x) * len(x)
        tfdist.fit(model, x.astype(dtype), y, **options)
        large, labels = np.ones((rows, *x.shape[1:]), dtype), np.resize(y, rows)
        before = _megabytes()[0]
        peak = _peak_during(
            functools.partial(tfdist.fit, model, large, labels, epochs=2, **options)
        )
        print(f"{large.nbytes / 1e6:.0f} MB of {dtype}: {peak - before:+.0f} MB at the host's peak")
        del large


def main(devices: int, megabytes: int, weights: float | None) -> None:
    if devices > 1:
        tfdist.virtual_devices(devices)
    if weights:
        _measure_weights(weights)
    else:
        _measure_growth(megabytes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=1, help="virtual ones")
    parser.add_argument("--megabytes", type=int, default=400, help="of the large array")
    parser.add_argument("--weights", type=float, help="in millions")
    main(**vars(parser.parse_args()))
