"""Measures the ways to train a model, and says which is fastest."""

from tfdist.diagnostics.advising.search import advise

__all__ = ["advise"]
