"""Times one contender on one workload, in a process of its own, and prints one line of JSON."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import sys
import timeit
from collections.abc import Callable
from typing import Any, Protocol

from benchmarks.clock import Clock, wait_for_turn
from benchmarks.workloads import WORKLOADS

EPOCHS = 4  # The first is timed apart: it traces and compiles.
RESULT_PREFIX = "RESULT "


@dataclasses.dataclass(frozen=True)
class Trial:
    """The settings of one timed run: a contender, a workload and the devices."""

    contender: str
    workload: str
    setup: str
    precision: str
    steps: int | None = None
    variant: str = ""
    compile_options: dict[str, Any] = dataclasses.field(default_factory=dict)
    later_tasks: tuple[str, ...] = ()  # "evaluate" and "predict", which follow the training.
    waits_for_turn: bool = False  # After its first epoch, until its input is closed.
    link: tuple[float, float] | None = None  # Gigabits and milliseconds, for `benchmarks.hosts`.
    bucket_megabytes: float = 0  # In which a peer sends its gradients. With 0, as it chooses.


class Contender(Protocol):
    """A framework that has built a trial's model and data."""

    on_gpu: bool
    steps: int

    def fit(self, epochs: int, end_epoch: Callable[[Any], None]) -> None:
        """Trains, and hands each epoch's loss to `end_epoch`."""

    def call(self, task: str) -> None:
        """Runs "evaluate" or "predict" on all the data."""

    def updates(self) -> int:
        """Returns the optimizer's own count of its updates."""

    def peak_bytes(self) -> int:
        """Returns the most GPU memory that was in use at once."""

    def release_memory(self) -> None:
        """Gives back the GPU memory that is reserved but unused, if the framework can."""


def run(trial: Trial) -> dict[str, Any]:
    contender = _contender(trial)

    def pause() -> None:
        if trial.waits_for_turn:
            contender.release_memory()
            wait_for_turn()

    for task in trial.later_tasks:
        contender.call(task)  # It traces and compiles.
    clock = Clock(pause)
    contender.fit(EPOCHS, clock.end_epoch)
    seconds = {"fit": clock.seconds[1:]}
    for task in trial.later_tasks:
        whole = functools.partial(contender.call, task)
        seconds[task] = timeit.repeat(whole, "gc.enable()", number=1, repeat=EPOCHS - 1)
    rows = contender.steps * WORKLOADS[trial.workload].batch_size
    return {
        "device": "GPU" if contender.on_gpu else "CPU",
        "rows_per_second": {task: [rows / s for s in each] for task, each in seconds.items()},
        "first_epoch_seconds": clock.seconds[0],
        "peak_bytes": contender.peak_bytes() if contender.on_gpu else None,
        "updates": contender.updates(),
        "expected_updates": contender.steps * EPOCHS,
        "losses": clock.losses,
    }


def _contender(trial: Trial) -> Contender:
    # A process imports only the framework that it times.
    if trial.contender.startswith("torch"):
        from benchmarks.pytorch.contender import TorchContender

        return TorchContender(trial)
    from benchmarks.keras_contender import KerasContender

    return KerasContender(trial)


if __name__ == "__main__":
    given = Trial(**json.loads(sys.argv[1]))
    # In one write, since two workers may share the pipe.
    print(RESULT_PREFIX + json.dumps(run(given)) + "\n", end="", flush=True)
    if given.waits_for_turn:
        os._exit(0)  # Shutting a framework down takes seconds, for which the next trial would wait.
