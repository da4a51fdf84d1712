"""A shuffle that can be read at any position without being stored."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from tfdist.common.seeds import mix

type Indices = NDArray[np.int64]

_ROUNDS = 8
_MIN_SIDE = 8  # Smaller squares reach too few of the possible orders.


def permute(positions: Indices, size: int, *key: int) -> Indices:
    """Returns what stands at `positions` in the shuffle of `range(size)` that `key` selects.

    A Feistel network permutes the cells of the smallest square that holds `size` items. An item
    that lands on a spare cell goes round again, which keeps the map one-to-one.
    """
    side = max(math.isqrt(size - 1) + 1, _MIN_SIDE)
    hashes = mix(*key, np.arange(_ROUNDS * side)) % np.uint64(side)
    shifts = hashes.astype(np.int64).reshape(_ROUNDS, side)
    wrap = np.arange(2 * side) % side  # A look-up is faster than a division.

    result = np.array(positions, np.int64)
    pending = np.arange(len(result))
    while len(pending):
        left, right = np.divmod(result[pending], side)
        for shift in shifts:
            left, right = right, wrap.take(left + shift.take(right))
        result[pending] = cells = left * side + right
        pending = pending[cells >= size]
    return result
