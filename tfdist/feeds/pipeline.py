"""A pipeline as a feed. Each worker reads the rows of its own replicas, and no others."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import json
import time
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tfdist.data.bad_files import BadFileError
from tfdist.data.lookahead import Lookahead
from tfdist.data.marks import alike, environment, marks_of
from tfdist.data.order import Steps
from tfdist.data.permutation import Indices
from tfdist.data.pipeline import Pipeline
from tfdist.data.reader import Failures, UnreadableRowsError
from tfdist.data.source import Draws, checksum_of, no_draws
from tfdist.feeds import resident
from tfdist.feeds.base import Cut, Position, describe_specs
from tfdist.feeds.blocks import INPUT_CHANNEL, Block, place
from tfdist.feeds.cursor import Cursor, EpochCursor
from tfdist.feeds.lengths import MAX_STEPS, first_steps, growing, steps_per_block
from tfdist.feeds.prefetch import one_ahead
from tfdist.strategies.replicas import Replicas
from tfdist.strategies.workers import OtherWorkerError

_ROWS_MARKED, _BYTES_MARKED = 128, 64 << 20
_SECONDS_PER_BLOCK = 0.3  # To read it. Stopping waits for the block that is being read.
_NOTHING: tuple[object, Iterable[Block]] = None, ()

type Span = tuple[int, int]  # Where a micro-batch starts and stops.


class PipelineFeed:
    """Reads the steps of a `Pipeline`, a block ahead of training."""

    is_one_batch = False

    def __init__(
        self,
        pipeline: Pipeline,
        replicas: Replicas,
        *,
        steps: int | None,
        carry_on: bool,
        read_often: bool,
        steered: bool = False,
    ) -> None:
        """With `carry_on`, an epoch of `steps` steps starts where the one before it ended.

        With `steered`, a callback may change arrays between epochs.
        """
        self._pipeline, self._replicas = pipeline, replicas
        self._reader = pipeline.reader()
        self._source = source = self._reader.source
        self.element_spec = self._reader.element_spec
        self.batch_size = pipeline.batch_size
        self.largest_group = pipeline.order.largest_group
        self.group_size = self.largest_group if pipeline.order.regular else 1
        self.in_memory = source.in_memory
        self.class_names = pipeline.class_names
        self.left_out: Collection[int] = set()
        length = steps or pipeline.steps_per_epoch
        length = length if carry_on else min(length, pipeline.steps_per_epoch)
        self.steps_per_epoch: int | None = length
        self._carry_on = carry_on
        self._epochs = EpochCursor(pipeline, length if steps else None)
        self._batch_bytes = self.batch_size * source.row_bytes
        read_often = read_often and not source.varies and not pipeline.padding
        self._regular = pipeline.order.regular and not source.varies
        self._resident = read_often and resident.suits(replicas) and resident.fits(self._reader)
        self._capacity = steps_per_block(replicas, self._batch_bytes, self._resident)
        self._capacity = 1 if source.varies else self._capacity
        self._is_watched = self._resident and steered
        self._stamp: object = None
        self._read_early = _NOTHING
        self._affordable_steps = MAX_STEPS if source.in_memory else 1

    def sample(self) -> list[np.ndarray]:
        for step in range(self._pipeline.order.steps_per_epoch(shuffled=False)):
            steps = self._unshuffled(step)
            for arrays in self._readable(steps, 0, lambda s, _: self._batch(s.rows, s.draws)):
                return [array[0] for array in arrays]
        raise ValueError("Every group holds a bad file, so there is nothing to read.")

    def _batch(self, rows: Indices, draws: Draws) -> list[np.ndarray]:
        """Reads rows of [step, row] as the model gets them."""
        return self._reader.read(rows, draws)

    def share_size(self) -> int:
        return self._pipeline.order.share_size(self._replicas.count)

    def blocks(self, epoch: int, at: Position, cut: Cut) -> Generator[Block | None, None, None]:
        return one_ahead(self._epoch(epoch if self._carry_on else 0, at.step, cut))

    def _epoch(self, epoch: int, start: int, cut: Cut) -> Iterator[Block]:
        if self._is_watched and (stamp := self._source.stamp()) != self._stamp:
            self._stamp = stamp
            self.close()  # The copy on the GPU is out of date.
        (wanted, blocks), self._read_early = self._read_early, _NOTHING
        yield from blocks if wanted == (epoch, start, cut) else self._blocks(epoch, start, cut)
        if self._resident:
            # The last block is still running, so this takes no time from training.
            blocks = self._blocks(following := epoch + self._carry_on, 0, cut)
            self._read_early = (following, 0, cut), itertools.chain([next(blocks)], blocks)

    def _blocks(self, epoch: int, start: int, cut: Cut) -> Iterator[Block]:
        shortest = MAX_STEPS if self._resident else first_steps(self._replicas, self._batch_bytes)
        lengths = growing(shortest, self._capacity)
        coming = (self._own_rows(steps, cut) for steps in self._epochs.steps(epoch, start))
        lookahead = Lookahead(self._source, coming)
        for steps in self._epochs.steps(epoch, start):
            while len(steps):
                length = min(next(lengths), len(steps), self._affordable_steps)
                lookahead.advance(length)
                yield from self._read(steps[:length], start, cut)
                steps, start = steps[length:], start + length

    def _own_rows(self, steps: Steps, cut: Cut) -> Indices:
        spans = cut.spans(steps.edges, self.share_size())
        own = [steps.rows[:, slice(*spans[i])] for i in self._replicas.owners(len(spans))]
        return np.hstack([steps.rows[:, :0], *own])

    def _read(self, steps: Steps, first: int, cut: Cut) -> Iterator[Block]:
        def read(steps: Steps, first: int) -> Block:
            block = self._outline(steps, first, cut)
            data = place(self._replicas, block.spans, self._parts(steps, block))
            return dataclasses.replace(block, data=data)

        return self._readable(steps, first, read)

    def outlines(self, cut: Cut) -> Iterator[Block]:
        last = min(self.steps_per_epoch or 1, self._pipeline.steps_per_epoch) - 1
        if self._regular:
            ends = map(self._unshuffled, (0, last))
            for steps in {each.rows.size: each for each in ends}.values():
                yield self._outline(steps, 0, cut)

    def _unshuffled(self, step: int) -> Steps:
        return next(self._pipeline.order.steps(None, 0, step, step + 1))

    def _outline(self, steps: Steps, first: int, cut: Cut) -> Block:
        spans, regular = cut.spans(steps.edges, self.share_size()), self._regular
        short = steps.rows.shape[1] + self.largest_group <= self.batch_size
        block = Block(first, len(steps), self._capacity, spans, [], self.element_spec, regular)
        return dataclasses.replace(block, source_rows=steps.rows, single=short and len(steps) == 1)

    def start_after(self, epochs: int) -> None:
        pipeline, length = self._pipeline, self._epochs.length
        lap, step = epochs, 0  # Without shuffling, each call begins at the first row, as in Keras.
        if length and pipeline.shuffle:
            lap, step = divmod(epochs * length, pipeline.steps_per_epoch)
        self._epochs = EpochCursor(pipeline, length, start=Cursor(lap, step))

    def place(self, epoch: int, at: Position) -> dict[str, Any]:
        cursor = dataclasses.asdict(self._epochs.cursor(epoch, at.step))
        return {"seed": self._epochs.pipeline.seed, "batch_size": self.batch_size, "cursor": cursor}

    def history(self) -> None:
        return None  # An evaluation always reads the same rows.

    def resume(self, epoch: int, step: int, place: dict[str, Any]) -> None:
        cursor = Cursor(**place["cursor"]).for_batch_size(place["batch_size"], self.batch_size)
        pipeline = self._pipeline.replace(given_seed=place["seed"])
        self._epochs = EpochCursor(pipeline, self._epochs.length, epoch, step, cursor)

    def identity(self) -> dict[str, Any]:
        pipeline = self._pipeline
        sampling = checksum_of([pipeline.balanced_classes, pipeline.length_classes])
        return {
            "the kind of the data": "arrays or a Pipeline",
            "the number of rows in the data": pipeline.num_rows,
            "the shape of the data": describe_specs(self.element_spec),
            "the content of the data": f"checksum {self._source.checksum():08x}",
            "the groups of the data": pipeline.order.describe(),
            "the sampling of the data": f"checksum {sampling:08x}",
            "the shuffling of the data": pipeline.shuffle,
            "the augmentation of the data": self._source.is_random,
        }

    def marks(self) -> dict[str, Any]:
        return {"rows": self._marks(), "made_in": environment()}

    def holds(self, marks: dict[str, Any]) -> bool | None:
        own = self._marks()
        if own.shape != np.shape(marks["rows"]):
            return None
        same = alike(own, marks["rows"], marks["made_in"]).all()
        # A function that draws from a generator of its own gives other rows each time.
        return True if same else False if alike(own, self._marks()).all() else None

    def _marks(self) -> np.ndarray:
        """Of evenly spaced rows. Arrays in memory need none, since `identity` covers them."""
        source = self._source
        affordable = max(_BYTES_MARKED // max(source.working_bytes, 1), 2)
        count = 0 if source.in_memory else min(_ROWS_MARKED, affordable, source.num_rows)
        rows = np.linspace(0, source.num_rows - 1, count).astype(np.int64)
        marks, left = np.full((count, 2), np.nan), np.arange(count)
        with contextlib.suppress(Exception):  # Reading those rows in earnest will report it.
            while len(left):
                try:
                    batch = self._batch(rows[None, left], no_draws(len(left)))
                    marks[left] = marks_of(array[0] for array in batch)
                    break
                except UnreadableRowsError as error:
                    left = left[~np.isin(rows[left], list(error.failures))]
        return marks

    def facts(self) -> dict[str, Any]:
        length = self.steps_per_epoch
        return {"batch_size": self.batch_size, **self.identity(), "the number of steps": length}

    def close(self) -> None:
        vars(self).pop("_tables", None)
        self._read_early = _NOTHING

    def _readable[T](
        self, steps: Steps, first: int, read: Callable[[Steps, int], T]
    ) -> Iterator[T]:
        """Reads `steps`, less the groups that any worker finds a bad file in."""
        failures: Failures = {}
        began = time.perf_counter()
        try:
            result = read(steps, first)
        except UnreadableRowsError as error:
            failures = error.failures
        except Exception as error:
            self._exchange({}, 1, 0, repr(error))
            raise
        if not (failures := self._exchange(failures, len(steps), time.perf_counter() - began)):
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

    def _exchange(
        self, failures: Failures, steps: int, seconds: float, crash: str = ""
    ) -> Failures:
        """Returns the failures of all workers. Raises if another has crashed.

        They also agree on the length of the next block, from the `seconds` that `steps` took.
        """
        workers = self._replicas.workers
        if self._source.in_memory:
            return failures
        failed, seconds = workers.sum([bool(failures or crash), seconds], INPUT_CHANNEL)
        affordable = _SECONDS_PER_BLOCK * workers.count * steps / max(seconds, 1e-6)
        if steps >= self._affordable_steps or affordable < steps:  # A remainder tells little.
            self._affordable_steps = int(np.clip(affordable, 1, 16 * steps))
        if workers.count == 1 or not failed:
            return failures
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

    def _parts(self, steps: Steps, block: Block) -> Callable[[int, int, int], Sequence[Any]]:
        """Returns what `place` reads each of this worker's micro-batches with."""
        spans = block.spans
        if self._resident:
            # Spare steps cost less to gather than to pad.
            rows = np.resize(steps.rows, (block.padded_steps, steps.rows.shape[1]))
            return lambda replica, start, stop: self._tables.rows(replica, rows[:, start:stop])
        arrays = self._own_arrays(steps, spans)
        return lambda _, start, stop: arrays[start, stop]

    def _own_arrays(self, steps: Steps, spans: list[Span]) -> dict[Span, list[np.ndarray]]:
        parts = {spans[i]: steps.part(*spans[i]) for i in self._replicas.owners(len(spans))}
        return dict(zip(parts, self._reader.read_several(list(parts.values())), strict=True))

    @functools.cached_property
    def _tables(self) -> resident.ResidentArrays:
        return resident.ResidentArrays(self._reader, self._replicas.devices)
