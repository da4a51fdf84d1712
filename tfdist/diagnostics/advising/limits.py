"""What the trials' figures say about the run's limit, and about memory."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any

from tfdist.diagnostics.advising.advice import Limit
from tfdist.diagnostics.advising.trial import Trial

_PASSES_IN_AN_UPDATE = 8
_BYTES_PER_SECOND = {"cpu": 20e9, "gpu": 1e12}


@dataclasses.dataclass(frozen=True)
class Line:
    """A cost that has a fixed part, and a part for each row."""

    fixed: float
    per_row: float

    @classmethod
    def through(cls, small: tuple[int, float], large: tuple[int, float]) -> Line:
        per_row = max((large[1] - small[1]) / (large[0] - small[0]), 0)
        per_row = min(per_row, large[1] / large[0])
        return cls(large[1] - per_row * large[0], per_row)


def limit_of(
    alone: Trial, smaller: Trial | None, together: Trial | None, input_seconds: float
) -> tuple[Limit, str]:
    """Returns what limits the run, and the evidence.

    `alone` ran on one device, `smaller` there with a smaller batch, and `together` on all devices.
    A limit is named only if it holds wherever in their ranges of doubt the true steps lie.
    """

    def ends(trial: Any) -> list[Any]:
        if trial is None:
            return [None]
        return [trial, dataclasses.replace(trial, step_seconds=trial.step_seconds / trial.doubt)]

    corners = itertools.product(ends(alone), ends(smaller), ends(together))
    found = [_limit_at(one, less, every, input_seconds) for one, less, every in corners]
    if len(names := dict.fromkeys(limit for limit, _ in found)) > 1:
        return "unclear", f"the timings were too noisy to tell {' from '.join(names)}"
    return found[0]


def _limit_at(
    alone: Trial, smaller: Trial | None, together: Trial | None, input_seconds: float
) -> tuple[Limit, str]:
    step, rows = alone.step_seconds, alone.batch_size
    if input_seconds > (usual := (together or alone).step_seconds):
        return "input", f"reading a batch takes {input_seconds / usual:.1f} times as long as a step"
    if alone.setup.micro_batch_size and not (together and not together.setup.micro_batch_size):
        return "memory", f"a batch of {rows} rows does not fit on one device"
    line = Line(0, step / rows)
    if smaller:
        line = Line.through((smaller.batch_size, smaller.step_seconds), (rows, step))
    elif step < 1e-3:
        line = Line(step, 0)
    # The optimizer's work does not grow with the rows either, but it is arithmetic.
    update = _PASSES_IN_AN_UPDATE * alone.gradient_bytes / _BYTES_PER_SECOND[alone.setup.device]
    overhead = max(line.fixed - update, 0) / step
    if overhead > 0.5:
        return "overhead", f"{overhead:.0%} of a step's time is a fixed cost"
    if together:
        replicas = together.setup.replicas
        share = 1 - (line.fixed + line.per_row * rows / replicas) / together.step_seconds
        if share > 0.5:
            evidence = f"{replicas} devices wait for each other {share:.0%} of the time"
            return "communication", evidence
    if not smaller:
        return "arithmetic", "a step takes far longer than a call does"
    return "arithmetic", f"{1 - overhead:.0%} of a step's time grows with its rows or its weights"


def largest_micro_batch(alone: Trial, smaller: Trial | None, memory: int, most: int) -> int | None:
    """Estimates the largest micro-batch that fits, from a line through two peaks of memory.

    If a larger micro-batch has failed, it is the size that ran.
    """
    if alone.setup.micro_batch_size or not smaller:
        return alone.setup.micro_batch_size
    rows = alone.batch_size
    per_row = (alone.peak_bytes - smaller.peak_bytes) / (rows - smaller.batch_size)
    if per_row <= 0:
        return None
    fitting = rows + max(0.8 * memory - alone.peak_bytes, 0) / per_row
    return max(1 << int(min(fitting, most)).bit_length() - 1, rows)
