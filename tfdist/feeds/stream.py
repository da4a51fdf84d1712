"""A user's own batches as a feed.

On a cluster only the chief reads them, and sends them on. Workers that each read their own copy
would lose and repeat rows after any unseeded shuffle.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.common.log import log
from tfdist.data.buffers import joined
from tfdist.data.examples import present, restructure
from tfdist.data.source import checksum_of
from tfdist.feeds import comparing
from tfdist.feeds.base import Cut, Position
from tfdist.feeds.batches import Batches, EpochRecord
from tfdist.feeds.blocks import INPUT_CHANNEL, Block
from tfdist.feeds.lengths import MAX_STEPS, first_steps, growing
from tfdist.feeds.prefetch import Prefetcher, one_ahead
from tfdist.feeds.ready import Arrays, ReadyBatches, shapes_of, spec_of
from tfdist.strategies.replicas import Replicas
from tfdist.strategies.workers import OtherWorkerError

type Stacks = list[Arrays]  # Runs of batches of one shape, each as [step, row, ...].


class StreamFeed(ReadyBatches):
    """Stacks the batches of a dataset, a `PyDataset` or a generator into blocks."""

    def __init__(
        self, batches: Batches, replicas: Replicas, transform: Callable[[Any], Any]
    ) -> None:
        self._batches, self._workers = batches, replicas.workers
        self._stream, self._transform = batches.stream, transform
        if self._workers.count > 1 and self._stream.is_sharded:
            raise ValueError(
                f"{self._stream.name} is sharded already, so the other shards' rows would be lost. "
                "Remove `.shard(...)`: tfdist divides each batch among the workers."
            )
        self.steps_per_epoch = batches.steps_per_epoch
        peeked = list(map(transform, self._stream.first))
        self.element_spec = tf.nest.map_structure(spec_of, peeked[0])
        self._first = present(peeked[0])  # It sets the dtypes and ranks of all later batches.
        first = list(map(self._checked, peeked))
        self._facts = {
            "batch_size": len(first[0][0])
            if shapes_of(first[0], 1) == shapes_of(first[-1], 1)
            else None,
            "the number of batches in the data": repr(self.steps_per_epoch),
            "the structure of the data": repr([(a.dtype.name, a.ndim) for a in first[0]]),
        }
        sample, second = self._workers.broadcast(first[0]), self._workers.broadcast(first[-1])
        super().__init__(replicas, restructure(peeked[0], sample), shapes_of(second))
        if not self._workers.is_chief:
            self._stream.restart()

    def facts(self) -> dict[str, Any]:
        return self._facts

    def close(self) -> None:
        self._stream.restart()

    def start_after(self, epochs: int) -> None:
        self._stream.start_after(epochs)

    def place(self, epoch: int, at: Position) -> dict[str, Any]:
        return {**self.history(), "generators": self._batches.drawn_in_this_epoch()}

    def history(self) -> dict[str, Any]:
        return {
            "batch_size": self.batch_size,
            "is_rebatched": self._batches.is_rebatched,
            "marks": self.marks(),
            "shapes": self._rule.state(),
            "epochs": list(map(vars, self._batches.records)),
        }

    def resume(self, epoch: int, step: int, place: dict[str, Any]) -> None:
        marks, ratio = place.get("marks"), place["batch_size"] / self.batch_size
        if "shapes" in place and ratio == 1:
            self._rule.restore(place["shapes"])
        if not self._workers.is_chief:
            return
        repeats = marks is None or comparing.begins_with(self._stream.first, marks)
        records = [EpochRecord(**each) for each in place.get("epochs", ())]
        for record in records:
            record.batches = round(record.batches * ratio)
        self._batches.resume(records, place.get("generators"), repeats)
        self._batches.is_rebatched = ratio != 1 or place.get("is_rebatched", True)

    def marks(self) -> dict[str, Any]:
        return self._marks

    @functools.cached_property
    def _marks(self) -> dict[str, Any]:
        return comparing.stream_marks(self._stream)

    def holds(self, marks: dict[str, Any]) -> bool | None:
        if "arrays" not in marks:
            return None
        is_spare = not self._workers.is_chief
        any_order = is_spare or self._batches.are_for_training
        verdict = comparing.holds(self._stream, marks, may_use_up=is_spare, any_order=any_order)
        vars(self).pop("_marks", None)  # The stream may have been rewound.
        if verdict is None and not self._workers.is_chief:
            log.warning(
                "%s begins with other rows here than on the chief, and only the chief's are used. "
                "That is right if it is random, and loses rows if each worker has its own part.",
                self._stream.name,
            )
        return verdict

    def identity(self) -> dict[str, Any]:
        return {
            "the kind of the data": "ready-made batches",
            "the structure of the data": self._facts["the structure of the data"],
        }

    def first_row_checksum(self) -> int:
        """Checkpoints of format 1 know validation data by this."""
        return checksum_of(array[:1] for array in present(self._stream.first[0]))

    def blocks(self, epoch: int, at: Position, cut: Cut) -> Generator[Block | None, None, None]:
        start, is_chief = at.step, self._workers.is_chief
        with contextlib.ExitStack() as cleanup:
            batches = cleanup.enter_context(self._batches.epoch(at, is_chief))
            room = self._capacity(shapes_of(self._sample))
            checked = (self._checked(self._transform(batch)) for batch in batches)
            prefetcher = cleanup.enter_context(contextlib.closing(Prefetcher(checked, room)))
            stacks = self._stacks(prefetcher)
            stacks = stacks if self._workers.count == 1 else self._chiefs_stacks(stacks)
            blocks = one_ahead(self._blocks(stacks, start, cut))
            for block in cleanup.enter_context(contextlib.closing(blocks)):
                yield block
                self._stream.use(at.step * is_chief)

    def _blocks(self, readings: Iterator[Stacks], start: int, cut: Cut) -> Iterator[Block | None]:
        for stacks in readings:
            yield from self._blocks_of(stacks, start, cut) if stacks else [None]
            start += sum(len(stack[0]) for stack in stacks)

    def _stacks(self, prefetcher: Prefetcher[Arrays]) -> Iterator[Stacks]:
        """The batches that have come so far, which may be none."""
        batch_bytes = sum(array.nbytes for array in self._sample)
        for length in growing(first_steps(self._replicas, batch_bytes), MAX_STEPS):
            if (taken := prefetcher.take(length)) is None:
                return
            yield [
                _stacked(batches)
                for shapes, alike in itertools.groupby(taken, shapes_of)
                for batches in itertools.batched(alike, self._capacity(shapes))
            ]

    def _chiefs_stacks(self, readings: Iterator[Stacks]) -> Iterator[Stacks]:
        def send(news: str, stacks: Stacks) -> list[Any]:
            arrays = [np.array(news.encode(), object), *itertools.chain(*stacks)]
            return self._workers.broadcast(arrays, channel=INPUT_CHANNEL)

        while True:
            try:
                stacks = next(readings, None)
            except Exception as error:
                send(repr(error), [])
                raise
            news, *arrays = send("end" if stacks is None else "more", stacks or [])
            news = np.asarray(news).item().decode()
            if news == "end":
                return
            if news != "more":
                raise OtherWorkerError(f"The chief could not read {self._stream.name}: {news}")
            yield list(map(list, itertools.batched(arrays, len(self._first))))

    def _checked(self, batch: Any) -> Arrays:
        arrays = present(batch)
        if len(arrays) != len(self._first) or not all(map(_fits, arrays, self._first)):
            found = tf.nest.map_structure(spec_of, batch)
            raise ValueError(
                f"The batches of {self._stream.name} differ: {found} came after "
                f"{self.element_spec}. Give them all one structure, rank and kind of dtype."
            )
        return [a.astype(b.dtype, copy=False) for a, b in zip(arrays, self._first, strict=True)]


def _stacked(batches: tuple[Arrays, ...]) -> Arrays:
    return [joined([array[None] for array in column]) for column in zip(*batches, strict=True)]


def _fits(array: np.ndarray, first: np.ndarray) -> bool:
    castable = array.dtype == first.dtype or np.can_cast(array.dtype, first.dtype, "same_kind")
    return bool(castable and array.ndim == first.ndim)
