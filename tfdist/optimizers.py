"""Reading an optimizer, whether or not loss scaling wraps it."""

from __future__ import annotations

from typing import Any

import tensorflow as tf


def unwrapped(optimizer: Any) -> Any:
    """The optimizer inside a `LossScaleOptimizer`, or else `optimizer` itself."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def current_rate(optimizer: Any) -> float:
    # A mirrored variable does not convert to a float by itself.
    return float(tf.convert_to_tensor(optimizer.learning_rate))
