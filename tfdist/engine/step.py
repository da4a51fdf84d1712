"""What a step is, and what it is given."""

from __future__ import annotations

import dataclasses
from typing import Protocol

import tensorflow as tf

from tfdist.engine.variables import ReplicaVariables
from tfdist.feeds.blocks import Tensors


@dataclasses.dataclass(frozen=True)
class MicroBatch:
    """The rows of a batch that one replica takes at once."""

    replica: int
    data: Tensors
    key: tf.Tensor  # Starts its random generators.
    share: tf.Tensor  # The fraction of the batch's rows that it holds.
    start: tf.Tensor  # The place of its first row in the batch.


@dataclasses.dataclass(frozen=True)
class Work:
    """One batch, as the micro-batches that this worker runs."""

    variables: ReplicaVariables
    micro_batches: list[MicroBatch]  # This worker's, which may be none.
    key: tf.Tensor  # For whatever is drawn once for the whole batch.
    rows: Tensors  # The batch's number of rows, on each replica.
    factors: Tensors  # For the learning rate and SGD's velocity, on each replica.
    # Whether the same graph goes on to a like batch, in which every replica has an equal share.
    is_followed: bool = False


class Step(Protocol):
    """Trains, evaluates or predicts on one batch, over all replicas."""

    returns_rows: bool  # Whether each micro-batch gives its own predictions.

    def __call__(self, work: Work) -> Tensors:
        """Runs the step, and returns this worker's predictions, if any."""

    def output_dtypes(self, has_rows: bool) -> list[tf.DType]:
        """Those of the predictions, for a worker that has some of the batch's rows or none."""

    def rehearse(self, work: Work) -> Tensors:
        """Runs what has no effect, so that it gets compiled, and returns what that computes."""

    def end_call(self) -> None:
        """Runs after each call of the loop."""
