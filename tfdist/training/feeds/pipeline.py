"""A pipeline as a feed. Each worker reads the rows of its own replicas, and no others."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from tfdist.data.bad_files import BadFileError
from tfdist.data.examples import present
from tfdist.data.order import Steps
from tfdist.data.pipeline import Pipeline
from tfdist.data.reader import Failures, Reader, UnreadableRowsError
from tfdist.data.source import checksum_of
from tfdist.strategies.replicas import Replicas
from tfdist.training.blocks import INPUT_CHANNEL, Block, place, steps_per_block, to_transit
from tfdist.training.feeds.base import Cut
from tfdist.training.feeds.resident import ResidentArray

T = TypeVar("T")

_MAX_RESIDENT_BYTES = 512 << 20


class PipelineFeed:
    def __init__(
        self,
        pipeline: Pipeline,
        replicas: Replicas,
        *,
        steps: int | None,
        carry_on: bool,
        read_often: bool,
    ) -> None:
        """With `carry_on`, an epoch of `steps` steps starts where the one before it ended."""
        self._pipeline, self._replicas, self._carry_on = pipeline, replicas, carry_on
        self._source = source = pipeline.source
        self._reader = Reader(source)
        self._pass_length = pipeline.steps_per_epoch
        self.element_spec = self._reader.element_spec
        self.batch_size = pipeline.batch_size
        self.largest_group = pipeline.order.largest_group
        self.class_names = pipeline.class_names
        self.left_out: Collection[int] = set()
        length = steps or self._pass_length
        self._length = length if carry_on else min(length, self._pass_length)
        self.steps_per_epoch: int | None = self._length
        self._resident = (
            read_often
            and source.in_memory
            and not replicas.on_cpu
            and source.num_rows * source.row_bytes <= _MAX_RESIDENT_BYTES
            and all(spec.dtype != tf.string for spec in present(self.element_spec))
        )

    def sample(self) -> list[np.ndarray]:
        order = self._pipeline.order
        for step in range(order.steps_per_epoch(shuffled=False)):
            steps = next(order.steps(None, 0, step, step + 1))
            for arrays in self._readable(steps, lambda s: self._reader.read(s.rows, s.draws)):
                return [array[0] for array in arrays]
        raise ValueError("Every group holds a bad file, so there is nothing to read.")

    def blocks(self, epoch: int, cut: Cut) -> Iterator[Block]:
        order = self._pipeline.order
        capacity = steps_per_block(self._replicas, self.batch_size * self._source.row_bytes)
        share = order.share_size(self._replicas.count)

        def read(steps: Steps) -> Block:
            spans = cut.spans(steps.edges, share)
            data = place(self._replicas, spans, self._parts(steps, spans))
            spec = self.element_spec
            return Block(len(steps), capacity, spans, data, spec, order.regular, steps.rows)

        for steps in self._steps(epoch):
            for first in range(0, len(steps), capacity):
                yield from self._readable(steps[first : first + capacity], read)

    def facts(self) -> dict[str, Any]:
        pipeline = self._pipeline
        return {
            "batch_size": self.batch_size,
            "the number of rows in the data": pipeline.num_rows,
            "the shape of the data": repr(self.element_spec),
            "the content of the data": f"checksum {self._source.checksum():08x}",
            "the groups of the data": pipeline.order.describe(),
            "the sampling of the data": f"checksum {checksum_of([pipeline.balanced_classes]):08x}",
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
            yield from self._pipeline.steps(data_epoch, start, stop)
            position += stop - start

    def _readable(self, steps: Steps, read: Callable[[Steps], T]) -> Iterator[T]:
        """Reads `steps`, less the groups that any worker finds a bad file in."""
        failures: Failures = {}
        try:
            result = read(steps)
        except UnreadableRowsError as error:
            failures = error.failures
        except Exception as error:
            self._exchange({}, repr(error))
            raise
        if not (failures := self._exchange(failures)):
            yield result
            return
        self._source.bad_files.add_all(failures)
        parts = list(steps.without(failures))
        kept = np.concatenate([part.rows.ravel() for part in parts])
        self.left_out = {*self.left_out, *np.setdiff1d(steps.rows, kept).tolist()}
        for part in parts:
            if part.rows.size:
                yield from self._readable(part, read)

    def _exchange(self, failures: Failures, crash: str = "") -> Failures:
        """Returns the failures of all workers. Raises if another has crashed."""
        workers = self._replicas.workers
        if workers.count == 1 or self._source.in_memory:
            return failures
        if not workers.sum([bool(failures or crash)], INPUT_CHANNEL)[0]:
            return {}
        news = json.dumps([crash, [[row, e.path, e.reason] for row, e in failures.items()]])
        everyones: Failures = {}
        crashes = []
        for rank in range(workers.count):
            (message,) = workers.broadcast([news.encode()], rank, INPUT_CHANNEL)
            their_crash, theirs = json.loads(message)
            crashes += [f"Worker {rank} could not read the data: {their_crash}"] * bool(their_crash)
            everyones.update({row: BadFileError(path, reason) for row, path, reason in theirs})
        if crashes and not crash:
            raise RuntimeError(crashes[0])
        return everyones | failures

    def _parts(
        self, steps: Steps, spans: Sequence[tuple[int, int]]
    ) -> Callable[[int, int, int], Sequence[Any]]:
        """Returns what `place` reads each of this worker's micro-batches with."""
        if self._resident:
            return functools.partial(self._gather, steps)
        parts = {spans[i]: steps.part(*spans[i]) for i in self._replicas.owners(len(spans))}
        arrays = dict(zip(parts, self._reader.read_several(list(parts.values())), strict=True))
        return lambda _, start, stop: arrays[start, stop]

    def _gather(self, steps: Steps, replica: int, start: int, stop: int) -> Sequence[Any]:
        indices = to_transit(steps.rows[:, start:stop], self._replicas.devices[replica])
        return [table.rows(indices) for table in self._tables[replica]]

    @functools.cached_property
    def _tables(self) -> list[list[ResidentArray]]:
        arrays = present(self._source.load_all())
        return [
            [ResidentArray(each, device) for each in arrays] for device in self._replicas.devices
        ]
