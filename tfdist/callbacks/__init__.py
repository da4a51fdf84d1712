"""Keras callbacks for training at scale."""

from tfdist.callbacks.checkpoint import Checkpoint
from tfdist.callbacks.early_stopping import EarlyStopping
from tfdist.callbacks.progress_plot import ProgressPlot
from tfdist.callbacks.warmup import Warmup

__all__ = ["Checkpoint", "EarlyStopping", "ProgressPlot", "Warmup"]
