"""Packs many tensors into few flat ones, so that one exchange moves them all."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import tensorflow as tf

_ALIGNMENT = 16  # Elements. TensorFlow hands out a row that is aligned without copying it.


@dataclasses.dataclass(eq=False)
class Bucket[K]:
    """Some tensors of one dtype, and how they lie in the one tensor that travels.

    Attributes:
        specs: The tensors, by whatever stands for them.
        shards: If not 0, the packed tensor has so many rows, each with one shard of every tensor.
    """

    specs: dict[K, tf.TensorSpec]
    shards: int = 0

    def pack(self, tensors: Sequence[tf.Tensor]) -> tf.Tensor:
        tensors = list(map(tf.ensure_shape, tensors, self._shapes))
        if self.shards:
            return tf.concat([as_shards(each, self.shards) for each in tensors], 1)
        if len(tensors) == 1:
            return tensors[0]
        return tf.concat([tf.reshape(each, [-1]) for each in tensors], 0)

    def zeros(self) -> tf.Tensor:
        return self.pack([tf.zeros(spec.shape, spec.dtype) for spec in self.specs.values()])

    def unpack(self, packed: tf.Tensor) -> dict[K, tf.Tensor]:
        """The tensors in what `pack` gave, or their shards in one of its rows."""
        sizes = [shape.num_elements() for shape in self._shapes]
        lengths = [shard_length(each, self.shards) for each in sizes] if self.shards else sizes
        pieces = tf.split(packed, lengths, -1) if len(sizes) > 1 else [packed]
        if not self.shards or packed.shape.rank > 1:
            pieces = map(from_shards, pieces, self._shapes)
        return dict(zip(self.specs, pieces, strict=True))

    @property
    def _shapes(self) -> list[tf.TensorShape]:
        return [spec.shape for spec in self.specs.values()]


def buckets_for[K](
    specs: Mapping[K, tf.TensorSpec], largest_packed: float, shards: int = 0
) -> list[Bucket[K]]:
    """One for each dtype. A tensor with more elements than `largest_packed` gets its own."""
    buckets: dict[object, Bucket[K]] = {}
    for key, spec in specs.items():
        group = spec.dtype.name if spec.shape.num_elements() <= largest_packed else len(buckets)
        buckets.setdefault(group, Bucket({}, shards)).specs[key] = spec
    return list(buckets.values())


def shard_length(size: int, shards: int) -> int:
    return -(-size // (shards * _ALIGNMENT)) * _ALIGNMENT


def as_shards(tensor: tf.Tensor, shards: int) -> tf.Tensor:
    """A tensor's elements in so many rows, with zeros at the end."""
    size = tensor.shape.num_elements()
    if spare := shards * shard_length(size, shards) - size:
        tensor = tf.pad(tf.reshape(tensor, [-1]), [[0, spare]])
    return tf.reshape(tensor, [shards, -1])


def from_shards(rows: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
    if rows.shape.num_elements() > (size := shape.num_elements()):
        rows = tf.reshape(rows, [-1])[:size]
    return tf.reshape(rows, shape)
