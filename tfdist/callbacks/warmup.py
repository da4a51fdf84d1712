"""Scaling an optimizer to a larger batch, gradually."""

from __future__ import annotations

import math
import weakref
from typing import Any

import keras
import numpy as np

from tfdist import scaling
from tfdist.arguments import one_of, optional_whole_number, whole_number
from tfdist.log import log
from tfdist.optimizers import current_rate, unwrapped
from tfdist.training.adjustment import Adjustment

_DEFAULT_EPOCHS = 5
_ADAPTIVE = (
    "Adam",
    "Adamax",
    "Nadam",
    "RMSprop",
    "Adagrad",
    "Adadelta",
    "Adafactor",
    "Lamb",
    "Lion",
    "Ftrl",
    "Muon",
    "ScheduleFreeAdamW",
)


class Warmup(keras.callbacks.Callback):
    """Takes an optimizer tuned for `base_batch_size` to the batch size in use.

    The learning rate rises in a straight line, a little each step, from the tuned rate to the
    scaled one. This happens inside `tfdist.fit`'s compiled loop, and the optimizer keeps the values
    that you gave it. So schedules and `ReduceLROnPlateau` work as before, and nothing is ever
    scaled twice. The rate in effect is logged as "learning_rate".

    Args:
        base_batch_size: The global batch size for which the optimizer was tuned.
        epochs: The length of the ramp. It may be a fraction, or 0.
        rule: "linear", "sqrt", or "auto" for linear with SGD and sqrt with adaptive optimizers.
            "none" ramps up to a rate that you have already scaled, and changes nothing else.
        steps: The length of the ramp in steps, in place of `epochs`.
    """

    def __init__(
        self,
        base_batch_size: int,
        epochs: float = _DEFAULT_EPOCHS,
        rule: str = "auto",
        *,
        steps: int | None = None,
    ) -> None:
        super().__init__()
        self.base_batch_size = whole_number("base_batch_size", base_batch_size)
        self.steps = optional_whole_number("steps", steps, minimum=0)
        if steps is not None and epochs != _DEFAULT_EPOCHS:
            raise ValueError(f"epochs={epochs!r} and steps={steps!r} were both given. Pass one.")
        if not isinstance(epochs, int | float | np.number) or not 0 <= epochs < math.inf:
            raise ValueError(f"epochs={epochs!r} is not valid. Pass a number of at least 0.")
        one_of("rule", rule, ("auto", "linear", "sqrt", "none"))
        self.epochs, self.rule = epochs, rule
        self._planned = False
        self._step = 0
        self._stored_factor: float | None = None  # The latest, before a resume.
        self._last_optimizer: Any = None

    def plan(self, batch_size: int, steps_per_epoch: int | None, first_epoch: int) -> Adjustment:
        optimizer = self._optimizer
        if self.steps is not None:
            self._length = self.steps
        elif steps_per_epoch is None and self.epochs:
            raise ValueError(
                f"Warmup(epochs={self.epochs}) needs the length of an epoch, which this data does "
                "not tell. Pass steps= to Warmup, or steps_per_epoch= to fit."
            )
        else:
            self._length = round(self.epochs * (steps_per_epoch or 0))
        kappa = batch_size / self.base_batch_size
        rule = self._rule_for(optimizer)
        factor = scaling.rate_factor(rule, kappa)
        self._end = 1.0 if self.rule == "none" else factor
        if factor <= 1:
            self._length = 0  # A smaller rate needs no easing into.
        self._start = self._end / factor

        # Used again on the same optimizer, the ramp goes on from where it was.
        if self._last_optimizer is None or self._last_optimizer() is not optimizer:
            self._step = first_epoch * (steps_per_epoch or 0)
            self._last_optimizer = weakref.ref(optimizer)

        before = _settings(optimizer)
        after = {} if self.rule == "none" else scaling.scaled_settings(before, rule, kappa)
        rate = current_rate(optimizer)
        changes = [
            f"learning_rate {rate * self._start:.4g} -> {rate * self._end:.4g} "
            f"over {self._length} steps"
        ]
        changes += [f"{name} {before[name]:.4g} -> {value:.4g}" for name, value in after.items()]
        log.info(
            "Warmup for batch size %d -> %d (%s rule): %s.",
            *(self.base_batch_size, batch_size, rule, ", ".join(changes)),
        )
        self._planned, self._batch_size, self._stored_factor = True, batch_size, None
        has_velocity = isinstance(optimizer, keras.optimizers.SGD) and optimizer.momentum > 0
        return Adjustment(tuple(after.items()), corrects_velocity=has_velocity)

    def advance(self, steps: int) -> np.ndarray:
        factors = self._factors(np.arange(self._step - 1, self._step + steps))
        factors[0] = self._stored_factor or factors[0]
        self._step, self._stored_factor = self._step + steps, None
        # Keras's SGD keeps the rate inside its velocity, which must follow when the rate changes.
        return np.stack([factors[1:], factors[1:] / factors[:-1]], axis=1)

    def on_train_begin(self, logs: dict[str, Any] | None = None) -> None:
        planned, self._planned = self._planned, False
        if not planned:
            raise RuntimeError(
                "Warmup was passed to model.fit, but it works inside tfdist's loop. "
                "Call tfdist.fit(model, ...) instead."
            )

    def on_epoch_begin(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        self.params["warming_up"] = self._step < self._length  # All callbacks share `params`.

    def add_to_logs(self, logs: dict[str, Any]) -> None:
        logs["learning_rate"] = current_rate(self._optimizer) * self._latest_factor

    def describe(self) -> str:
        length = f"epochs={self.epochs:g}" if self.steps is None else f"steps={self.steps}"
        return f"Warmup({self.base_batch_size}, {length}, rule={self.rule!r})"

    def get_state(self) -> dict[str, Any]:
        return {
            "step": self._step,
            "batch_size": self._batch_size,
            "factor": self._stored_factor or self._latest_factor,
            "warming_up": self.params.get("warming_up", False),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        """Under another batch size, a ramp over epochs has come as far as the rows have."""
        ratio = state["batch_size"] / self._batch_size if self.steps is None else 1
        self._step, self._stored_factor = round(state["step"] * ratio), state["factor"]
        self.params["warming_up"] = state["warming_up"]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_last_optimizer": None}

    @property
    def _optimizer(self) -> Any:
        return unwrapped(self.model.optimizer)

    @property
    def _latest_factor(self) -> float:
        return float(self._factors(np.array([self._step - 1]))[0])

    def _factors(self, steps: np.ndarray) -> np.ndarray:
        return scaling.ramp(steps, self._length, self._start, self._end)

    def _rule_for(self, optimizer: Any) -> scaling.Rule:
        if self.rule == "linear" or (
            self.rule != "sqrt" and isinstance(optimizer, keras.optimizers.SGD)
        ):
            return "linear"
        if self.rule == "auto" and not any(
            c.__name__ in _ADAPTIVE for c in type(optimizer).__mro__
        ):
            raise ValueError(
                f"rule='auto' knows no rule for {type(optimizer).__name__}. Pass rule='sqrt' if it "
                "normalises its gradients as Adam does, and rule='linear' if not."
            )
        return "sqrt"


def _settings(optimizer: Any) -> dict[str, float]:
    names = [*scaling.DECAY_RATES, "epsilon"] + ["ema_momentum"] * bool(optimizer.use_ema)
    values = {name: getattr(optimizer, name, None) for name in names}
    return {name: value for name, value in values.items() if isinstance(value, float)}
