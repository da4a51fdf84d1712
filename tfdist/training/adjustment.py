"""How a callback changes the optimizer inside the compiled loop, without a call for each step."""

from __future__ import annotations

import dataclasses
from typing import Protocol, runtime_checkable

import numpy as np


@dataclasses.dataclass(frozen=True)
class Adjustment:
    """The part that is compiled in. The optimizer itself is left as the user made it."""

    settings: tuple[tuple[str, float], ...] = ()
    corrects_velocity: bool = False


@runtime_checkable
class AdjustsOptimizer(Protocol):
    def plan(self, batch_size: int, steps_per_epoch: int | None, first_epoch: int) -> Adjustment:
        """Called once by `fit`, after `set_model` and before `on_train_begin`."""

    def describe(self) -> str:
        """Its settings, which a resumed run must share."""

    def advance(self, steps: int) -> np.ndarray:
        """For each of the next `steps` steps, factors for the learning rate and the velocity."""

    def rate_factor(self) -> float:
        """That of the latest step."""
