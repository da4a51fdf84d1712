"""Compares the projection of `advise` to two workers with a run of two, each on half the cores."""

from __future__ import annotations

import functools
import os
import statistics
from typing import Any

import keras

import tfdist
from benchmarks.advice import build
from benchmarks.workloads import WORKLOADS
from tfdist.launch.resources import allot
from tfdist.testing import run_on_cluster


def measured(names: list[str]) -> list[float]:
    def rate(name: str) -> float:
        workload, rates = WORKLOADS[name], []

        def note(_: int, logs: dict[str, Any]) -> None:
            rates.append(logs["examples_per_second"])

        with tfdist.get_strategy().scope():
            model = build(name)
        x, y = workload.data(workload.cpu_steps)
        watch = keras.callbacks.LambdaCallback(on_epoch_end=note)
        tfdist.fit(
            model, x, y, batch_size=workload.batch_size, epochs=4, verbose=0, callbacks=watch
        )
        return float(statistics.median(rates[1:]))

    return list(map(rate, names))


def main() -> None:
    names = ["tiny", "mlp", "cnn"]
    rates = run_on_cluster(measured, names)[0]
    one_worker = allot(2)[0]
    os.sched_setaffinity(0, one_worker.cores)
    os.environ["TF_NUM_INTRAOP_THREADS"] = str(len(one_worker.cores))
    for name, rate in zip(names, rates, strict=True):
        workload = WORKLOADS[name]
        data = tfdist.data.from_arrays(workload.data(workload.cpu_steps), workload.batch_size // 2)
        advice = tfdist.advise(functools.partial(build, name), data, verbose=False)
        projected = advice.projections[0].examples_per_second
        print(
            f"{name}: {projected:,.0f} projected, {rate:,.0f} measured, {projected / rate - 1:+.0%}"
        )


if __name__ == "__main__":
    main()
