"""Stopping when a monitored value no longer improves."""

from __future__ import annotations

import math
from typing import Any

import keras

from tfdist.arguments import one_of, whole_number


class EarlyStopping(keras.callbacks.EarlyStopping):
    """Keras's `EarlyStopping`, with its arguments, and these differences.

    The best weights come back by default. Epochs that begin during a `Warmup` use up no patience,
    though one of them can be the best. A monitor that does not exist is an error.
    """

    patience: float

    def __init__(
        self,
        monitor: str = "val_loss",
        min_delta: float = 0,
        patience: int = 0,
        verbose: int = 0,
        mode: str = "auto",
        baseline: float | None = None,
        restore_best_weights: bool = True,
        start_from_epoch: int = 0,
    ) -> None:
        one_of("mode", mode, ("auto", "min", "max"))
        super().__init__(
            monitor=monitor,
            min_delta=min_delta,
            patience=whole_number("patience", patience, minimum=0),
            verbose=verbose,
            mode=mode,
            baseline=baseline,
            restore_best_weights=restore_best_weights,
            start_from_epoch=start_from_epoch,
        )

    def on_train_begin(self, logs: dict[str, Any] | None = None) -> None:
        super().on_train_begin(logs)
        self.best = None
        if self.monitor.startswith("val_") and not self._params.get("validates", True):
            raise ValueError(
                f"monitor={self.monitor!r} needs validation, but fit has no validation_data. "
                f"Pass some, or monitor={self.monitor.removeprefix('val_')!r}."
            )

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        logs = logs or {}
        if self.monitor not in logs:
            validated = any(name.startswith("val_") for name in logs)
            if self.monitor.startswith("val_") and not validated and self._params.get("validates"):
                return  # `validation_freq` skipped this epoch.
            known = ", ".join(map(repr, logs))
            raise ValueError(f"monitor={self.monitor!r} does not exist. Pass one of {known}.")
        if self.best is not None and math.isnan(self.best):
            self.best = None  # Nothing compares as better than NaN.
        patience = self.patience
        warming_up = self._params.get("warming_up")
        if warming_up:
            self.patience = math.inf
        super().on_epoch_end(epoch, logs)
        self.patience = patience
        if warming_up:
            self.wait = 0

    @property
    def _params(self) -> dict[str, Any]:
        return self.params or {}
