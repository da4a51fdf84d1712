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
from tfdist.diagnostics.advising.projection import Link, project
from tfdist.diagnostics.advising.setups import Setup
from tfdist.diagnostics.advising.trial import Trial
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


def on_one_worker(name: str) -> Trial:
    """Returns what `advise` measures with one of two workers' cores and rows, in float32."""
    workload, cores = WORKLOADS[name], os.sched_getaffinity(0)
    own = allot(2)[0].cores
    os.environ["TF_NUM_INTRAOP_THREADS"] = str(len(own))
    os.sched_setaffinity(0, own)
    try:
        data = tfdist.data.from_arrays(workload.data(workload.cpu_steps), workload.batch_size // 2)
        advice = tfdist.advise(functools.partial(build, name), data, verbose=False)
    finally:
        os.sched_setaffinity(0, cores)
    alike = Setup("cpu"), workload.batch_size // 2
    trials = [each for each in advice.trials if (each.setup, each.batch_size) == alike]
    return min(trials, key=lambda each: each.step_seconds)


def projected_rate(alone: Trial, network: Link | None = None) -> float:
    """Returns the rows a second that `advise` projects from that trial to two workers."""
    figures = alone.batch_size, alone.step_seconds, 0, alone.gradient_bytes
    return project(False, *figures, None, network)[0].examples_per_second


def main() -> None:
    names = ["tiny", "mlp", "cnn"]
    for name, rate in zip(names, run_on_cluster(measured, names)[0], strict=True):
        projected = projected_rate(on_one_worker(name))
        print(
            f"{name}: {projected:,.0f} projected, {rate:,.0f} measured, {projected / rate - 1:+.0%}"
        )


if __name__ == "__main__":
    main()
