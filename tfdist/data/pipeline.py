"""A source of rows, together with the order in which to read them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Protocol, runtime_checkable

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tfdist import internals, seeds
from tfdist.arguments import whole_number
from tfdist.data.order import make_order, share_out
from tfdist.data.permutation import Indices

_BYTES_AT_ONCE = 4 << 20


class Source(Protocol):
    """Rows that can be read in any order."""

    num_rows: int
    element_spec: Any  # A structure of `tf.TensorSpec`, each with a batch axis.
    row_bytes: int

    def read(self, rows: Indices) -> list[np.ndarray]:
        """Returns an array for each spec in `element_spec`, whose leading axes are `rows.shape`."""


@runtime_checkable
class InMemory(Protocol):
    """A source whose rows are all at hand, and never change."""

    def read_all(self) -> list[np.ndarray]: ...


def present(structure: Any) -> list[Any]:
    """The leaves of `structure`, without those that are None."""
    return [leaf for leaf in tf.nest.flatten(structure) if leaf is not None]


def restructure(template: Any, leaves: Any) -> Any:
    """The inverse of `present`."""
    supply = iter(leaves)
    return tf.nest.map_structure(lambda leaf: None if leaf is None else next(supply), template)


class Pipeline:
    """Batches whose rows follow from the seed, the epoch and the step alone.

    Every row comes once an epoch, and a group comes whole and in order, however many shards read
    it. Make one with a builder such as `from_arrays`.
    """

    def __init__(
        self,
        source: Source,
        batch_size: int,
        *,
        groups: int | ArrayLike | None = None,
        shuffle: bool = True,
        seed: int | None = None,
    ) -> None:
        self.source = source
        self.order = make_order(source.num_rows, batch_size, groups)
        self.shuffle = bool(shuffle)
        # Not a draw, which would differ between workers that have drawn other things before.
        seed = internals.global_seed() if seed is None else seed
        self._seed = None if seed is None else seeds.resolve_seed(seed)

    @property
    def seed(self) -> int:
        return seeds.process_seed if self._seed is None else self._seed

    @property
    def batch_size(self) -> int:
        return self.order.batch_size

    @property
    def num_rows(self) -> int:
        return self.order.num_rows

    @property
    def steps_per_epoch(self) -> int:
        return self.order.steps_per_epoch(self.shuffle)

    def dataset(
        self, epoch: int = 0, shard: int = 0, num_shards: int = 1, start_step: int = 0
    ) -> tf.data.Dataset:
        """Returns one shard's slice of each batch of `epoch`, from `start_step` on.

        The slices of all shards, joined in order, are the batch. They hold real rows only, so a
        slice may be empty, and every shard gets equally many.
        """
        epoch = whole_number("epoch", epoch, minimum=0)
        if whole_number("shard", shard, minimum=0) >= whole_number("num_shards", num_shards):
            raise ValueError(
                f"shard={shard} does not exist with num_shards={num_shards}. "
                f"Pass a shard from 0 to {num_shards - 1}."
            )
        total = self.steps_per_epoch
        if whole_number("start_step", start_step, minimum=0) > total:
            raise ValueError(
                f"start_step={start_step} is past the end of an epoch. Pass at most {total}."
            )

        def stacked_slices() -> Iterator[tuple[np.ndarray, ...]]:
            seed = self.seed if self.shuffle else None
            for steps in self.order.steps(seed, epoch, start_step, total):
                start, stop = share_out(steps.edges, num_shards)[shard : shard + 2]
                stride = max(_BYTES_AT_ONCE // max(self.source.row_bytes * (stop - start), 1), 1)
                for first in range(0, len(steps.rows), stride):
                    yield tuple(self.source.read(steps.rows[first : first + stride, start:stop]))

        element_spec = self.source.element_spec
        stacked = tuple(tf.TensorSpec([None, *s.shape], s.dtype) for s in present(element_spec))
        options = tf.data.Options()
        # This is one shard already; a strategy must not shard it again.
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
        return (
            tf.data.Dataset.from_generator(stacked_slices, output_signature=stacked)
            .prefetch(1)
            .unbatch()
            .map(lambda *leaves: restructure(element_spec, leaves))
            .apply(tf.data.experimental.assert_cardinality(total - start_step))
            .with_options(options)
        )

    def __repr__(self) -> str:
        return (
            f"<Pipeline of {self.num_rows} rows, batch_size={self.batch_size}, "
            f"steps_per_epoch={self.steps_per_epoch}, shuffle={self.shuffle}>"
        )
