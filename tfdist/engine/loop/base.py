"""What a loop is, and the inputs that every kind of loop takes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np
import tensorflow as tf

from tfdist.common.seeds import mix
from tfdist.engine.compiler.ahead import Job
from tfdist.engine.metrics import RunningMetrics
from tfdist.engine.plan import StepPlan
from tfdist.engine.preparing import PreparedStep
from tfdist.feeds.blocks import Block, Tensors, to_transit
from tfdist.feeds.shapes import Padding

HOST = "CPU:0"

type RunSteps = Callable[[int, int, np.ndarray | None], Tensors]


class Loop(Protocol):
    """Runs many steps of a block for each call from Python."""

    prepared: PreparedStep
    padding: Padding | None  # For batches that differ in length, if the loop can compile those.
    metrics: RunningMetrics | None  # Those whose results a call may bring along.

    def bind(
        self, block: Block, plan: StepPlan, seed: int, position: int, long_calls: bool
    ) -> RunSteps:
        """Returns `run(first, last, factors)`, for the steps of `block` from `first` to `last`.

        `run` returns the predictions, or in other modes at most the results of `metrics`.
        `position` counts the steps before the block. With `seed`, it keys the random layers.
        `long_calls` says that calls will have so many steps that a longer trace may pay.
        """

    def compilations(self, outline: Block, plan: StepPlan, long_calls: bool) -> Iterator[Job]:
        """Jobs that prepare for blocks like `outline`, which has no data."""


def call_inputs(
    steps: int, first: int, last: int, factors: np.ndarray | None, device: str = HOST
) -> Tensors:
    """What differs between the calls on one block of `steps` steps."""
    bounds = [_number(first, device), _number(last, device)]
    if factors is None:
        return [*bounds, _ones(steps, device)]
    padded = np.ones((steps, 2), np.float32)
    padded[first:last] = factors
    return [*bounds, to_transit(padded, device)]


# A call for each step would spend more time on sending these than on a small model.
@functools.lru_cache(1 << 13)
def _number(value: int, device: str) -> tf.Tensor:
    return to_transit(np.array(value, np.int64), device)


@functools.lru_cache(16)
def _ones(steps: int, device: str) -> tf.Tensor:
    return to_transit(np.ones((steps, 2), np.float32), device)


def step_keys(seed: int, position: int, steps: int) -> np.ndarray:
    words = mix(seed, position + np.arange(steps)[:, None], np.arange(2)) >> np.uint64(33)
    return words.astype(np.int64)
