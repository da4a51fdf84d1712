"""Packs many tensors into one flat tensor for each dtype, so that one all-reduce moves them all."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf


class Bucket:
    def __init__(self, specs: Sequence[tf.TensorSpec], flatten: bool = True) -> None:
        """Without `flatten`, tensors pass through as they are, for a step that sums nothing."""
        self.specs = list(specs)
        self._flatten = flatten
        self._members: dict[tf.DType, list[int]] = {}
        for index, spec in enumerate(self.specs):
            self._members.setdefault(spec.dtype, []).append(index)

    def pack(self, tensors: Sequence[tf.Tensor | None]) -> list[tf.Tensor]:
        """None stands for zeros."""
        filled = [
            tf.zeros(spec.shape, spec.dtype) if tensor is None else tensor
            for tensor, spec in zip(tensors, self.specs, strict=True)
        ]
        if not self._flatten:
            return filled
        return [
            tf.concat([tf.reshape(filled[index], [-1]) for index in members], axis=0)
            for members in self._members.values()
        ]

    def zeros(self) -> list[tf.Tensor]:
        return [tf.zeros([sum(self._sizes(dtype))], dtype) for dtype in self._members]

    def unpack(self, packed: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        if not self._flatten:
            return list(packed)
        tensors = {}
        for (dtype, members), flat in zip(self._members.items(), packed, strict=True):
            for index, piece in zip(members, tf.split(flat, self._sizes(dtype)), strict=True):
                tensors[index] = tf.reshape(piece, self.specs[index].shape)
        return [tensors[index] for index in range(len(self.specs))]

    def _sizes(self, dtype: tf.DType) -> list[int]:
        return [self.specs[index].shape.num_elements() for index in self._members[dtype]]
