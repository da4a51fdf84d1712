"""The result of `advise`, and its printed report."""

from __future__ import annotations

import dataclasses
import textwrap
from typing import Literal

from tfdist.diagnostics.advising import projection
from tfdist.diagnostics.advising.projection import Projection
from tfdist.diagnostics.advising.setups import Setup
from tfdist.diagnostics.advising.trial import Trial

type Limit = Literal["overhead", "input", "arithmetic", "communication", "memory", "unclear"]

_WIDTH = 96
_REMEDIES = {
    "overhead": "A larger batch helps; more devices or faster ones do not.",
    "input": "Cache the examples, store them smaller, or add cores. Faster devices do not help.",
    "arithmetic": "Lower precision, a faster device or more devices help; more memory does not.",
    "communication": "Take fewer devices, or more rows for each.",
    "memory": "Micro-batches keep the result; mixed precision or more memory allow larger ones.",
    "unclear": "Call `advise` again when the machine is idle.",
}


@dataclasses.dataclass(frozen=True, repr=False)
class Advice:
    """What `advise` found: the fastest set-up, and what limits the run. Print it for the report."""

    limit: Limit  # Of the set-up that `get_strategy()` gives.
    evidence: str
    best: Setup
    code: str  # Lines to paste.
    seconds_per_step: float
    seconds_per_epoch: float | None
    input_seconds: float  # To read one batch.
    trials: list[Trial]
    not_tried: list[str]
    largest_micro_batch: int | None
    useful_batch_size: int | None
    projections: list[Projection]
    memory: str  # What each replica of the best set-up needs, in a sentence.

    def __repr__(self) -> str:
        return f"<Advice: limited by {self.limit}; fastest on {self.best}>"

    def __str__(self) -> str:
        epoch = f", {_time(self.seconds_per_epoch)} an epoch" if self.seconds_per_epoch else ""
        changes = " Another precision changes the result slightly." * bool(self.best.precision)
        parts = [
            _wrapped(f"The limit is {self.limit}: {self.evidence}. {_REMEDIES[self.limit]}"),
            _wrapped(
                f"Fastest: {self.best}, {_time(self.seconds_per_step)} a step{epoch}.{changes}"
            ),
            textwrap.indent(self.code, "    "),
            "\n".join(self._measured()),
            _wrapped(" ".join(self._sizes())),
            "\n".join(self._projected()),
        ]
        return "\n\n".join(filter(None, parts))

    def _measured(self) -> list[str]:
        lines = [f"{'Measured':44}{'batch':>7}{'step':>10}{'rows/s':>12}{'start':>9}"]
        for trial in self.trials:
            rate = trial.batch_size / trial.step_seconds
            figures = f"{_time(trial.step_seconds):>10}{rate:12,.0f}{trial.start_seconds:7.1f} s"
            result = f"   {trial.problem}" if trial.problem else figures
            lines.append(f"  {trial.setup!s:42}{trial.batch_size:7}{result}")
        if self.input_seconds:
            size = max(trial.batch_size for trial in self.trials)
            figures = f"{size:7}{_time(self.input_seconds):>10}{size / self.input_seconds:12,.0f}"
            lines.append(f"  {'the input alone':42}{figures}")
        if self.not_tried:
            lines.append(f"  Not tried for lack of time: {'; '.join(self.not_tried)}")
        return lines

    def _sizes(self) -> list[str]:
        said = [self.memory]
        if self.largest_micro_batch:
            said.append(f"Micro-batches of about {self.largest_micro_batch:,} rows should fit.")
        if self.useful_batch_size and self.useful_batch_size < self.trials[0].batch_size:
            said.append(
                "A larger batch saves few steps early in training, where the gradient noise scale "
                f"is {self.useful_batch_size}. It tends to grow."
            )
        elif self.useful_batch_size:
            said.append(
                f"Past a batch of about {self.useful_batch_size:,} rows, more devices help little. "
                "That is the gradient noise scale early in training, and it tends to grow."
            )
        return said

    def _projected(self) -> list[str]:
        if not self.projections:
            return []
        lines = [
            f"{'Projected, not measured':24}{'batch':>9}{'rows/s':>14}{'epoch':>9}{'to a loss':>12}"
        ]
        for each in self.projections:
            useful = "" if each.useful_speedup is None else f"{each.useful_speedup:11.1f}x"
            lines.append(
                f"  {f'{each.devices} devices':22}{each.batch_size:9,}"
                f"{each.examples_per_second:14,.0f}{each.speedup:8.1f}x{useful}"
            )
        return [
            *lines,
            _wrapped(f"It assumes {projection.assumptions(self.best.device == 'gpu')}."),
        ]


def _wrapped(text: str) -> str:
    return textwrap.fill(text, _WIDTH)


def _time(seconds: float) -> str:
    for limit, unit, name in ((1, 1e-3, "ms"), (120, 1, "s"), (7200, 60, "min")):
        if seconds < limit:
            return f"{seconds / unit:.3g} {name}"
    return f"{seconds / 3600:,.1f} h"
