"""Files that cannot be read: errors that name them, and leaving a few out on request."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Mapping

import tensorflow as tf

from tfdist.common.arguments import whole_number
from tfdist.common.log import log

_MOST_NAMED = 10


class BadFileError(ValueError):
    """Raised for a file that is missing, damaged or not what it should be.

    Args:
        path: The file's path. It is kept as an attribute.
        reason: What is wrong with the file. It is kept as an attribute too.
    """

    def __init__(self, path: str, reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.reason = path, reason

    def __str__(self) -> str:
        return f"Cannot read {self.path}: {self.reason}"


class MisuseError(ValueError):
    """Raised where the program is at fault, so that leaving a file out would only hide it."""


@contextlib.contextmanager
def blaming(path: str) -> Iterator[None]:
    try:
        yield
    except (BadFileError, MisuseError, MemoryError):
        raise
    except Exception as error:
        raise BadFileError(path, reason_of(error)) from error


def reason_of(error: Exception) -> str:
    if isinstance(error, FileNotFoundError | tf.errors.NotFoundError):
        missing = getattr(error, "filename", None)
        return f"{missing or 'it'} does not exist."
    text = str(error).strip()
    if isinstance(error, tf.errors.OpError):  # Its cause stands between a stack and node names.
        lines = [line for line in text.splitlines() if line.strip() and "[[" not in line]
        text = lines[-1] if lines else text
    kind = "" if type(error) is ValueError else f"{type(error).__name__}: "
    return f"{kind}{text.rstrip('.')}."


class BadFiles:
    """The files that a source and all pipelines made from it have left out."""

    def __init__(self, limit: int) -> None:
        self.limit = whole_number("max_bad_files", limit, minimum=0)
        self.reasons: dict[str, str] = {}
        self._lock = threading.Lock()

    def add_all(self, failures: Mapping[int, BadFileError]) -> None:
        for row in sorted(failures):
            self.add(failures[row])

    def add(self, error: BadFileError) -> None:
        """Records a bad file, or raises if it is one more than the limit allows."""
        with self._lock:
            if error.path in self.reasons:
                return
            if len(self.reasons) < self.limit:
                self.reasons[error.path] = error.reason
                log.warning("Leaving out %s: %s", error.path, error.reason)
                return
        fix = "Repair or remove it, or pass max_bad_files=N to leave out up to N such files."
        if self.limit:
            earlier = some_of(list(self.reasons))
            fix = f"That exceeds max_bad_files={self.limit}, after {earlier}."
        raise BadFileError(error.path, f"{error.reason} {fix}") from error.__cause__


def some_of(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more
