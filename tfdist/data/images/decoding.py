"""Decodes image files of ordinary size into arrays."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfdist.common.arguments import one_of, whole_number
from tfdist.common.extras import require
from tfdist.data.images import jpeg, large
from tfdist.data.images.channels import with_channels
from tfdist.data.images.formats import open_image
from tfdist.data.images.ordinary import check_pixels
from tfdist.internals import tf_api

type Size = tuple[int, int]

_PHOTO_ASPECT = 1.5


def checked_size(name: str, size: int | Sequence[int]) -> Size:
    pair = list(size) if isinstance(size, Sequence | np.ndarray) else [size, size]
    if len(pair) != 2:
        raise ValueError(f"{name}={size!r} is not valid. Pass a side, or (height, width).")
    return whole_number(name, pair[0]), whole_number(name, pair[1])


class Decoder:
    """Decodes images of any mode and depth to upright arrays of one layout, from 0 to 255."""

    def __init__(self, image_size: int | Sequence[int] | None, channels: int | None) -> None:
        one_of("channels", channels, (1, 3, 4, None))
        self.size = None if image_size is None else checked_size("image_size", image_size)
        self._channels = channels
        self._cv2 = require("cv2", "images")

    def read(self, path: str) -> tuple[np.ndarray, Size]:
        """Returns the pixels as [height, width, channel], and the upright size before resizing."""
        content = tf_api.file_content(path)
        original, pixels = jpeg.plain_size(content), None
        if original:
            check_pixels(*original)
            pixels = self._quickly(content, original)
        if original is None or pixels is None:
            file = large.ImageFile(path, large.DecodedPieces(), content)
            image = open_image(file, with_alpha=self._channels == 4)
            check_pixels(image.height, image.width)
            if original is None and image.is_jpeg and not image.is_converted:
                pixels = self._quickly(content, (image.height, image.width))
            original = image.height, image.width
            pixels = self._any_format(image) if pixels is None else pixels
        return np.atleast_3d(self._resized(pixels)), original

    def _any_format(self, image: large.LargeImage) -> np.ndarray:
        pixels = image.stored(0, 0, image.height, image.width)
        if image.limits != (0, 255) or image.inverted or image.rescale:
            pixels = image.scaled(pixels, 255)
        elif image.palette is not None:
            pixels = image.palette.astype(np.uint8).take(pixels[..., 0], axis=0, mode="clip")
        return with_channels(pixels, self._channels, image.has_alpha)

    def _resized(self, pixels: np.ndarray) -> np.ndarray:
        """Interpolation skips pixels below half the size, so blocks are averaged down to there."""
        cv2, size = self._cv2, pixels.shape[:2]
        if self.size is None or self.size == size:
            return pixels
        ratios = [old / new for old, new in zip(size, self.size, strict=True)]
        # A photo's longer side follows its shorter one, as it does when a JPEG is decoded small.
        blocks = [2 ** _halvings(max(min(ratios), each / _PHOTO_ASPECT)) for each in ratios]
        if max(blocks) > 1:
            height, width = (-(-side // block) for side, block in zip(size, blocks, strict=True))
            pixels = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)
            pixels = pixels.astype(np.float32, copy=False)  # So that it is rounded only once.
        # OpenCV would wait for Python's lock to make this array.
        room = np.empty((*self.size, *pixels.shape[2:]), pixels.dtype)
        return np.asarray(cv2.resize(pixels, self.size[::-1], room))

    def _quickly(self, content: bytes, original: Size) -> Any:
        """Decodes a JPEG with OpenCV, which is faster than Pillow, or returns None.

        OpenCV may not notice that a file was cut short, so it gets only files that end properly.
        """
        cv2 = self._cv2
        if self._channels not in (1, 3) or not content.endswith(jpeg.END):
            return None
        flags = cv2.IMREAD_GRAYSCALE if self._channels == 1 else cv2.IMREAD_COLOR_RGB
        if self.size:  # A JPEG can be decoded at a half, a quarter or an eighth of its size.
            excess = min(original[0] / self.size[0], original[1] / self.size[1])
            if halvings := min(_halvings(excess), 3):
                flags |= getattr(cv2, f"IMREAD_REDUCED_GRAYSCALE_{2**halvings}")
        return cv2.imdecode(np.frombuffer(content, np.uint8), flags)


def _halvings(excess: float) -> int:
    return max(int(math.log2(excess)), 0)
