"""Helpers for your own tests. For the pytest fixtures, see `tfdist.testing.fixtures`."""

from tfdist.testing.cluster import run_on_cluster
from tfdist.testing.parity import assert_trains_the_same

__all__ = ["assert_trains_the_same", "run_on_cluster"]
