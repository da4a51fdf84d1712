"""Remote files, of which any range can be read with one request."""

from __future__ import annotations

import contextlib
import errno
import functools
import io
import os
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tfdist.common.log import log

_TIMEOUT = "300s"  # For one request, which shares the line with hundreds of others.

type ReadAt = Callable[[int, int], bytes]  # Takes a size and a start, as `os.pread` does.


class RemoteFile(io.RawIOBase):
    """A remote file with the methods that image readers rely on, which `GFile` lacks."""

    def __init__(self, path: str) -> None:
        self.name, self._position = path, 0
        with _naming(path):
            self.size, self._read_at = connect(path)

    def read_at(self, size: int, start: int) -> bytes:
        """Returns `size` bytes, or as many as there are. Several threads may call it at once."""
        if (size := min(size, self.size - start)) <= 0:
            return b""
        with _naming(self.name):
            return self._read_at(size, start)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        content = self._next(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def readall(self) -> bytes:
        return self._next(self.size)

    def _next(self, size: int) -> bytes:
        content = self.read_at(size, self._position)
        self._position += len(content)
        return content


def connect(path: str) -> tuple[int, ReadAt]:
    """Returns the size of a file, and a function that reads a range of it."""
    if path.startswith("gs://"):
        return _connect_to_google(*path.removeprefix("gs://").split("/", 1))

    def read_at(size: int, start: int) -> bytes:
        with tf.io.gfile.GFile(path, "rb") as file:
            file.seek(start)
            return bytes(file.read(size))

    return tf.io.gfile.stat(path).length, read_at


_public_buckets: set[str] = set()


def _connect_to_google(bucket: str, name: str) -> tuple[int, ReadAt]:
    """TensorFlow's own client would download 64 MB for any read, however short.

    Like that client, this tries the default credentials, and then none.
    """
    from obstore.exceptions import BaseError

    try:
        store = _store(bucket, bucket in _public_buckets)
        size = store.head(name)["size"]
    except BaseError as error:
        try:
            size = (store := _store(bucket, True)).head(name)["size"]
        except (BaseError, OSError):
            raise error from None
        log.info("Reading gs://%s without credentials, after: %s", bucket, _summary(error))
        _public_buckets.add(bucket)
    return size, lambda length, start: bytes(store.get_range(name, start=start, length=length))


@functools.cache
def _store(bucket: str, anonymous: bool) -> Any:
    from obstore.store import GCSStore

    return GCSStore(bucket, skip_signature=anonymous, client_options={"timeout": _TIMEOUT})


def _summary(error: Exception) -> str:
    return str(error).partition("\n")[0]  # obstore goes on with a dump of its own structures.


@contextlib.contextmanager
def _naming(path: str) -> Iterator[None]:
    """Adds the path to the storage's errors, so that they are not taken for the local disk's."""
    try:
        yield
    except (ImportError, MemoryError, tf.errors.OpError):
        raise
    except Exception as error:
        kind = FileNotFoundError if isinstance(error, FileNotFoundError) else OSError
        raise kind(errno.EIO, _summary(error), path) from error
