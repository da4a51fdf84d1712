"""Stopping when a monitored value no longer improves."""

from __future__ import annotations

import math
import time
from typing import Any

import keras

from tfdist.common.arguments import one_of, whole_number
from tfdist.common.log import log
from tfdist.internals import keras_api
from tfdist.training.hooks import RunFacts


class EarlyStopping(keras.callbacks.EarlyStopping):
    """Stops when a monitored value no longer improves, and restores the best weights.

    It takes the arguments of Keras's `EarlyStopping`, and two more. Epochs that begin during a
    `Warmup` use up no patience, though one of them can be the best.

    Args:
        monitor: The name of the logged value to watch. One that does not exist is an error.
        min_delta: The least change that counts as an improvement.
        patience: How many epochs without improvement end training. By default 0, but without limit
            where there is a `target` or `max_seconds`.
        verbose: With 1, it says when it stops and which weights it restores.
        mode: Whether the value should fall ("min") or rise ("max"). "auto" asks the metric.
        baseline: A value that an epoch must beat for the patience to start anew.
        restore_best_weights: Whether the model ends with the weights of its best epoch. Unlike in
            Keras, that is the default.
        start_from_epoch: How many epochs pass before it begins to watch.
        target: Also stops once the monitored value is at least this good.
        max_seconds: Also stops after so much training time, in mid-epoch if need be. A resumed run
            counts the time that it had used before.
    """

    needs_every_step = False
    patience: float

    def __init__(
        self,
        monitor: str = "val_loss",
        min_delta: float = 0,
        patience: int | None = None,
        verbose: int = 0,
        mode: str = "auto",
        baseline: float | None = None,
        restore_best_weights: bool = True,
        start_from_epoch: int = 0,
        *,
        target: float | None = None,
        max_seconds: float | None = None,
    ) -> None:
        one_of("mode", mode, ("auto", "min", "max"))
        if max_seconds is not None and not max_seconds > 0:
            raise ValueError(f"max_seconds={max_seconds!r} is not valid. Pass a number above 0.")
        self.target, self.max_seconds = target if target is None else float(target), max_seconds
        super().__init__(
            monitor=monitor,
            min_delta=min_delta,
            patience=whole_number("patience", patience or 0, minimum=0),
            verbose=verbose,
            mode=mode,
            baseline=baseline,
            restore_best_weights=restore_best_weights,
            start_from_epoch=start_from_epoch,
        )
        if patience is None and (target, max_seconds) != (None, None):
            self.patience = math.inf

    def on_train_begin(self, logs: dict[str, Any] | None = None) -> None:
        super().on_train_begin(logs)
        self.best, self._seconds, self._lap = None, 0.0, _Stopwatch()
        validates = RunFacts.of(self).validates
        if validates is None:
            validates = keras_api.stock_fit_argument("validation_data") is not None
        if self.monitor.startswith("val_") and not validates:
            raise ValueError(
                f"monitor={self.monitor!r} needs validation, but fit has no validation_data. "
                f"Pass some, or monitor={self.monitor.removeprefix('val_')!r}."
            )

    def on_train_batch_begin(self, batch: int, logs: dict[str, Any] | None = None) -> None:
        self._watch_time()

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        logs = logs or {}
        self._watch_time()
        if self.monitor not in logs:
            validated = any(name.startswith("val_") for name in logs)
            if self.monitor.startswith("val_") and not validated:
                return  # `validation_freq` skipped this epoch.
            known = ", ".join(map(repr, logs))
            raise ValueError(f"monitor={self.monitor!r} does not exist. Pass one of {known}.")
        if self.best is not None and math.isnan(self.best):
            self.best = None  # Nothing compares as better than NaN.
        patience = self.patience
        warming_up = RunFacts.of(self).warming_up
        if warming_up:
            self.patience = math.inf
        super().on_epoch_end(epoch, logs)
        self.patience = patience
        if warming_up:
            self.wait = 0
        if self.best is not None:
            RunFacts.of(self).best_epoch = self.best_epoch
        value = logs[self.monitor]
        reached = self.target is not None and self.monitor_op(value, self.target)
        if epoch >= self.start_from_epoch and (reached or value == self.target):
            log.info(
                "Stopping, since %s is %.4g, and its target %g.", self.monitor, value, self.target
            )
            if self.restore_best_weights:  # A gain under `min_delta` may have reached it.
                self.best_weights = self.model.get_weights()
            self.best, self.best_epoch, self.stopped_epoch = value, epoch, epoch
            RunFacts.of(self).best_epoch, self.model.stop_training = epoch, True

    def _watch_time(self) -> None:
        if self.max_seconds is not None and not self.model.stop_training:
            self._seconds += self._lap()
            if self._seconds >= self.max_seconds:
                log.info("Stopping, since max_seconds=%g have passed.", self.max_seconds)
                self.model.stop_training = True


class _Stopwatch:
    """Times laps. As a plain number, a checkpoint would carry it to another process's clock."""

    def __init__(self) -> None:
        self._last = time.monotonic()

    def __call__(self) -> float:
        before, self._last = self._last, time.monotonic()
        return self._last - before
