"""Collects a step's nodes, and knows the step's inputs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfdist.engine.partition.nodes import Node, Place, Value


class Builder:
    """A list of nodes, each after its sources.

    Attributes:
        share: The fraction of the batch that a micro-batch holds.
        start: How many groups of rows come before the micro-batch.
        groups: How many it has.
        batch_groups: How many the batch has.
    """

    def __init__(self, group_size: int) -> None:
        self.nodes: list[Node] = []

        def in_groups(rows: tf.Tensor) -> tf.Tensor:
            return tf.cast(rows, tf.int32) // group_size

        self.share = self.given(Place.PART, "share")
        self.start = self.cheap(Place.PART, in_groups, self.given(Place.PART, "start"))
        first_array = self.given(Place.PART, 0)
        self.groups = self.cheap(Place.PART, lambda t: in_groups(tf.shape(t)[0]), first_array)
        rows = self.given(Place.WHOLE, "batch rows", spec=tf.TensorSpec([], tf.int64))
        self.batch_groups = self.cheap(Place.WHOLE, in_groups, rows)

    def add(self, node: Node) -> Value:
        self.nodes.append(node)
        return Value(node)

    def given(self, place: Place, name: object, **details: Any) -> Value:
        return self.add(Node(place, None, given=name, is_cheap=True, **details))

    def apply(self, place: Place, function: Callable[..., tf.Tensor], *inputs: Value) -> Value:
        return self.add(Node(place, lambda *tensors: [function(*tensors)], inputs))

    def cheap(self, place: Place, function: Callable[..., tf.Tensor], *inputs: Value) -> Value:
        value = self.apply(place, function, *inputs)
        value.node.is_cheap = True
        return value
