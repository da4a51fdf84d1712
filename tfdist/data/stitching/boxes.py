"""Joins the boxes that were found on tiles into boxes on each whole image."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tfdist.data.pipeline import Pipeline
from tfdist.data.stitching.tiles import PredictedImage, predicted_images

_MARGIN = 2  # A side of a box that is so many pixels from its tile's edge counts as cut by it.
_OUTWARDS = np.array([-1, -1, 1, 1])


def stitch_boxes(
    tiles: Pipeline, predict: Callable[[Any], Any], *, min_iou: float = 0.5
) -> Iterator[tuple[str, np.ndarray]]:
    """Finds the boxes of each whole image, from predictions on its tiles.

    Boxes of one class from two tiles become one if they agree in the area that both tiles see. So
    an object comes once where tiles overlap, and whole where their edges cut it.

    Args:
        tiles: A pipeline from `from_large_images` whose tiles cover the images.
        predict: A function from a batch of tiles to rows of (left, top, right, bottom, class,
            score) for each, in the tile's own pixels. Rows of the class -1 are padding.
        min_iou: How well two boxes must agree to become one, as intersection over union.

    Returns:
        An iterator of each image's path with its boxes. They are rows of (left, top, right, bottom,
        class, score), best first.
    """
    if not 0 < min_iou <= 1:
        raise ValueError(f"min_iou={min_iou!r} is not valid. Pass a number above 0, up to 1.")
    return ((each.path, _boxes(each, min_iou)) for each in predicted_images(tiles, predict))


def _boxes(image: PredictedImage, min_iou: float) -> np.ndarray:
    if not (found := list(_on_the_image(image))):
        return np.zeros((0, 6), np.float32)
    frames, counts = np.array([frame for frame, _ in found]), [len(own) for _, own in found]
    boxes, firsts = np.concatenate([own for _, own in found]), np.cumsum([0, *counts])
    leaders = list(range(len(boxes)))

    def leader(box: int) -> int:
        while leaders[box] != box:
            leaders[box] = leaders[leaders[box]]
            box = leaders[box]
        return box

    for tile, frame in enumerate(frames):
        start = int(np.searchsorted(frames[:, 1], frame[1] - image.tile_size[0]))
        common = _intersection(frames[start:tile], frame)
        for other in start + np.flatnonzero((common[:, 2:] >= common[:, :2]).all(axis=1)):
            # Tiles that only touch have a line in common, so all is widened a little.
            area = common[other - start] + _MARGIN * _OUTWARDS
            for one, another in _matches(found[tile][1], found[other][1], area, min_iou):
                leaders[leader(firsts[tile] + one)] = leader(firsts[other] + another)
    objects = np.unique([leader(box) for box in range(len(boxes))], return_inverse=True)[1]
    return _merged(boxes, np.repeat(frames, counts, axis=0), objects)


def _on_the_image(image: PredictedImage) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields the corners of each tile that has boxes, and those boxes, in the image's pixels."""
    for top, left, rows in image.tiles:
        if not rows.size:
            continue
        if rows.ndim != 2 or rows.shape[1] != 6 or not np.isfinite(rows).all():
            raise ValueError(
                f"predict returned {rows.tolist()!s:.80} for a tile. Return rows of finite "
                "numbers: (left, top, right, bottom, class, score)."
            )
        bottom, right = np.minimum(np.add([top, left], image.tile_size), image.size)
        frame = np.array([left, top, right, bottom])
        rows = np.add(rows, [left, top, left, top, 0, 0], dtype=np.float64)
        rows[:, :4] = _intersection(rows[:, :4], frame)
        if len(rows := rows[(rows[:, 4] >= 0) & (_area(rows) > 0)]):
            yield frame, rows


def _matches(first: np.ndarray, second: np.ndarray, area: np.ndarray, min_iou: float) -> np.ndarray:
    """Returns the pairs of boxes that are each other's best match within `area`."""
    one, other = (_intersection(b[:, :4] + _MARGIN * _OUTWARDS, area) for b in (first, second))
    shared = _area(_intersection(one[:, None], other))
    iou = shared / np.maximum(_area(one)[:, None] + _area(other) - shared, 1e-9)
    iou *= first[:, 4:5] == second[:, 4]
    rows, best = np.arange(len(first)), iou.argmax(axis=1)
    mutual = (iou.argmax(axis=0)[best] == rows) & (iou[rows, best] >= min_iou)
    return np.stack([rows, best], axis=1)[mutual]


def _merged(boxes: np.ndarray, frames: np.ndarray, objects: np.ndarray) -> np.ndarray:
    """Each side is a mean over the tiles that saw it, or else the farthest that any one reached."""
    shape = objects.max() + 1, 4
    seen = (frames - boxes[:, :4]) * _OUTWARDS > _MARGIN
    weights = seen * _area(boxes)[:, None]
    sums, totals, farthest = np.zeros(shape), np.zeros(shape), np.full(shape, -np.inf)
    np.add.at(sums, objects, weights * boxes[:, :4])
    np.add.at(totals, objects, weights)
    np.maximum.at(farthest, objects, boxes[:, :4] * _OUTWARDS)
    sides = np.divide(sums, totals, out=farthest * _OUTWARDS, where=totals > 0)
    class_and_score = np.full((shape[0], 2), -np.inf)
    np.maximum.at(class_and_score, objects, boxes[:, 4:])
    merged = np.hstack([sides, class_and_score]).astype(np.float32)
    return merged[np.argsort(-merged[:, 5], kind="stable")]


def _intersection(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.asarray(np.minimum(one * _OUTWARDS, other * _OUTWARDS) * _OUTWARDS)


def _area(boxes: np.ndarray) -> np.ndarray:
    return np.asarray((boxes[..., 2:4] - boxes[..., :2]).clip(0).prod(axis=-1))
