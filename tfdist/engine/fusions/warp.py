"""Writes the warp behind `RandomRotation`, `RandomZoom` and their like in operations for XLA."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection

import tensorflow as tf

from tfdist.engine.fusions.base import Match, row_wise_call, shared
from tfdist.engine.fusions.twin import Replacement
from tfdist.engine.kernels.building import NotFusedError


class FusedWarp:
    """Replaces an operation that XLA lacks, and that TensorFlow runs on the host in bfloat16."""

    work, anchor = "warping", "ImageProjectiveTransformV3"

    def match(self, anchor: tf.Operation, live: Collection[tf.Operation]) -> Match:
        images, transforms, _, filler = anchor.inputs
        (result,) = anchor.outputs
        stated = (each.outputs[0] for each in result.consumers() if each.type == "EnsureShape")
        shape = next(stated, result).shape.with_rank(4)
        if not (shape[1:].is_fully_defined() and images.shape[1:].is_fully_defined()):
            raise NotFusedError("its images vary in size")
        if images.dtype not in (tf.float32, tf.float16, tf.bfloat16):
            raise NotFusedError(f"its images are {images.dtype.name}")
        is_smooth = anchor.get_attr("interpolation") == b"BILINEAR"
        warp = shared(_Warp(shape[1], shape[2], is_smooth, anchor.get_attr("fill_mode").decode()))

        def warped(*given: tf.Tensor) -> list[tf.Tensor]:
            return row_wise_call(warp.apply, given, like=[0])

        return Match([Replacement([images, transforms, filler], anchor.outputs, warped)])


@dataclasses.dataclass(frozen=True)
class _Warp:
    """The settings of one warp, with the size of its output."""

    height: int
    width: int
    is_smooth: bool
    fill_mode: str

    def apply(self, images: tf.Tensor, transforms: tf.Tensor, filler: tf.Tensor) -> list[tf.Tensor]:
        rows, (height, width, channels) = tf.shape(images)[0], images.shape[1:]
        t = tf.unstack(tf.broadcast_to(transforms, [rows, 8])[:, None, None], 8, axis=-1)
        y, x = tf.range(float(self.height))[:, None], tf.range(float(self.width))
        depth = t[6] * x + t[7] * y + 1
        across = self._inside((t[0] * x + t[1] * y + t[2]) / depth, width)
        down = self._inside((t[3] * x + t[4] * y + t[5]) / depth, height)
        pixels, firsts = tf.reshape(images, [-1, channels]), tf.range(rows)[:, None, None] * height
        total = 0.0
        for (i, high), (j, wide) in itertools.product(*map(self._neighbours, (down, across))):
            exists = (i >= 0) & (i < height) & (j >= 0) & (j < width)
            i, j = (tf.cast(tf.where(exists, each, 0.0), tf.int32) for each in (i, j))
            found = tf.cast(tf.gather(pixels, (firsts + i) * width + j), tf.float32)
            total += tf.where(exists[..., None], found, filler) * (high * wide)[..., None]
        result = tf.cast(tf.where(depth[..., None] == 0, filler, total), images.dtype)
        return [tf.ensure_shape(result, [images.shape[0], self.height, self.width, channels])]

    def _inside(self, place: tf.Tensor, length: int) -> tf.Tensor:
        """Where a coordinate outside the image reads, as TensorFlow's kernel has it."""
        if self.fill_mode == "CONSTANT":
            return place
        if self.fill_mode == "REFLECT":
            turned = place % (2 * length)
            place = tf.where(turned >= length, 2 * length - 1 - turned, turned)
        elif self.fill_mode == "WRAP":
            turns = tf.floor(tf.abs(place) / max(length - 1, 1))
            beyond = tf.where(place > length - 1, place - length * turns, place)
            place = tf.where(place < 0, place + length * (turns + 1), beyond)
        return tf.clip_by_value(place, 0, length - 1)

    def _neighbours(self, place: tf.Tensor) -> list[tuple[tf.Tensor, tf.Tensor]]:
        """The pixels along one axis that a coordinate reads, with their weights."""
        if not self.is_smooth:
            return [(tf.sign(place) * tf.floor(tf.abs(place) + 0.5), tf.ones_like(place))]
        below = tf.floor(place)
        return [(below, below + 1 - place), (below + 1, place - below)]
