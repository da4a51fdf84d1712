"""An order in which rows of similar length share a batch."""

from __future__ import annotations

import numpy as np

from tfdist.common.seeds import mix
from tfdist.data.order import Order
from tfdist.data.permutation import Indices


class Buckets:
    """Deals the groups of each shuffled epoch out anew, so that a batch holds similar lengths.

    The batches are put in a random sequence, and filled from the shortest groups to the longest.
    A group takes the place of one of its own size, so every step keeps its shape.
    """

    def __init__(self, order: Order, length_classes: Indices, seed: int) -> None:
        self._order, self._seed = order, seed
        leaders = order.leaders(np.arange(order.num_rows))
        longest = np.zeros(order.num_rows, np.int64)
        np.maximum.at(longest, leaders, length_classes)
        self._classes, self._sizes = longest[leaders], np.bincount(leaders)[leaders]
        self._latest: tuple[int | None, Indices] = None, leaders

    def replacements(self, epoch: int) -> Indices:
        """For each row, the one that comes in its place. It keeps them, for the epoch's rest."""
        known, replacements = self._latest
        if known != epoch:
            order = self._order
            runs = list(order.steps(self._seed, epoch, 0, order.steps_per_epoch(shuffled=True)))
            rows = np.concatenate([run.rows.ravel() for run in runs])
            widths = np.concatenate([np.full(len(run), run.rows.shape[1]) for run in runs])
            turns = np.repeat(mix(self._seed, epoch, len(rows), np.arange(len(widths))), widths)
            # Both sorts are stable, which keeps groups whole, and equal lengths shuffled.
            places = np.lexsort((turns, self._sizes[rows]))
            replacements = np.empty_like(rows)
            replacements[rows[places]] = rows[np.lexsort((self._classes[rows], self._sizes[rows]))]
            self._latest = epoch, replacements
        return replacements
