"""Batches that the user has made, as blocks."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.data.examples import present, restructure
from tfdist.feeds.base import Cut, Position
from tfdist.feeds.blocks import Block, Tensors, place
from tfdist.feeds.lengths import steps_per_block
from tfdist.feeds.shapes import (
    MAX_BATCH_SIZES,
    Fit,
    Padding,
    Question,
    ShapeRule,
    Shapes,
    has_blank_row,
    padded,
    rows_of,
)
from tfdist.strategies.replicas import Replicas

type Arrays = list[np.ndarray]


@dataclasses.dataclass(frozen=True, kw_only=True)
class VaryingBlock(Block):
    """Steps that may differ in length. Its arrays have room for the longest."""

    fits: list[Fit]  # For each step. They agree in their obstacles and crops.

    @property
    def shapes(self) -> list[Shapes]:
        """Those of each step's whole batch, with any padding that the model gets."""
        return [fit.shapes for fit in self.fits]

    def reconsidered(self, old: Padding | None, new: Padding | None) -> VaryingBlock:
        """For a step that has changed since the block was made, and may take no padding now."""
        asked = dict.fromkeys(fit.origin[1] for fit in self.fits if fit.origin)
        if all(old and new and old.answer(each) == new.answer(each) for each in asked):
            return self
        why = "the model was compiled again during an epoch"
        fits = [Fit(f.traced, f.origin[0] if f.origin else f.shapes, why) for f in self.fits]
        return dataclasses.replace(self, fits=fits, regular=False)

    def cropped(self, predictions: Sequence[Any]) -> list[Any]:
        """The predictions, without those for the padding."""
        cropped = list(map(np.asarray, predictions))
        for (at, axis), length in self.fits[0].crops if cropped else ():
            cropped[at] = cropped[at][(*[slice(None)] * axis, slice(length))]
        return cropped


@dataclasses.dataclass(frozen=True, kw_only=True)
class Postponed(Block):
    """Stands for blocks that only the main thread can make, since the model must be asked first."""

    make: Callable[[], Iterator[Block]]


class ReadyBatches:
    """Pads batches of any shapes where that is exact, and cuts them into micro-batches."""

    largest_group = group_size = 1
    in_memory = is_one_batch = False
    steps_per_epoch: int | None
    left_out: Collection[int] = ()
    class_names: list[str] | None = None

    def __init__(self, replicas: Replicas, first: Any, *next_shapes: Shapes) -> None:
        self._replicas, self._sample = replicas, present(first)
        self.element_spec = tf.nest.map_structure(spec_of, first)
        self.batch_size = len(self._sample[0])
        self._batch_sizes: set[tuple[int, ...]] = set()
        self._rule = ShapeRule(known := [shapes_of(self._sample), *next_shapes])
        for shapes in known:
            self._widen(shapes)

    def sample(self) -> Arrays:
        return self._sample

    def share_size(self) -> int:
        return -(-self.batch_size // self._replicas.count)

    def outlines(self, cut: Cut) -> Iterator[Block]:
        shapes = shapes_of(self._sample)
        yield self._outline([self._fit(shapes, cut)], cut)

    def _blocks_of(self, stacks: list[Arrays], first_step: int, cut: Cut) -> Iterator[Block]:
        """Each of `stacks` holds batches of one shape, as [step, row, ...]."""
        padding, blocks = cut.padding, functools.partial(self._made, stacks, first_step, cut)
        sorts = [self._rule.sort(shapes_of(stack, 1)) for stack in stacks if padding]
        if padding and any(isinstance(q, Question) and q not in padding.answers for q in sorts):
            return iter([Postponed(first_step, 0, 0, [], [], None, False, make=blocks)])
        return blocks()

    def _made(self, stacks: list[Arrays], first_step: int, cut: Cut) -> Iterator[Block]:
        mixes = cut.padding is not None and cut.padding.mixes_shapes

        def kind(pair: tuple[Arrays, Fit]) -> object:
            """Equal for the stacks that can share a block."""
            _, fit = pair
            if mixes and _is_open(fit):
                return fit.traced, rows_of(fit.shapes), fit.obstacle
            return object()

        fits = (pair for stack in stacks for pair in self._fits(stack, cut))
        for _, run in itertools.groupby(fits, kind):
            for stack, steps in self._joined(list(run)):
                block = self._outline(steps, cut)
                data = place(self._replicas, block.spans, functools.partial(_rows, stack))
                yield dataclasses.replace(block, first_step=first_step, data=data)
                first_step += block.steps

    def _joined(self, run: list[tuple[Arrays, Fit]]) -> Iterator[tuple[Arrays, list[Fit]]]:
        """Pads and joins stacks into as few as a block holds, each with the fits of its steps."""
        (first, fit), *others = run
        if not others and fit.shapes == shapes_of(first, 1):
            yield first, [fit] * len(first[0])
            return
        steps = [(batch, fit) for stack, fit in run for batch in zip(*stack, strict=True)]
        for part in itertools.batched(steps, self._capacity(_widest(fit for _, fit in run))):
            batches, fits = zip(*part, strict=True)
            columns = zip(*batches, strict=True)
            yield list(map(padded, columns, _widest(fits))), list(fits)

    def _fits(self, stack: Arrays, cut: Cut) -> Iterator[tuple[Arrays, Fit]]:
        """`stack` with its fit, or its steps one by one where their values matter."""
        fit = self._fit(shapes := shapes_of(stack, 1), cut)
        if not fit.filled:
            yield stack, fit
            return
        unpadded = Fit(fit.traced, shapes, "padding would change a row that is all padding")
        for at in range(len(stack[0])):
            is_blank = any(has_blank_row(stack[each][at]) for each in fit.filled)
            yield [array[at : at + 1] for array in stack], unpadded if is_blank else fit

    def _fit(self, shapes: Shapes, cut: Cut) -> Fit:
        if cut.padding:
            return self._rule.fit(shapes, cut.padding)
        self._widen(shapes)
        return Fit(tuple(tuple(spec.shape) for spec in present(self.element_spec)), shapes)

    def _outline(self, steps: list[Fit], cut: Cut) -> Block:
        fit = steps[0]
        rows, *others = rows_of(fit.shapes)
        share = -(-max(rows, self.batch_size) // self._replicas.count)
        even = all(each == rows for each in others)
        spans = cut.spans(np.arange(rows + 1), share) if even else [(0, rows)]
        dtypes = (array.dtype for array in self._sample)
        spec = restructure(self.element_spec, map(tf.TensorSpec, fit.traced, dtypes))
        fields = 0, len(steps), self._capacity(fit.shapes), spans, list[Tensors](), spec
        if not cut.padding:
            regular = len(self._batch_sizes) <= MAX_BATCH_SIZES and not _is_open(fit)
            return Block(*fields, regular, even=even)
        if not fit.obstacle and not _is_open(fit):
            return Block(*fields, True, even=even)
        return VaryingBlock(*fields, not fit.obstacle, even=even, fits=steps)

    def _widen(self, shapes: Shapes) -> None:
        """Makes `element_spec` cover a batch of these shapes."""
        self._batch_sizes.add(rows_of(shapes))
        pairs = list(zip(present(self.element_spec), shapes, strict=True))
        if not all(spec.shape.is_compatible_with(shape) for spec, shape in pairs):
            wider = [
                tf.TensorSpec(spec.shape.most_specific_compatible_shape(shape), spec.dtype)
                for spec, shape in pairs
            ]
            self.element_spec = restructure(self.element_spec, wider)

    def _capacity(self, shapes: Shapes) -> int:
        sizes = (a.itemsize * math.prod(s) for a, s in zip(self._sample, shapes, strict=True))
        return steps_per_block(self._replicas, sum(sizes))


class OneBatch(ReadyBatches):
    """The batch of a call such as `train_on_batch`. Later calls put theirs in its place."""

    in_memory = is_one_batch = True
    steps_per_epoch: int | None = 1
    _latest: tuple[Cut, Block] | None = None  # For batches of the latest shapes.

    def replace(self, batch: Arrays) -> None:
        if shapes_of(batch) != shapes_of(self._sample):
            self._widen(shapes_of(batch))
            self._latest = None
        self._sample, self.batch_size = batch, len(batch[0])

    def blocks(self, epoch: int, at: Position, cut: Cut) -> Generator[Block | None, None, None]:
        # A step may keep a view of its input, and the caller may refill the array.
        stack = [array[None].copy() for array in self._sample]
        if self._latest and self._latest[0] is cut:
            block = self._latest[1]
            data = place(self._replicas, block.spans, functools.partial(_rows, stack))
            yield dataclasses.replace(block, data=data)
            return
        for block in self._made([stack], 0, cut):
            if not isinstance(block, VaryingBlock):  # Its padding may depend on the values.
                self._latest = cut, dataclasses.replace(block, data=[])
            yield block

    def _capacity(self, shapes: Shapes) -> int:
        return 1


def shapes_of(arrays: Arrays, from_axis: int = 0) -> Shapes:
    return tuple(array.shape[from_axis:] for array in arrays)


def varies(element_spec: Any) -> bool:
    """Whether it leaves any length open, other than the number of rows."""
    return not all(spec.shape[1:].is_fully_defined() for spec in present(element_spec))


def spec_of(array: np.ndarray | None) -> tf.TensorSpec | None:
    if array is None:
        return None
    return tf.TensorSpec([None, *array.shape[1:]], tf.as_dtype(array.dtype))


def _is_open(fit: Fit) -> bool:
    return any(None in shape[1:] for shape in fit.traced)


def _widest(fits: Iterable[Fit]) -> Shapes:
    of_arrays = zip(*{fit.shapes for fit in fits}, strict=True)
    return tuple(tuple(map(max, zip(*shapes, strict=True))) for shapes in of_arrays)


def _rows(stack: Arrays, replica: int, start: int, stop: int) -> Arrays:
    return stack if stop - start == stack[0].shape[1] else [a[:, start:stop] for a in stack]
