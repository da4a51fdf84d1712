"""An image that is read region by region, and what all file formats share to read it."""

from __future__ import annotations

import collections
import concurrent.futures
import dataclasses
import functools
import io
import math
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, BinaryIO

import numpy as np

from tfdist.common.log import log
from tfdist.data.files import ranges, storage
from tfdist.data.permutation import Indices

MAX_DECODED_BYTES = 4 << 30

_KEPT_BYTES = 128 << 20
_LARGE_PIECE = 4 << 20
_PIXELS_IN_A_BAND = 4 << 20
_MOST_BITS_IN_USE = 16  # Wider integers fill too little of their range for it to be a scale.

type Range = tuple[float, float]
# From top, left, bottom and right to [height, width, channel].
type ReadRegion = Callable[[int, int, int, int], np.ndarray]


@dataclasses.dataclass(frozen=True)
class LargeImage:
    """An image whose header has been read, and whose pixels are read region by region."""

    height: int
    width: int
    stored: ReadRegion
    # The stored values that show as black and as white, once `rescale` has been applied.
    limits: Range | None
    inverted: bool = False
    rescale: Callable[[np.ndarray], np.ndarray] | None = None
    # How the file asks to be shown: from rescaled values to between 0 and 1.
    window: Callable[[np.ndarray], np.ndarray] | None = None
    palette: np.ndarray | None = None
    has_alpha: bool = False  # Whether the last channel is opacity.
    is_jpeg: bool = False
    is_converted: bool = False  # Whether `stored` gives other channels than the file holds.

    def values(self, stored: np.ndarray) -> np.ndarray:
        """Turns stored pixels into measured values, bright where high."""
        values = self._measured(stored)
        return self._inverted(values, sum(self.limits or ()))

    def scaled(self, stored: np.ndarray, white: int, within: Range | None = None) -> np.ndarray:
        """Turns stored pixels into values from 0 to `white`.

        They span `within`, the file's window, the range of its bits or else that of its values.
        """
        values = self._measured(stored)
        if self.window and not within:
            values, within = self.window(values), (0, 1)
        low, high = within or self.limits or self._own_range
        values = ((values - low) / ((high - low) / white)).clip(0, white)
        return np.nan_to_num(self._inverted(values, white), copy=False)

    def _measured(self, stored: np.ndarray) -> np.ndarray:
        if self.palette is not None:
            stored = self.palette[stored[..., 0]]
        return np.array(self.rescale(stored) if self.rescale else stored, np.float32)

    def _inverted(self, values: np.ndarray, total: float) -> np.ndarray:
        if self.inverted:
            colors = values[..., : values.shape[-1] - self.has_alpha]
            np.subtract(total, colors, out=colors)
        return values

    @functools.cached_property
    def _own_range(self) -> Range:
        """It includes 0 and 1, so that values which lie between those stay as they are."""
        low, high = 0.0, 1.0
        for values in map(self._measured, self.bands()):
            finite = values[np.isfinite(values)]
            low, high = float(finite.min(initial=low)), float(finite.max(initial=high))
        return low, high

    def bands(self) -> Iterator[np.ndarray]:
        """Yields all stored pixels, some lines at a time."""
        lines = max(_PIXELS_IN_A_BAND // self.width, 1)
        for top in range(0, self.height, lines):
            yield self.stored(top, 0, min(top + lines, self.height), self.width)

    def turned(self, orientation: int | None) -> LargeImage:
        """Returns the image as a viewer shows it, given its Orientation tag of TIFF or EXIF."""
        if orientation not in range(2, 9):
            return self
        swapped = orientation in (5, 6, 7, 8)
        height, width = (self.width, self.height) if swapped else (self.height, self.width)
        down = -1 if orientation in (3, 4, 7, 8) else 1
        across = -1 if orientation in (2, 3, 6, 7) else 1

        def read(top: int, left: int, bottom: int, right: int) -> np.ndarray:
            if down < 0:
                top, bottom = height - bottom, height - top
            if across < 0:
                left, right = width - right, width - left
            if swapped:
                return self.stored(left, top, right, bottom).swapaxes(0, 1)[::down, ::across]
            return self.stored(top, left, bottom, right)[::down, ::across]

        return dataclasses.replace(self, height=height, width=width, stored=read)


def limits_of(dtype: np.dtype, bits: int | None = None) -> Range | None:
    bits = 1 if dtype.kind == "b" else bits or 8 * dtype.itemsize
    if dtype.kind == "f" or bits > _MOST_BITS_IN_USE:
        return None
    count = 2**bits
    return (-count // 2, count // 2 - 1) if dtype.kind == "i" else (0, count - 1)


@dataclasses.dataclass(frozen=True)
class ImageFile:
    """The bytes of an image, in storage or read already, and the cache for what they decode to."""

    path: str
    pieces: DecodedPieces
    content: bytes | None = None

    def open(self) -> BinaryIO:
        return storage.open_file(self.path) if self.content is None else io.BytesIO(self.content)

    def size(self) -> int:
        return storage.size_and_time(self.path)[0] if self.content is None else len(self.content)

    def read_ranges(self, starts: Indices, lengths: Indices) -> list[bytes]:
        if self.content is None:
            return ranges.read_ranges(self.path, starts, lengths)
        if (stops := starts + lengths).max() > len(self.content):
            raise ValueError("it ends too early, so it was cut short")
        return [self.content[a:b] for a, b in zip(starts.tolist(), stops.tolist(), strict=True)]

    def whole(self, size: int, decode: Callable[[], np.ndarray]) -> ReadRegion:
        """Returns a region reader for a file that can only be decoded all at once."""
        check_decoded_size(size)
        return lambda top, left, bottom, right: np.atleast_3d(
            self.pieces.get((self.path, -1), size, decode)[top:bottom, left:right]
        )


def raw_planes(
    file: ImageFile, offset: int, shape: tuple[int, int, int, int], dtype: np.dtype
) -> ReadRegion:
    """Returns a region reader for uncompressed pixels of [plane, height, width, channel]."""
    planes, height, width, channels = shape
    pixel = channels * dtype.itemsize
    if file.size() < offset + math.prod(shape) * dtype.itemsize:
        raise ValueError("it ends too early, so it was cut short")

    def read(top: int, left: int, bottom: int, right: int) -> np.ndarray:
        lines = np.add.outer(np.arange(planes) * height, np.arange(top, bottom)).ravel()
        starts = offset + (lines * width + left) * pixel
        pieces = file.read_ranges(starts, np.full(len(lines), (right - left) * pixel))
        region = np.frombuffer(b"".join(pieces), dtype).reshape(planes, bottom - top, -1, channels)
        return np.moveaxis(region, 0, 2).reshape(bottom - top, right - left, -1)

    return read


def check_decoded_size(size: int) -> None:
    if size > MAX_DECODED_BYTES:
        raise ValueError(
            f"{size:,} bytes of it would have to be decoded at once, and the limit is "
            f"{MAX_DECODED_BYTES:,}. Store it as a tiled TIFF"
        )


class DecodedPieces:
    """A cache of the latest decoded pieces of images. Threads that want one decode it once."""

    def __init__(self) -> None:
        self._pieces: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()
        self._said_slow = False

    def get(self, key: tuple[str, int], size: int, decode: Callable[[], np.ndarray]) -> np.ndarray:
        with self._lock:
            if is_new := key not in self._pieces:
                self._make_room(key[0], size)
                self._pieces[key] = concurrent.futures.Future(), size
            self._pieces.move_to_end(key)
            future = self._pieces[key][0]
        if is_new:
            try:
                future.set_result(decode())
            except BaseException as error:
                future.set_exception(error)
                with self._lock:  # The next attempt may succeed.
                    self._bytes -= self._pieces.pop(key, (None, 0))[1]
        piece: np.ndarray = future.result()
        return piece

    def _make_room(self, path: str, size: int) -> None:
        self._bytes += size
        # An image and its mask must both fit.
        while self._bytes > _KEPT_BYTES and len(self._pieces) > 1:
            self._bytes -= self._pieces.popitem(last=False)[1][1]
            if size > _LARGE_PIECE and not self._said_slow:
                self._said_slow = True
                log.info(
                    "A tile of %s takes decoding %d MB. That is slow; a tiled TIFF is not.",
                    path,
                    size >> 20,
                )
