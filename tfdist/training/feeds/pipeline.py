"""A pipeline as a feed. Each replica's rows are read straight from the source."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.data.order import Order, Steps
from tfdist.data.permutation import Indices
from tfdist.data.pipeline import InMemory, Source, present
from tfdist.strategies.replicas import Replicas
from tfdist.training.blocks import Block, place, steps_per_block, to_transit
from tfdist.training.feeds.base import Cut
from tfdist.training.feeds.resident import ResidentArray

_MAX_RESIDENT_BYTES = 512 << 20
_MAX_COMPARED_BYTES = 128 << 20


class PipelineFeed:
    def __init__(
        self,
        source: Source,
        order: Order,
        replicas: Replicas,
        *,
        seed: int | None,
        steps: int | None,
        carry_on: bool,
        read_often: bool,
    ) -> None:
        """With `carry_on`, an epoch of `steps` steps starts where the one before it ended."""
        self._source, self._order, self._replicas = source, order, replicas
        self._seed, self._carry_on = seed, carry_on
        self._pass_length = order.steps_per_epoch(shuffled=seed is not None)
        self.element_spec = source.element_spec
        self.batch_size = order.batch_size
        self.largest_group = order.largest_group
        length = steps or self._pass_length
        self._length = length if carry_on else min(length, self._pass_length)
        self.steps_per_epoch: int | None = self._length
        self._resident = (
            read_often
            and isinstance(source, InMemory)
            and not replicas.on_cpu
            and source.num_rows * source.row_bytes <= _MAX_RESIDENT_BYTES
            and all(spec.dtype != tf.string for spec in present(self.element_spec))
        )

    def sample(self) -> list[np.ndarray]:
        return self._source.read(next(self._order.steps(None, 0, 0, 1)).rows[0])

    def blocks(self, epoch: int, cut: Cut) -> Iterator[Block]:
        capacity = steps_per_block(self._replicas, self.batch_size * self._source.row_bytes)
        share = self._order.share_size(self._replicas.count)
        for steps in self._steps(epoch):
            spans = cut.spans(steps.edges, share)
            for first in range(0, len(steps.rows), capacity):
                rows = steps.rows[first : first + capacity]
                data = place(self._replicas, spans, functools.partial(self._read, rows))
                regular = self._order.regular
                yield Block(len(rows), capacity, spans, data, self.element_spec, regular, rows)

    def facts(self) -> dict[str, Any]:
        source = self._source
        # Of larger data, evenly spaced rows stand for the rest.
        stride = -(-source.num_rows * source.row_bytes // _MAX_COMPARED_BYTES) or 1
        rows = np.arange(0, source.num_rows, stride)
        checksum = 0
        for chunk in np.array_split(rows, len(rows) * source.row_bytes // (1 << 22) + 1):
            for array in source.read(chunk):
                content = (
                    repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
                )
                checksum = zlib.crc32(content, checksum)
        return {
            "batch_size": self.batch_size,
            "the number of rows in the data": source.num_rows,
            "the shape of the data": repr(self.element_spec),
            "the content of the data": f"checksum {checksum:08x}",
            "the groups of the data": self._order.describe(),
            "the number of steps": self._length,
        }

    def close(self) -> None:
        vars(self).pop("_tables", None)

    def _steps(self, epoch: int) -> Iterator[Steps]:
        position = epoch * self._length if self._carry_on else 0
        end = position + self._length
        while position < end:
            data_epoch, start = divmod(position, self._pass_length)
            stop = min(start + end - position, self._pass_length)
            yield from self._order.steps(self._seed, data_epoch, start, stop)
            position += stop - start

    def _read(self, rows: Indices, replica: int, start: int, stop: int) -> Sequence[Any]:
        if not self._resident:
            return self._source.read(rows[:, start:stop])
        device = self._replicas.devices[replica]
        indices = to_transit(rows[:, start:stop], device)
        return [table.rows(indices) for table in self._tables[replica]]

    @functools.cached_property
    def _tables(self) -> list[list[ResidentArray]]:
        assert isinstance(self._source, InMemory)
        arrays = self._source.read_all()
        return [
            [ResidentArray(each, device) for each in arrays] for device in self._replicas.devices
        ]
