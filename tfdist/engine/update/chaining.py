"""Runs one step's update and the next step's pass in one launch."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import tensorflow as tf

from tfdist.engine.reduction.traffic import PackedRound, PackedStage
from tfdist.feeds.blocks import Tensors
from tfdist.internals.tf_api import behind_barrier


@dataclasses.dataclass(frozen=True)
class Chain:
    """The last stage of a step and the first of the next, as one stage."""

    update: PackedStage
    leg: PackedStage

    @classmethod
    def of(cls, rounds: Sequence[PackedRound]) -> Chain | None:
        """None if anything that runs between the two could tell the difference."""
        before, *later = rounds
        between = (*before.lead.stage.nodes, *before.follower.stage.nodes)
        if not later or not later[-1].all_follow or any(n.reads or n.writes for n in between):
            return None
        return cls(later[-1].follower, later[0].legs[0])

    def __call__(self, handle: Callable[[tf.Tensor], tf.Tensor], *tensors: tf.Tensor) -> Tensors:
        count = len(self.update.inputs) + sum(self.update.received.values())
        self.update.run(handle, *tensors[:count])
        # Merged with the pass, the update could round otherwise than it does at the end of a call.
        for node in dict.fromkeys(self.update.stage.nodes):
            if (spec := node.holds_replicated) is not None:
                variable = handle(node.given)
                value = tf.raw_ops.ReadVariableOp(resource=variable, dtype=spec.dtype)
                tf.raw_ops.AssignVariableOp(resource=variable, value=behind_barrier(value))
        return self.leg.run(handle, *tensors[count:])
