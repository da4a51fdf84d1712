"""Saving a run, and resuming it."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from typing import Any, Literal

import keras

from tfdist import platforms
from tfdist.checkpoints.manager import CheckpointManager, Options
from tfdist.checkpoints.run_state import History
from tfdist.common.arguments import one_of, optional_whole_number
from tfdist.data.files import storage
from tfdist.training.hooks import TrainingRun


class Checkpoint(keras.callbacks.Callback):
    """Saves the whole state of `tfdist.fit`. Run the same script again, and it resumes.

    It also saves at the end, and on SIGTERM or Ctrl-C. A finished run restores its weights and
    history, and a larger `epochs` continues it. Each further `fit` on the model is a phase with
    checkpoints of its own.

    Args:
        directory: A local or remote folder, by default the platform's. Only the chief needs it.
        every_steps: Saves after every so many steps, as well.
        every_seconds: The time between saves, or None for no saves by time. "auto" takes 100 times
            what a save costs, from 10 seconds up to 10 minutes.
        if_different: What to do if `directory` holds another run's checkpoint: "refuse", or start
            (and later resume) a "new" one in a subfolder.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str] | None = None,
        every_steps: int | None = None,
        every_seconds: float | Literal["auto"] | None = "auto",
        *,
        if_different: Literal["refuse", "new"] = "refuse",
    ) -> None:
        super().__init__()
        default = platforms.folders().checkpoints
        self.directory = storage.folder_path(platforms.folder_or(default, directory))
        if every_seconds not in ("auto", None) and not (
            isinstance(every_seconds, int | float) and 0 < every_seconds < math.inf
        ):
            raise ValueError(
                f"every_seconds={every_seconds!r} is not valid. "
                "Pass a number above 0, 'auto' or None."
            )
        one_of("if_different", if_different, ("refuse", "new"))
        every_steps = optional_whole_number("every_steps", every_steps)
        self._options = Options(self.directory, every_steps, every_seconds, if_different)
        self._history: History | None = None

    @contextlib.contextmanager
    def keep(self, run: TrainingRun) -> Iterator[CheckpointManager]:
        if any(isinstance(c, keras.callbacks.BackupAndRestore) for c in run.callbacks.callbacks):
            raise ValueError("callbacks holds both Checkpoint and BackupAndRestore. Pass one.")
        self._history = []
        try:
            with (
                contextlib.ExitStack() as locks,
                CheckpointManager(run, self._options, self._history, locks).active() as manager,
            ):
                yield manager
        finally:
            self._history = None

    def on_train_begin(self, logs: dict[str, Any] | None = None) -> None:
        if self._history is None:
            raise RuntimeError(
                "Checkpoint was passed to model.fit, which cannot resume in mid-epoch. "
                "Call tfdist.fit(model, ...) instead, or tfdist.attach(model) first."
            )

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        assert self._history is not None and logs is not None
        self._history.append((epoch, logs))  # Not a copy, since later callbacks add to them.

    def get_state(self) -> None:
        """The history is stored apart."""

    def set_state(self, _: None) -> None:
        pass
