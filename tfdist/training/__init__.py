"""`fit`, `evaluate` and `predict`, and the micro-batch engine beneath them."""

from tfdist.training.entry_points import evaluate, fit, predict

__all__ = ["evaluate", "fit", "predict"]
