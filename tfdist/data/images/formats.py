"""Opens an image of any format by its content, since DICOM files often have no extension."""

from __future__ import annotations

from typing import BinaryIO

import numpy as np

from tfdist.data.files import storage
from tfdist.data.images import large
from tfdist.data.images.dicom import open_dicom
from tfdist.data.images.ordinary import open_ordinary
from tfdist.data.images.tiff import open_tiff
from tfdist.internals import tf_api

_JPEG = ("jfif", "jpe", "jpeg", "jpg")
_DICOM = ("dcm", "dicom", "ima")
EXTENSIONS = {*_JPEG, *_DICOM, "avif", "bmp", "gif", "pgm", "png", "ppm", "tif", "tiff", "webp"}

_TRANSPOSED = 5  # As an Orientation tag.
_MOST_CHANNELS = 64


def open_image(file: large.ImageFile, with_alpha: bool = False) -> large.LargeImage:
    """Reads an image's header. Every source gets its pixels through this function."""
    with file.open() as stream:
        start = stream.read(132)
        stream.seek(0)
        # A DICOM file's first 128 bytes are free, and may even be a TIFF's.
        if _starts_dicom(start):
            return open_dicom(file, stream)
        if start.startswith(np.lib.format.MAGIC_PREFIX):
            return _open_npy(file, stream)
        is_tiff = start[:4] in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
        return (is_tiff and open_tiff(file, stream)) or open_ordinary(file, stream, with_alpha)


def open_whole_image(path: str) -> large.LargeImage:
    """Opens an image of ordinary size with one read of its file."""
    return open_image(large.ImageFile(path, large.DecodedPieces(), tf_api.file_content(path)))


def is_image(path: str) -> bool:
    """Tells by the extension. Scanners name files by numbers, so those are looked into."""
    name = path[path.rfind("/") + 1 :]
    _, dot, extension = name.rpartition(".")
    if dot and not extension.isdigit():
        return extension.lower() in EXTENSIONS
    if name.upper() == "DICOMDIR":
        return False
    with storage.open_file(path) as stream:
        return _starts_dicom(stream.read(132))


def _starts_dicom(start: bytes) -> bool:
    return start[128:] == b"DICM" or start[:2] in (b"\x08\0", b"\x02\0")


def _open_npy(file: large.ImageFile, stream: BinaryIO) -> large.LargeImage:
    npy = np.lib.format
    read_header = (
        npy.read_array_header_1_0 if npy.read_magic(stream)[0] == 1 else npy.read_array_header_2_0
    )
    shape, transposed, dtype = read_header(stream)
    channels = shape[2] if len(shape) == 3 else 1
    if (
        dtype.kind not in "biuf"
        or len(shape) not in (2, 3)
        or channels > max(_MOST_CHANNELS, shape[0])
    ):
        raise ValueError(
            f"it is {dtype} of shape {shape}. Save numbers of [height, width] or "
            "[height, width, channel]"
        )
    height, width = shape[1::-1] if transposed else shape[:2]
    layout = (channels, height, width, 1) if transposed else (1, height, width, channels)
    read = large.raw_planes(file, stream.tell(), layout, dtype)
    image = large.LargeImage(height, width, read, large.limits_of(dtype), has_alpha=channels == 4)
    return image.turned(_TRANSPOSED) if transposed else image
