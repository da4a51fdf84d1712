"""Which shape each of a user's batches runs in, and whether that shape is compiled.

XLA draws other random numbers than plain TensorFlow. So both follow from the batch, the model and
a `ShapeRule`, whose state a checkpoint stores.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from tfdist.data.buffers import aligned_empty
from tfdist.data.ladder import rung

type Shapes = tuple[tuple[int, ...], ...]  # Of a batch's arrays.
type OpenShapes = tuple[tuple[int | None, ...], ...]  # With None for the rows and for what varies.
type Axis = tuple[int, int]  # Which array, and which of its axes.

# More batch sizes than this, and compiling each would cost more than it gains.
MAX_BATCH_SIZES = 4


class Stretch(NamedTuple):
    """Axes that vary and are equally long, and the range of lengths that is padded alike."""

    axes: tuple[Axis, ...]
    least: int
    rung: int


class Question(NamedTuple):
    """Whether zeros at the end of some axes change what a step computes."""

    shapes: OpenShapes
    stretches: tuple[Stretch, ...]

    def with_lengths(self, rows: int, lengths: Sequence[int]) -> Shapes:
        """The shapes of a batch that has one of `lengths` for each stretch."""
        known = {a: n for each, n in zip(self.stretches, lengths, strict=True) for a in each.axes}
        return tuple(
            tuple(known.get((at, axis), rows) if n is None else n for axis, n in enumerate(shape))
            for at, shape in enumerate(self.shapes)
        )


class Answer(NamedTuple):
    """How far a step takes padding, or why it takes none."""

    lengths: tuple[int, ...] = ()  # For each stretch: its rung, or the most that the model takes.
    grown: tuple[tuple[Axis, int], ...] = ()  # The predictions' axes that follow which stretch.
    filled: tuple[int, ...] = ()  # The arrays in which no row may be all padding.
    obstacle: str | None = None


class Padding(Protocol):
    """What one model's step makes of batches that differ in length."""

    mixes_shapes: bool  # Whether the steps of a block may differ in length.

    @property
    def answers(self) -> Mapping[Question, Answer]:
        """Those that are known already. Any thread may read them."""

    def answer(self, question: Question) -> Answer:
        """It may trace the model and talk to the other workers, so it is for the main thread."""


class Fit(NamedTuple):
    """What becomes of one batch."""

    traced: OpenShapes
    shapes: Shapes  # With any padding.
    obstacle: str | None = None  # Why this shape is not compiled.
    crops: tuple[tuple[Axis, int], ...] = ()  # The lengths to cut its predictions back to.
    filled: tuple[int, ...] = ()  # As in `Answer`.
    origin: tuple[Shapes, Question] | None = None  # If padded: its own shapes, and what was asked.


class ShapeRule:
    """Keeps the compiled shapes few, by comparing each batch with the input's first ones.

    Batches with the lengths that all of those have are compiled as they are, in the first few
    sizes that come. Any others must be on the ladder of lengths, or be padded to it.
    """

    def __init__(self, first: Sequence[Shapes]) -> None:
        self.restore({"first": first, "sizes": [rows_of(each) for each in first]})

    def state(self) -> dict[str, Any]:
        """Sizes that were only read ahead do no harm: a resumed run meets them in that order."""
        return {"first": list(self._first), "sizes": list(self._sizes)}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._first: list[Shapes] = list(state["first"])
        self._sizes: list[tuple[int, ...]] = list(dict.fromkeys(state["sizes"]))
        self.sort = functools.lru_cache(4096)(self._sort)

    def fit(self, shapes: Shapes, padding: Padding) -> Fit:
        if isinstance(question := self.sort(shapes), Fit):
            return question
        answer, own = padding.answer(question), _lengths(shapes, question.stretches)
        if answer.obstacle:
            return Fit(question.shapes, shapes, answer.obstacle)
        if any(a > b for a, b in zip(own, answer.lengths, strict=True)):
            return Fit(question.shapes, shapes, "a batch is longer than the model seems to take")
        crops = tuple((axis, own[stretch]) for axis, stretch in answer.grown)
        longer = question.with_lengths(shapes[0][0], answer.lengths)
        return Fit(question.shapes, longer, None, crops, answer.filled, (shapes, question))

    def _sort(self, shapes: Shapes) -> Fit | Question:
        """What becomes of a batch, or what that hangs on. Batches must come in their order."""
        rows, batches = rows_of(shapes), [shapes, *self._first]
        traced = tuple(
            (None, *(n[0] if len(set(n)) == 1 else None for n in list(zip(*each, strict=True))[1:]))
            for each in zip(*batches, strict=True)
        )
        axes = [
            (at, axis)
            for at, shape in enumerate(traced)
            for axis in range(1, len(shape))
            if shape[axis] is None
        ]
        lengths = [[each[at][axis] for at, axis in axes] for each in batches]
        obstacle = None
        if not axes:
            if rows not in self._sizes and len(self._sizes) < MAX_BATCH_SIZES:
                self._sizes.append(rows)
            if rows not in self._sizes:
                obstacle = f"over {MAX_BATCH_SIZES} batch sizes occur"
        elif rows not in map(rows_of, self._first):
            obstacle = "a batch differs from the first ones in its lengths and its number of rows"
        elif all(n == rung(n) for each in lengths for n in each):
            pass  # The user has padded them. One that is on a rung by chance is not worth the wait.
        elif len(set(rows)) > 1 or 0 in lengths[0]:
            obstacle = "an array of a batch is empty, or has other rows than the rest"
        else:
            count = max(len(set(each)) for each in lengths)
            return Question(traced, _stretches(dict(zip(axes, lengths[0], strict=True)), count))
        return Fit(traced, shapes, obstacle)


def blank(dtype: np.dtype) -> Any:
    """What arrays of this dtype are padded with."""
    return b"" if dtype.kind in "OSU" else 0


def padded(arrays: Sequence[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """Stacks arrays that are each padded to `shape`, at the ends of their axes."""
    stack = aligned_empty((len(arrays), *shape), arrays[0].dtype)
    stack.fill(blank(stack.dtype))
    for at, array in enumerate(arrays):
        stack[at][tuple(map(slice, array.shape))] = array
    return stack


def has_blank_row(array: np.ndarray) -> bool:
    content = array.astype(bool) if array.dtype.kind in "OSU" else array
    return not content.reshape(len(array), -1).any(axis=1).all()


def rows_of(shapes: Shapes) -> tuple[int, ...]:
    return tuple(shape[0] for shape in shapes)


def _lengths(shapes: Shapes, stretches: Sequence[Stretch]) -> list[int]:
    return [shapes[at][axis] for at, axis in (each.axes[0] for each in stretches)]


def _stretches(lengths: Mapping[Axis, int], count: int) -> tuple[Stretch, ...]:
    """The more lengths vary apart, the coarser each one's steps, since their numbers multiply."""

    def step(length: int) -> int:
        return rung(length) if count == 1 else rung(1 << (length - 1).bit_length())

    floor = step(max(lengths.values())) // (4 if count <= 2 else 1)
    return tuple(
        Stretch(
            tuple(axis for axis in lengths if lengths[axis] == length),
            next((n + 1 for n in range(length, 0, -1) if step(n) < step(length)), 1),
            max(step(length), floor),
        )
        for length in dict.fromkeys(lengths.values())
    )
