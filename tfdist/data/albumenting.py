"""Runs an Albumentations transform as the function of `Pipeline.augment`."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from tfdist.data.bad_files import MisuseError


def albumentations(transform: Any, max_value: float = 255) -> Callable[..., Any]:
    """Wraps an Albumentations transform, so that `Pipeline.augment` can apply it.

    Albumentations takes floats to lie between 0 and 1, and draws from generators of its own. This
    scales each image there and back, and seeds the transform. `y` is transformed with the image if
    it is a mask, or if it is a tile's boxes and the transform has `bbox_params`.

    Args:
        transform: An `albumentations.Compose`.
        max_value: The value of white, which is 255 for whole images and 1 for normalised tiles.

    Returns:
        A function to pass to `augment`.
    """
    if not hasattr(transform, "set_random_seed"):
        raise TypeError(f"transform={transform!r} is not valid. Pass an albumentations.Compose.")
    threads = threading.local()

    def augment(example: Any, seed: np.ndarray) -> Any:
        image, *rest = example if isinstance(example, tuple) else (example,)
        if image.min() < 0 or image.max() > max_value * (1 + 1e-6):
            raise MisuseError(
                f"An image runs from {image.min():g} to {image.max():g}, which Albumentations "
                f"would clip to between 0 and max_value={max_value}. Pass the value of white as "
                "max_value, or normalize the images first."
            )
        if not hasattr(threads, "transform"):
            threads.transform = copy.deepcopy(transform)
        threads.transform.set_random_seed(int(seed[0]))
        targets = _targets(image, rest[0], transform) if rest else {}
        result = threads.transform(image=(image / max_value).astype(np.float32), **targets)
        if "mask" in targets:
            rest[0] = result["mask"]
        elif "bboxes" in targets:
            kept = np.reshape(result["bboxes"], (-1, 5))
            rest[0] = np.tile(np.array([0, 0, 0, 0, -1], rest[0].dtype), (len(rest[0]), 1))
            rest[0][: len(kept)] = kept
        image = result["image"] * max_value
        return (image, *rest) if rest else image

    return augment


def _targets(image: np.ndarray, y: Any, transform: Any) -> dict[str, np.ndarray]:
    if isinstance(y, dict):
        raise MisuseError("y is a dict. Use `.map` to keep one label, mask or array of boxes.")
    if np.shape(y)[:2] == image.shape[:2]:
        return {"mask": y}
    if np.shape(y)[1:] != (5,):
        return {}
    if "bboxes" not in transform.processors:
        raise MisuseError(
            "y holds boxes, which the transform would leave behind. Give it "
            'bbox_params=albumentations.BboxParams("pascal_voc").'
        )
    return {"bboxes": y[y[:, 4] >= 0]}
