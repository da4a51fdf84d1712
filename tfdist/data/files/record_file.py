"""The TFRecord format: where a file's records lie, and their checksums."""

from __future__ import annotations

import array
import dataclasses
import struct
import zlib
from collections.abc import Collection
from typing import BinaryIO

import google_crc32c
import numpy as np
from numpy.typing import NDArray

from tfdist.common.log import log
from tfdist.data.files import storage
from tfdist.data.files.derived import derived_file
from tfdist.data.permutation import Indices

# A record is its length (8 bytes), that length's checksum (4), its content, and a checksum (4).
HEAD, TAIL = 12, 4
_PIECE = 1 << 20
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_ENTRY = np.dtype([("bound", "<i8"), ("checksum", "<u4")])


@dataclasses.dataclass(frozen=True)
class Index:
    """What is known of a file's records without reading them."""

    path: str  # Of the uncompressed records.
    bounds: Indices  # The start of each record, and then the end of the last.
    checksums: NDArray[np.uint32]  # As the file has them, so that only contents need be read.


def checksums_of(contents: Collection[bytes]) -> NDArray[np.uint32]:
    """Returns each record's CRC-32C, masked as the format has it."""
    crc = np.fromiter(map(google_crc32c.value, contents), np.uint32, len(contents))
    return ((crc >> 15) | (crc << 17)) + np.uint32(0xA282EAD8)


def index_of(path: str) -> Index:
    """Returns the index of a file, which is made once for each version of it."""
    with storage.open_file(path, HEAD) as file:
        head = file.read(HEAD)
    plain = path
    if head and not _is_head(head):
        plain = derived_file(path, "content", lambda target: _unpack(path, target))
    kept = derived_file(path, "layout", lambda target: _write_index(plain, target))
    entries = np.fromfile(kept, _ENTRY)
    return Index(plain, entries["bound"], entries["checksum"][1:])


def _is_head(head: bytes) -> bool:
    return len(head) == HEAD and checksums_of([head[:8]])[0] == int.from_bytes(head[8:], "little")


def _unpack(path: str, target: BinaryIO) -> None:
    stream = zlib.decompressobj(_GZIP_OR_ZLIB)
    with storage.open_file(path, storage.LONG_REQUEST) as file:
        rest = b""
        while packed := rest or file.read(_PIECE):
            if stream.eof:  # Gzip files may be joined.
                stream = zlib.decompressobj(_GZIP_OR_ZLIB)
            try:
                target.write(stream.decompress(packed, 16 * _PIECE))
            except zlib.error as error:
                raise ValueError("it is not a TFRecord file, or is damaged") from error
            rest = stream.unused_data or stream.unconsumed_tail
        target.write(stream.flush())
    if not stream.eof:
        raise ValueError("it ends too early, so it was cut short")
    log.info("Unpacked %s, so that its records can be read in any order.", path)


def _write_index(path: str, target: BinaryIO) -> None:
    size, position = storage.size_and_time(path)[0], 0
    # A seam is the end of one record together with the head of the next.
    starts, seams = array.array("q"), bytearray(TAIL)
    with storage.open_file(path, storage.LONG_REQUEST) as file:
        seams += file.read(HEAD)
        while position + HEAD <= size:
            starts.append(position)
            position += HEAD + struct.unpack_from("<Q", seams, len(seams) - HEAD)[0] + TAIL
            file.seek(min(position - TAIL, size))
            seams += file.read(TAIL + HEAD)
    seams = seams.ljust((len(starts) + 1) * (TAIL + HEAD), b"\0")
    table = np.frombuffer(seams, [("tail", "<u4"), ("length", "V8"), ("checksum", "<u4")])
    heads = table[:-1]
    if len(damaged := np.flatnonzero(checksums_of(heads["length"].tolist()) != heads["checksum"])):
        raise ValueError(f"its record {damaged[0]} is damaged, or it is not a TFRecord file")
    if position != size:
        raise ValueError("it ends in the middle of a record, so it was cut short")
    starts.append(size)
    entries = np.empty(len(starts), _ENTRY)
    entries["bound"], entries["checksum"] = starts, table["tail"]
    target.write(entries.tobytes())
