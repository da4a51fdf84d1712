"""`advise`, and its choice of the trials to run before the deadline."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import psutil
import tensorflow as tf

from tfdist.common.arguments import optional_whole_number
from tfdist.common.log import log
from tfdist.diagnostics.advising import limits
from tfdist.diagnostics.advising.advice import Advice, Limit
from tfdist.diagnostics.advising.isolation import Isolation
from tfdist.diagnostics.advising.projection import project
from tfdist.diagnostics.advising.sample import Sample, take_sample
from tfdist.diagnostics.advising.setups import Setup
from tfdist.diagnostics.advising.trial import Bench, Trial
from tfdist.feeds.inputs import is_batched
from tfdist.machine.cores import CORES
from tfdist.strategies.devices import best_devices, device_type, memory_of_a_gpu

_WORTHWHILE = 1.05  # A set-up must gain this much on a plainer one.
_WORTH_ANOTHER_PRECISION = 1.1
_LONGEST_STEP_TO_TRY_A_CPU = 0.002
_MOST_REPEATS = 3
_MOST_ROWS = 1 << 20


def advise(
    build_model: Callable[[], Any],
    data: Any,
    *,
    batch_size: int | None = None,
    epochs: int | None = None,
    max_seconds: float = 300,
    verbose: bool = True,
) -> Advice:
    """Measures the ways to train a model here, and says which is fastest and what limits it.

    The trials run in another process, so call it before anything uses the GPU.

    Args:
        build_model: Makes and compiles a new model on each call.
        data: A `Pipeline`, `(x, y)`, a `tf.data.Dataset` or a `PyDataset`.
        batch_size: The rows in a step, over all replicas. Only arrays need it.
        epochs: How many epochs you plan. With it, the time to compile counts too.
        max_seconds: Trials that do not fit into this time are left out, and named.
        verbose: Whether to print the report.

    Returns:
        The findings. `advice.best.build(build_model)` builds the model on the fastest set-up.
    """
    if isinstance(build_model, keras.Layer) or not callable(build_model):
        raise TypeError(
            f"build_model is a {type(build_model).__name__}. Pass a function that makes and "
            "compiles the model, so that each trial gets its own."
        )
    if not 0 < max_seconds < math.inf:
        raise ValueError(f"max_seconds={max_seconds!r} is not valid. Pass a number above 0.")
    epochs = optional_whole_number("epochs", epochs)
    deadline = time.monotonic() + max_seconds
    sample = take_sample(data, batch_size, min(max_seconds / 20, 5))
    with contextlib.closing(Isolation(Bench(build_model, sample), deadline)) as isolation:
        search = _Search(isolation, sample, deadline, epochs, verbose)
        builder = getattr(build_model, "__name__", "")
        arguments = "data" if is_batched(data) else f"*data, batch_size={sample.batch_size}"
        advice = search.run(
            builder if builder.isidentifier() else "build_model",
            arguments + f", epochs={epochs}" * bool(epochs),
        )
    if verbose:
        print(advice)
    return advice


class _Search:
    """The trials of one call of `advise`, each chosen from the results so far."""

    def __init__(
        self,
        isolation: Isolation,
        sample: Sample,
        deadline: float,
        epochs: int | None,
        verbose: bool,
    ) -> None:
        self._isolation, self._sample, self._deadline = isolation, sample, deadline
        self._epochs, self._verbose = epochs, verbose
        self._trials: list[Trial] = []
        self._not_tried: list[str] = []
        self._longest = 0.0

    def run(self, builder: str, arguments: str) -> Advice:
        sample, devices = self._sample, best_devices()
        first = Setup(device_type(devices[0]).lower())
        quarter = sample.batch_size // 4 // sample.group * sample.group
        # On a CPU, peak memory can only be read while it rises.
        smaller = self._try(first, quarter, share=0.4) if first.device == "cpu" else None
        best = alone = self._fitting(first)
        if first.device == "gpu":
            if not alone.setup.micro_batch_size:
                smaller = self._try(first, quarter)
            if alone.step_seconds < _LONGEST_STEP_TO_TRY_A_CPU:
                best = self._better(best, self._try(Setup("cpu"), share=0.3))
        if precision := _lower_precision(best.setup.device):
            best = self._better(
                best, self._try(dataclasses.replace(best.setup, precision=precision))
            )
        best_alone, together = best, None
        if len(devices) > 1 and sample.batch_size >= len(devices) * sample.group:
            start = best.setup if best.setup.device == first.device else alone.setup
            micro = start.micro_batch_size
            micro = micro if micro and micro * len(devices) < sample.batch_size else None
            together = self._try(
                dataclasses.replace(start, replicas=len(devices), micro_batch_size=micro)
            )
            best = self._better(best, together)
        if best.used_xla:
            best = self._better(best, self._try(dataclasses.replace(best.setup, xla=False)))
        best_alone = best if best.setup.replicas == 1 else best_alone

        same_kind = together if together and not together.setup.precision else None
        limit, evidence = self._limit([alone, smaller, same_kind])
        if first.device == "gpu":
            memory = memory_of_a_gpu()
        else:
            memory = psutil.virtual_memory().available + alone.peak_bytes
        sound = self._isolation.isolated or first.device == "gpu"
        noise, step = alone.noise_scale, self._step(best)
        return Advice(
            limit=limit,
            evidence=evidence,
            best=best.setup,
            memory=best.memory,
            code=best.setup.code(builder, arguments),
            seconds_per_step=step,
            seconds_per_epoch=sample.steps_per_epoch and sample.steps_per_epoch * step,
            input_seconds=sample.seconds,
            trials=self._trials,
            not_tried=self._not_tried,
            largest_micro_batch=limits.largest_micro_batch(
                alone, smaller if sound else None, memory, _MOST_ROWS
            ),
            useful_batch_size=None if noise is None else max(int(float(f"{noise:.2g}")), 1),
            projections=project(
                best_alone.setup.device == "gpu",
                *(sample.batch_size, best_alone.step_seconds, sample.seconds),
                *(best_alone.gradient_bytes, noise),
            ),
        )

    def _limit(self, trials: list[Any]) -> tuple[Limit, str]:
        """Repeats the noisiest trial for as long as the noise leaves the limit unclear."""
        for repeats in itertools.count():
            alone, smaller, together = trials
            verdict = limits.limit_of(alone, smaller, together, self._sample.seconds)
            if verdict[0] != "unclear" or repeats == _MOST_REPEATS:
                break
            noisiest = max(filter(None, trials), key=lambda each: each.doubt)
            again = self._try(noisiest.setup, noisiest.batch_size)
            if again is None:
                break
            if again.doubt < noisiest.doubt:
                trials = [again if each is noisiest else each for each in trials]
        return verdict

    def _fitting(self, setup: Setup) -> Trial:
        """Runs the baseline trial, halving the micro-batch until it fits in memory."""
        group, rows = self._sample.group, self._sample.batch_size
        while (trial := self._run(setup, self._sample.batch_size, True, 1)).problem:
            rows = rows // 2 // group * group
            if not trial.out_of_memory or not rows:
                fix = "Use a smaller model." if trial.out_of_memory else "Run `tfdist doctor`."
                fix = "Raise max_seconds." if time.monotonic() >= self._deadline - 1 else fix
                raise RuntimeError(f"The trial on {setup} failed: {trial.problem}. {fix}")
            setup = dataclasses.replace(setup, micro_batch_size=rows)
        return trial

    def _try(self, setup: Setup, batch_size: int | None = None, share: float = 1) -> Trial | None:
        """Runs a trial in `share` of the time left. Returns None if it is left out or fails."""
        rows = self._sample.batch_size if batch_size is None else batch_size
        if not rows:
            return None
        if self._deadline - time.monotonic() < self._longest / 2:
            self._not_tried.append(
                f"{setup}{' with a smaller batch' * (rows < self._sample.batch_size)}"
            )
            return None
        try:
            trial = self._run(setup, rows, False, share)
        except Exception as error:  # A model may not take this set-up, such as its precision.
            lines = [line for line in str(error).splitlines() if "Error" in line] or [repr(error)]
            self._trials.append(trial := Trial(setup, rows, problem=lines[-1].strip()[:100]))
        return None if trial.problem else trial

    def _run(self, setup: Setup, rows: int, noise: bool, share: float) -> Trial:
        if self._verbose:
            log.info("Trying %s, with batches of %d.", setup, rows)
        began = time.monotonic()
        left = self._deadline - began
        trial = self._isolation.run(setup, rows, noise * min(left / 20, 3), share * left)
        self._trials.append(trial)
        self._longest = max(self._longest, (time.monotonic() - began) * (not trial.problem))
        return trial

    def _step(self, trial: Trial) -> float:
        """Returns the seconds of a step with its input, whose reading may need the same cores."""
        sample, step = self._sample, trial.step_seconds
        if trial.setup.device == "cpu":
            step += sample.cpu_seconds / CORES
        return max(step, sample.seconds)

    def _better(self, plainer: Trial, other: Trial | None) -> Trial:
        if other is None:
            return plainer
        costs = np.array([self._step(plainer), self._step(other)])
        changes_result = other.setup.precision != plainer.setup.precision
        if changes_result:  # It must win even if noise alone has held the plainer one up.
            costs[0] /= plainer.doubt
        if steps := (self._epochs or 0) * (self._sample.steps_per_epoch or 0):
            # If it seems to compile faster, the earlier trial has loaded its libraries for it.
            start = max(other.start_seconds, plainer.start_seconds * changes_result)
            costs = costs * steps + [plainer.start_seconds, start]
        margin = _WORTH_ANOTHER_PRECISION if changes_result else _WORTHWHILE
        return other if costs[1] * margin < costs[0] else plainer


def _lower_precision(device: str) -> str | None:
    if keras.config.dtype_policy().name != "float32":
        return None
    if device == "cpu":  # Without instructions for it, it is several times slower.
        about = Path("/proc/cpuinfo")
        return "mixed_bfloat16" if about.exists() and "bf16" in about.read_text() else None
    details = tf.config.experimental.get_device_details(tf.config.get_visible_devices("GPU")[0])
    return "mixed_bfloat16" if details.get("compute_capability", (0,))[0] >= 8 else "mixed_float16"
