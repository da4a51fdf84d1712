"""Trains a fresh model on the sample for a moment, and times it."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import resource
import statistics
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import psutil
import tensorflow as tf

from tfdist.diagnostics.advising.noise import measure_noise_scale
from tfdist.diagnostics.advising.sample import Sample
from tfdist.diagnostics.advising.setups import Setup
from tfdist.engine.cache import ModelCache
from tfdist.machine.cores import usable_cores
from tfdist.training import fit

_SECONDS_PER_EPOCH = 0.2
_SECONDS_OF_TIMING = 1.2
_MOST_STEPS = 2048


@dataclasses.dataclass(frozen=True)
class Trial:
    """What was measured for one setup and batch size."""

    setup: Setup
    batch_size: int
    step_seconds: float = math.inf
    start_seconds: float = 0  # Building, tracing and compiling.
    problem: str = ""
    out_of_memory: bool = False
    used_xla: bool = False
    gradient_bytes: int = 0
    peak_bytes: int = 0
    memory: str = ""  # What each replica needs besides activations, as the plan says it.
    noise_scale: float | None = None
    doubt: float = 1  # An idle machine's step may be so many times as fast.


@dataclasses.dataclass(frozen=True)
class Bench:
    """A way to build the model, and the sample that trials train it on."""

    build_model: Callable[[], Any]
    sample: Sample

    def run(self, setup: Setup, batch_size: int, noise_seconds: float) -> Trial:
        began = time.perf_counter()
        try:
            model = setup.build(self.build_model)
            untrained = [(each, each.numpy()) for each in model.weights] if noise_seconds else []
            trial = self._timed(model, setup, batch_size, began)
        except tf.errors.ResourceExhaustedError:
            return Trial(setup, batch_size, problem="out of memory", out_of_memory=True)
        if noise_seconds and not trial.problem:
            for variable, value in untrained:
                variable.assign(value)
            steps = int(noise_seconds / trial.step_seconds)
            with contextlib.suppress(tf.errors.ResourceExhaustedError):  # It runs eagerly.
                noise = measure_noise_scale(model, setup, self.sample, steps)
                trial = dataclasses.replace(trial, noise_scale=noise)
        return trial

    def _timed(self, model: keras.Model, setup: Setup, batch_size: int, began: float) -> Trial:
        data = self.sample.as_input(batch_size)
        losses: list[float] = []

        def epochs_of(steps: int, epochs: int) -> list[float]:
            ticks: list[float] = []

            def tick(*_: Any) -> None:
                ticks.append(time.perf_counter())

            clock = keras.callbacks.LambdaCallback(on_train_begin=tick, on_epoch_end=tick)
            history = fit(
                model,
                data,
                steps_per_epoch=steps,
                epochs=epochs,
                micro_batch_size=setup.micro_batch_size,
                verbose=0,
                callbacks=[clock],
            )
            losses.extend(history.history.get("loss", ()))
            return list(np.diff(ticks) / steps)

        step, doubt = epochs_of(1, 2)[1], 1.0
        start = time.perf_counter() - began - 2 * step
        if setup.device == "gpu":  # Tuning the kernels took more than training will.
            tf.config.experimental.reset_memory_stats("GPU:0")
        # An epoch has a cost of its own, which a short one shows and a long one hides.
        longest, steps = min(self.sample.steps_per_epoch or _MOST_STEPS, _MOST_STEPS), 0
        while step < _SECONDS_OF_TIMING:
            before, steps = steps, min(math.ceil(_SECONDS_PER_EPOCH / step), longest)
            if settled := steps <= 2 * before or steps == longest or step > _SECONDS_PER_EPOCH / 4:
                count = min(max(int(_SECONDS_OF_TIMING / (step * steps)), 2), 30)
            before_epochs = _core_seconds()
            times = epochs_of(steps, count if settled else 2)
            step = min(statistics.median(times), statistics.median(times[1:]))
            doubt = doubt_of(step / min(times), *(_core_seconds() - before_epochs))
            start += max(times[0] - 2 * step, 0) * steps
            if settled:
                break
        if setup.precision and not np.isfinite(losses).all():
            return Trial(setup, batch_size, problem="the loss is not finite")
        return Trial(
            setup,
            batch_size,
            float(step),
            float(start),
            used_xla=ModelCache.of(model).uses_xla,
            gradient_bytes=sum(w.numpy().nbytes for w in model.trainable_weights),
            memory=ModelCache.of(model).plan("train").memory.reason,
            peak_bytes=_peak_bytes(setup),
            doubt=doubt,
        )


def doubt_of(spread: float, others: float, total: float) -> float:
    """From the epochs' spread, and the core seconds that other processes took of the total.

    A steady load shows in no spread. It counts twice, since threads also wait for each other.
    """
    free = min(max(1 - others / max(total, 1e-3), 0.1), 1)
    return float(max(spread, free**-2))


def _core_seconds() -> np.ndarray:
    """Running totals for this process's cores: those that others have used, and all."""
    every = psutil.cpu_times(percpu=True)
    own = [every[core] for core in usable_cores() if core < len(every)]
    total = sum(map(sum, own))
    idle = sum(each.idle + getattr(each, "iowait", 0) for each in own)
    return np.array([total - idle - time.process_time(), total])


def _peak_bytes(setup: Setup) -> int:
    if setup.device == "gpu":
        return int(tf.config.experimental.get_memory_info("GPU:0")["peak"])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
