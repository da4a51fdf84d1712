"""What the loop needs from an input."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Generator, Iterator
from typing import Any, Protocol

import numpy as np

from tfdist.data.examples import present
from tfdist.data.order import pack
from tfdist.data.permutation import Indices
from tfdist.feeds.blocks import Block, Division
from tfdist.feeds.shapes import Padding


@dataclasses.dataclass(frozen=True)
class Cut:
    """How batches are cut into micro-batches, and how far they may be padded."""

    division: Division
    limit: int | None  # The most rows in one; by default a replica's share.
    padding: Padding | None = None  # Without it, the first batch of a new length ends compiling.

    def spans(self, edges: Indices, share: int) -> list[tuple[int, int]]:
        """Where each micro-batch starts and stops, for a batch that may be cut at `edges`."""
        if self.division == "whole":
            return [(0, int(edges[-1]))]
        return list(itertools.pairwise(pack(edges, self.limit or share)))


def describe_specs(element_spec: Any) -> str:
    return ", ".join(f"{s.dtype.name} {s.shape.as_list()[1:]}" for s in present(element_spec))


class Position(Protocol):
    """How far an epoch has come."""

    step: int  # The next one.
    rows: int


class Blocks(Protocol):
    """An input, as blocks of steps."""

    element_spec: Any
    batch_size: int
    largest_group: int
    group_size: int  # That all groups have, or else 1.
    in_memory: bool
    is_one_batch: bool  # Whether it serves a call such as `train_on_batch`.
    steps_per_epoch: int | None  # None where the length is not known.
    left_out: Collection[int]  # The rows of bad files, and the others of their groups.
    class_names: list[str] | None

    def sample(self) -> list[np.ndarray]:
        """The first batch. Reading it loses nothing."""

    def share_size(self) -> int:
        """The micro-batch size by default."""

    def blocks(self, epoch: int, at: Position, cut: Cut) -> Generator[Block | None, None, None]:
        """The steps of `epoch`, from `at` on. The caller moves `at` as it trains.

        While the input keeps it waiting, it yields None now and then.
        """

    def outlines(self, cut: Cut) -> Iterator[Block]:
        """A block without data for each batch size that is known to come."""


class Feed(Blocks, Protocol):
    """An input that can also be resumed, and be compared with other data."""

    def start_after(self, epochs: int) -> None:
        """Gives the first epoch the order that would follow so many earlier ones."""

    def place(self, epoch: int, at: Position) -> dict[str, Any]:
        """Where in the data that step is, as plain values."""

    def history(self) -> dict[str, Any] | None:
        """The `place` after its whole epochs so far, if those have any bearing on the next."""

    def resume(self, epoch: int, step: int, place: dict[str, Any]) -> None:
        """Makes that step start at a `place` from another process, of any batch size."""

    def marks(self) -> dict[str, Any]:
        """Marks of some rows as the model gets them."""

    def holds(self, marks: dict[str, Any]) -> bool | None:
        """Whether this is the data that gave `marks`. It is None if that cannot be told."""

    def identity(self) -> dict[str, Any]:
        """What tells this data from other data, whatever the batch size."""

    def facts(self) -> dict[str, Any]:
        """What the workers of a cluster must agree on."""

    def close(self) -> None: ...
