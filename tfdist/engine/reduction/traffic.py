"""Puts the sums of a schedule into buckets, which its stages then pack and unpack."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence

import tensorflow as tf

from tfdist.engine.partition.nodes import Node, Value
from tfdist.engine.partition.schedule import Round, Stage
from tfdist.engine.reduction import overlap, reducer
from tfdist.engine.reduction.bucket import Bucket, buckets_for
from tfdist.feeds.blocks import Tensors
from tfdist.strategies.replicas import Replicas

# On a CPU, XLA fuses a large tensor into a concatenation that takes 40 ns an element.
_LARGEST_PACKED_ON_CPU = 512


@dataclasses.dataclass(eq=False)
class PackedStage:
    """A stage that gets its sums in buckets, and hands its parts of sums on in buckets.

    Attributes:
        inputs: What it takes before the terms of its sums.
        received: The buckets of those sums, each with its number of terms.
        outputs: What it returns before the buckets that are `sent`.
    """

    stage: Stage
    inputs: list[Value]
    received: dict[Bucket[Node], int]
    outputs: list[Value]
    sent: list[Bucket[Node]]

    @classmethod
    def of(
        cls,
        stage: Stage,
        replicas: Replicas,
        buckets: Mapping[Node, Bucket[Node]],
        sent: Sequence[Bucket[Node]] = (),
    ) -> PackedStage:
        needed = (buckets[each.node] for each in stage.inputs if each.node in buckets)
        received = {each: reducer.terms_of(each, replicas) for each in needed}
        parts = {node.inputs[0] for bucket in sent for node in bucket.specs}
        inputs = [each for each in stage.inputs if each.node not in buckets]
        outputs = [each for each in stage.outputs if each not in parts]
        return cls(stage, inputs, received, outputs, list(sent))

    def arguments(self, tensors: Sequence[tf.Tensor]) -> Tensors:
        """Those of the stage itself."""
        given = iter(tensors)
        values = {each: next(given) for each in self.inputs}
        for bucket, count in self.received.items():
            total = functools.reduce(tf.add, itertools.islice(given, count))
            values |= {Value(node): each for node, each in bucket.unpack(total).items()}
        return [values[each] for each in self.stage.inputs]

    def run(self, handle: Callable[[tf.Tensor], tf.Tensor], *tensors: tf.Tensor) -> Tensors:
        returned = self.stage.run(handle, *self.arguments(tensors))
        results = dict(zip(self.stage.outputs, returned, strict=True))
        packed = (each.pack([results[n.inputs[0]] for n in each.specs]) for each in self.sent)
        return [*(results[each] for each in self.outputs), *packed]


@dataclasses.dataclass
class PackedRound:
    """A `Round` whose part is cut into legs. What one leg sends travels while the next runs."""

    legs: list[PackedStage]
    gathers: list[Node]
    lead: PackedStage
    follower: PackedStage
    all_follow: bool


def largest_packed(replicas: Replicas) -> float:
    return _LARGEST_PACKED_ON_CPU if replicas.on_cpu else float("inf")


def packed_rounds(
    rounds: Sequence[Round], replicas: Replicas, scattered: Collection[Node], xla: bool
) -> list[PackedRound]:
    """Each replica gets only a shard of the sums that are `scattered`."""
    buckets: dict[Node, Bucket[Node]] = {}
    packed = []
    for each in rounds:
        legs = []
        for leg, sums in overlap.legs(each.part, each.sums, replicas, xla):
            sent = [
                bucket
                for shards in (0, len(replicas.devices))
                for bucket in buckets_for(
                    {node: node.spec for node in sums if (node in scattered) == bool(shards)},
                    largest_packed(replicas),
                    shards,
                )
            ]
            legs.append(PackedStage.of(leg, replicas, buckets, sent))
            buckets |= {node: bucket for bucket in sent for node in bucket.specs}
        lead, follower = (
            PackedStage.of(stage, replicas, buckets) for stage in (each.lead, each.follower)
        )
        packed.append(PackedRound(legs, each.gathers, lead, follower, each.all_follow))
    return packed
