"""A pipeline as a feed. Each worker reads the rows of its own replicas, and no others."""

from __future__ import annotations

import dataclasses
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
from tfdist.strategies.workers import OtherWorkerError
from tfdist.training.blocks import INPUT_CHANNEL, Block, place, steps_per_block, to_transit
from tfdist.training.feeds.base import Cut, describe_specs
from tfdist.training.feeds.course import Course, Cursor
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
        self._pipeline, self._replicas = pipeline, replicas
        self._source = source = pipeline.source
        self._reader = Reader(source)
        self.element_spec = self._reader.element_spec
        self.batch_size = pipeline.batch_size
        self.largest_group = pipeline.order.largest_group
        self.in_memory = source.in_memory
        self.class_names = pipeline.class_names
        self.left_out: Collection[int] = set()
        length = steps or pipeline.steps_per_epoch
        length = length if carry_on else min(length, pipeline.steps_per_epoch)
        self.steps_per_epoch: int | None = length
        self._carry_on = carry_on
        self._course = Course(pipeline, length if steps else None)
        self._resident = (
            read_often
            and source.in_memory
            and not (replicas.on_cpu or replicas.in_lockstep)
            and source.num_rows * source.row_bytes <= _MAX_RESIDENT_BYTES
            and all(spec.dtype != tf.string for spec in present(self.element_spec))
        )

    def sample(self) -> list[np.ndarray]:
        order = self._pipeline.order
        for step in range(order.steps_per_epoch(shuffled=False)):
            steps = next(order.steps(None, 0, step, step + 1))
            for arrays in self._readable(steps, 0, lambda s, _: self._reader.read(s.rows, s.draws)):
                return [array[0] for array in arrays]
        raise ValueError("Every group holds a bad file, so there is nothing to read.")

    def share_size(self) -> int:
        return self._pipeline.order.share_size(self._replicas.count)

    def blocks(self, epoch: int, start: int, cut: Cut) -> Iterator[Block]:
        regular = self._pipeline.order.regular
        capacity = steps_per_block(self._replicas, self.batch_size * self._source.row_bytes)

        def read(steps: Steps, first: int) -> Block:
            spans = cut.spans(steps.edges, self.share_size())
            data = place(self._replicas, spans, self._parts(steps, spans))
            spec = self.element_spec
            return Block(first, len(steps), capacity, spans, data, spec, regular, steps.rows)

        for steps in self._course.steps(epoch if self._carry_on else 0, start):
            for first in range(0, len(steps), capacity):
                yield from self._readable(steps[first : first + capacity], start + first, read)
            start += len(steps)

    def place(self, epoch: int, step: int) -> dict[str, Any]:
        cursor = dataclasses.asdict(self._course.cursor(epoch, step))
        return {"seed": self._course.pipeline.seed, "batch_size": self.batch_size, "cursor": cursor}

    def resume(self, epoch: int, step: int, place: dict[str, Any]) -> None:
        cursor = Cursor(**place["cursor"]).for_batch_size(place["batch_size"], self.batch_size)
        pipeline = self._pipeline.replace(given_seed=place["seed"])
        self._course = Course(pipeline, self._course.length, epoch, step, cursor)

    def identity(self) -> dict[str, Any]:
        pipeline = self._pipeline
        return {
            "the kind of the data": "arrays or a Pipeline",
            "the number of rows in the data": pipeline.num_rows,
            "the shape of the data": describe_specs(self.element_spec),
            "the content of the data": f"checksum {self._source.checksum():08x}",
            "the groups of the data": pipeline.order.describe(),
            "the sampling of the data": f"checksum {checksum_of([pipeline.balanced_classes]):08x}",
            "the shuffling of the data": pipeline.shuffle,
            "the augmentation of the data": self._source.is_random,
        }

    def facts(self) -> dict[str, Any]:
        length = self.steps_per_epoch
        return {"batch_size": self.batch_size, **self.identity(), "the number of steps": length}

    def close(self) -> None:
        vars(self).pop("_tables", None)

    def _readable(self, steps: Steps, first: int, read: Callable[[Steps, int], T]) -> Iterator[T]:
        """Reads `steps`, less the groups that any worker finds a bad file in."""
        failures: Failures = {}
        try:
            result = read(steps, first)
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
                yield from self._readable(part, first, read)
            first += len(part)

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
            raise OtherWorkerError(crashes[0])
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
