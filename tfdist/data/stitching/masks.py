"""Joins the class scores of tiles into a mask for each whole image."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tfdist.data.labels import VOID
from tfdist.data.pipeline import Pipeline
from tfdist.data.stitching.tiles import PredictedImage, predicted_images
from tfdist.machine.cache_folder import cache_folder


def stitch_masks(
    tiles: Pipeline, predict: Callable[[Any], Any], *, threshold: float = 0.5
) -> Iterator[tuple[str, np.ndarray]]:
    """Makes a mask for each whole image, from predictions on its tiles.

    Where tiles overlap, their scores are averaged, with less weight near a tile's edge. Only one
    row of tiles is held in memory, since the mask is mapped from a temporary file.

    Args:
        tiles: A pipeline from `from_large_images` whose tiles cover the images.
        predict: A function from a batch of tiles to scores of [tile, height, width, class].
        threshold: With one score for each pixel, the id is 1 above this value. Pass 0 for logits.

    Returns:
        An iterator of each image's path with its class ids, as [height, width].
    """
    return ((each.path, _mask(each, threshold)) for each in predicted_images(tiles, predict))


def _mask(image: PredictedImage, threshold: float) -> np.ndarray:
    with tempfile.TemporaryFile(dir=_scratch_folder()) as file:
        for ids in _lines(image, threshold):
            file.write(ids.tobytes())
        file.flush()
        return np.memmap(file, ids.dtype, "r", shape=image.size)


def _scratch_folder() -> str | None:
    """The system's own temporary folder is often in memory."""
    try:
        (folder := cache_folder()).mkdir(0o700, parents=True, exist_ok=True)
    except OSError:
        return None
    return str(folder)


def _lines(image: PredictedImage, threshold: float) -> Iterator[np.ndarray]:
    """Yields the mask from the top down, each line as soon as no further tile can reach it."""
    (height, width), (tall, wide) = image.size, np.minimum(image.tile_size, image.size)
    tent = np.outer(*(np.minimum(np.arange(n), np.arange(n)[::-1]) + 1 for n in (tall, wide)))
    tent = tent[..., None].astype(np.float32)
    sums, weights = np.zeros(0), np.zeros((tall, width, 1), np.float32)
    start = 0

    def finished(count: int) -> np.ndarray:
        if count > tall or not weights[:count].all():
            raise ValueError(
                f"The tiles leave gaps in {image.path}. Pass all of an image's tiles, with a "
                "stride of at most tile_size."
            )
        done, classes = sums[:count], sums.shape[-1]
        ids = done.argmax(-1) if classes > 1 else (done > threshold * weights[:count])[..., 0]
        for band in sums, weights:
            band[: tall - count] = band[count:]
            band[tall - count :] = 0
        return np.asarray(ids, np.uint8 if classes <= VOID else np.int32)

    for top, left, scores in image.tiles:
        if scores.ndim != 3 or scores.shape[:2] != image.tile_size:
            raise ValueError(
                f"predict returned the shape {scores.shape} for a tile of {image.tile_size}. "
                "Return scores of [height, width, class], at the tile's size."
            )
        if not sums.size:
            sums = np.zeros((tall, width, scores.shape[-1]), np.float32)
        if top > start:
            yield finished(top - start)
            start = top
        sums[:, left : left + wide] += scores[:tall, :wide] * tent
        weights[:, left : left + wide] += tent
    yield finished(height - start)
