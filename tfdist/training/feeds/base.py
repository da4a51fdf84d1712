"""What the loop needs from an input."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from tfdist.data.order import pack
from tfdist.data.permutation import Indices
from tfdist.training.blocks import Block


@dataclasses.dataclass(frozen=True)
class Cut:
    """How batches are cut into micro-batches."""

    limit: int | None  # The most rows in one; by default a replica's share.
    whole: bool = False

    def bounds(self, edges: Indices, share: int) -> list[int]:
        if self.whole:
            return [0, int(edges[-1])]
        return pack(edges, self.limit or share)


class Feed(Protocol):
    element_spec: Any
    batch_size: int
    largest_group: int
    steps_per_epoch: int | None  # None where the length is not known.

    def sample(self) -> list[np.ndarray]:
        """The first batch. Reading it loses nothing."""

    def blocks(self, epoch: int, cut: Cut) -> Iterator[Block]: ...

    def close(self) -> None: ...
