"""The checkpoints of one call of `fit`, in a folder that may hold other things too."""

from __future__ import annotations

import contextlib
import os
import re
from typing import Any

import tensorflow as tf

from tfdist.checkpoints import file_format
from tfdist.data.bad_files import some_of
from tfdist.log import log

_KEPT = 2
_ENDING = ".tfdist"


class Series:
    def __init__(self, folder: str, name: str) -> None:
        self.folder, self._name = folder, name
        self._newest = 0  # The number of the newest that is known to be whole.
        self._damaged: list[int] = []

    def read_latest(self) -> Any:
        """The state in the newest whole checkpoint, or None. It changes no file."""
        for number in sorted(self._numbers(), reverse=True):
            try:
                state = file_format.read(self._path(number))
            except file_format.DamagedError:
                self._damaged.append(number)
                continue
            self._newest = number
            break
        else:
            state = None
        damaged = some_of(list(map(self._path, self._damaged)))
        if state is None and max(self._damaged, default=0) > 1:
            raise ValueError(
                f"Every checkpoint of this run is damaged: {damaged}. Restore one from a backup, "
                "or remove them to train from the start."
            )
        if damaged:
            instead = self._path(self._newest) if state else "the start"
            log.warning(
                "%s is incomplete or damaged, so training goes on from %s.", damaged, instead
            )
        return state

    def check_writable(self) -> None:
        probe = os.path.join(self.folder, f"{self._name}.probe{_ENDING}")
        try:
            tf.io.gfile.makedirs(self.folder)
            with tf.io.gfile.GFile(probe, "wb") as file:
                file.write(b"")
            tf.io.gfile.remove(probe)
        except tf.errors.ResourceExhaustedError:
            pass  # A full disk may pass, and each save reports it.
        except tf.errors.OpError as error:
            raise OSError(
                f"directory={self.folder!r} cannot be written ({error.message}). Pass another."
            ) from error

    def add(self, state: Any) -> str:
        """Returns the new file's path. A failure leaves the earlier checkpoints as they were."""
        tf.io.gfile.makedirs(self.folder)
        numbers = self._numbers()
        if any(number > self._newest and number not in self._damaged for number in numbers):
            raise FileExistsError("another run is writing there; give each its own directory")
        path = self._path(self._newest + 1)
        self._damaged.append(self._newest + 1)  # Until it is seen to be whole.
        try:
            file_format.write(path, state)
        except BaseException:
            with contextlib.suppress(tf.errors.OpError):
                tf.io.gfile.remove(path)
            raise
        self._newest += 1
        for number in numbers:
            if not self._newest - _KEPT < number <= self._newest:
                tf.io.gfile.remove(self._path(number))
        self._damaged = []
        return path

    def _path(self, number: int) -> str:
        return os.path.join(self.folder, f"{self._name}.{number:06}{_ENDING}")

    def _numbers(self) -> list[int]:
        names = tf.io.gfile.listdir(self.folder) if tf.io.gfile.isdir(self.folder) else []
        pattern = re.compile(rf"{self._name}\.([0-9]{{6}}|[1-9][0-9]{{6,}})\{_ENDING}")
        return [int(match[1]) for match in map(pattern.fullmatch, names) if match]
