"""Pipelines whose order is a function of the seed, the batch size and the groups."""

from tfdist.data.arrays import from_arrays
from tfdist.data.pipeline import Pipeline

__all__ = ["Pipeline", "from_arrays"]
