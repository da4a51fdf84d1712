"""A padded pipeline as a feed. All workers pad a batch to the length of its longest row."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfdist.data.order import Steps
from tfdist.data.permutation import Indices
from tfdist.data.sequences import Sequences
from tfdist.data.source import Draws
from tfdist.feeds.base import Cut
from tfdist.feeds.blocks import INPUT_CHANNEL, Block, place
from tfdist.feeds.pipeline import PipelineFeed, Span
from tfdist.feeds.ready import VaryingBlock
from tfdist.feeds.shapes import Fit

type Parts = dict[Span, list[np.ndarray]]


class SequenceFeed(PipelineFeed):
    """Reads each worker's own rows in their own lengths, and pads them once all have told those."""

    _source: Sequences

    def identity(self) -> dict[str, Any]:
        return {**super().identity(), "the padding of the data": repr(self._pipeline.padding)}

    def _batch(self, rows: Indices, draws: Draws) -> list[np.ndarray]:
        return self._source.padded_alike(super()._batch(rows, draws))

    def _read(self, steps: Steps, first: int, cut: Cut) -> Iterator[Block]:
        def read(steps: Steps, first: int) -> tuple[Block, Parts]:
            block = self._outline(steps, first, cut)
            return block, self._own_arrays(steps, block.spans)

        mixes = cut.padding is not None and cut.padding.mixes_shapes
        for block, parts in self._readable(steps, first, read):
            start, of_steps = 0, self._lengths(block, parts)
            for _, run in itertools.groupby(of_steps.tolist(), lambda each: mixes or each):
                stop = start + len(list(run))
                yield self._padded(block, parts, slice(start, stop), of_steps[start:stop], cut)
                start = stop

    def _lengths(self, block: Block, parts: Parts) -> Indices:
        """What each step's sequences are padded to, as [step, sequence]."""
        source, workers = self._source, self._replicas.workers
        nothing = np.zeros((block.steps, len(source.places)), np.int64)
        own = np.max([nothing, *map(source.longest, parts.values())], axis=0)
        everyones = [workers.broadcast([own], r, INPUT_CHANNEL)[0] for r in range(workers.count)]
        return source.padded_lengths(np.max(everyones, axis=0))

    def _padded(
        self, block: Block, parts: Parts, steps: slice, lengths: Indices, cut: Cut
    ) -> Block:
        """Some steps of `block`, in arrays that have room for the longest of them."""

        def read(_: int, start: int, stop: int) -> list[np.ndarray]:
            arrays = [array[steps] for array in parts[start, stop]]
            return self._source.pad(arrays, lengths.max(axis=0).tolist())

        @functools.cache
        def fit(*own: int) -> Fit:
            known = dict(zip(self._source.places, own, strict=True))
            traced = tuple(tuple(spec.shape) for spec in self._source.specs())
            shapes = tuple(
                (block.spans[-1][1], *(known[at] if n is None else n for n in shape[1:]))
                for at, shape in enumerate(traced)
            )
            return Fit(traced, shapes, None if block.regular else "the groups differ in size")

        assert block.source_rows is not None
        fields: dict[str, Any] = vars(block) | {
            "first_step": block.first_step + steps.start,
            "steps": len(lengths),
            "data": place(self._replicas, block.spans, read),
            "source_rows": block.source_rows[steps],
        }
        if not self._source.places:
            return Block(**fields)
        if not cut.padding:  # Its loop takes one shape to a block, and compiles none by length.
            return dataclasses.replace(Block(**fields), regular=False)
        return VaryingBlock(**fields, fits=list(itertools.starmap(fit, lengths.tolist())))
