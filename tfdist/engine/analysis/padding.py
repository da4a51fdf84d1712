"""Finds out whether zeros at the end of a batch's sequences change anything that a step computes.

It compares dry runs with and without them. Whatever fails, differs or is in doubt means no padding.
"""

from __future__ import annotations

import bisect
import json
import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfdist.common.log import log
from tfdist.common.seeds import mix
from tfdist.data.examples import present
from tfdist.engine.analysis.dry_run import ActsOutsideError, DryRun, Results, Setting
from tfdist.engine.preparing import PreparedStep
from tfdist.feeds.blocks import transit_dtype
from tfdist.feeds.shapes import Answer, Axis, OpenShapes, Question, Shapes, blank, padded

_SHORT, _SHORT_RUNG = 3, 8
# A dry run takes the host's time and memory.
_LONGEST, _MOST_WEIGHTS, _MOST_WORK = 2048, 1 << 28, 1 << 36
_TOLERANCE, _NOISE = 1e-9, 1e-13

_PLAIN = Setting(draws=1)  # Dropout keeps all.
# Each has a length, a setting and what its rows are like. A model need not take them.
_HARDER = (
    (1, Setting(1, draws=1, gates=1), "full"),
    (2, Setting(2, scalars=1e6), "signed"),
    (4, Setting(3, draws=-1, gates=-1, scalars=0), "mixed"),
    (5, Setting(4), "mixed"),
)


class _InexactError(Exception):
    """Says why a batch cannot be padded."""


class PaddingProbe:
    """Answers for one model's step how far its batches can be padded."""

    def __init__(self, prepared: PreparedStep) -> None:
        self._prepared, traits = prepared, prepared.traits
        one_trace = not (traits.runs_eagerly or traits.needs_fixed_rows)
        self.mixes_shapes = one_trace and prepared.options.mode != "predict"
        self.answers: dict[Question, Answer] = {}
        self._runs: dict[OpenShapes, DryRun] = {}
        self._short: dict[object, Answer] = {}  # What very short rows have shown.

    def answer(self, question: Question) -> Answer:
        if question not in self.answers:
            # Other processors may round otherwise, so the chief's answer holds.
            own = json.dumps(self._examine(question)).encode()
            (chiefs,) = self._prepared.variables.replicas.workers.broadcast([own])
            lengths, grown, filled, obstacle = json.loads(chiefs)
            grown = tuple((tuple(axis), stretch) for axis, stretch in grown)
            self.answers[question] = Answer(tuple(lengths), grown, tuple(filled), obstacle)
        return self.answers[question]

    def _examine(self, question: Question) -> Answer:
        prepared, stretches = self._prepared, question.stretches
        weights = sum(math.prod(each.shape) for each in prepared.model_step.model.weights)
        rungs = [each.rung for each in stretches]
        if not prepared.plan().xla.value:
            return Answer(obstacle="padding would gain nothing without XLA")
        if prepared.traits.needs_fixed_rows or prepared.traits.outputs_vary:
            return Answer(obstacle="the step's shapes do not follow from a batch's alone")
        if max(rungs) > _LONGEST or weights > min(_MOST_WEIGHTS, _MOST_WORK // max(rungs)):
            return Answer(obstacle="the model and its batches are too large to try padding on")
        family = question.shapes, tuple(each.axes for each in stretches)
        try:
            if family not in self._short:
                self._short[family] = Answer(filled=self._try_short_rows(question))
            short = self._short[family]
            return (
                short if short.obstacle else self._try_rungs(question)._replace(filled=short.filled)
            )
        except _InexactError as error:
            obstacle = str(error)
        except ActsOutsideError:
            obstacle = "the step prints, calls Python or the like, so padding cannot be tried on it"
        except Exception as error:  # The real step reports any fault of the model.
            log.debug("A trial of padding failed: %s", error)
            obstacle = "the step fails on the made-up rows that padding is tried on"
        self._short.setdefault(family, Answer(obstacle=obstacle))
        return Answer(obstacle=obstacle)

    def _try_short_rows(self, question: Question) -> tuple[int, ...]:
        """Short rows are cheap, so they are tried in many ways. Returns `Answer.filled`."""
        if question.shapes not in self._runs:
            step = self._prepared.model_step
            pairs = zip(question.shapes, present(step.element_spec), strict=True)
            specs = [tf.TensorSpec(shape, transit_dtype(spec.dtype)) for shape, spec in pairs]
            self._runs[question.shapes] = DryRun(step, specs)
        count = len(question.stretches)

        def attempt(length: int, setting: Setting, like: str, blanked: Sequence[int] = ()) -> None:
            batch = self._made_up(question, 4, range(length, length + count), setting.seed, like)
            for at in blanked:
                batch[at][-1] = blank(batch[at].dtype)
            try:
                plain = self._runs[question.shapes](setting, batch)
            except tf.errors.OpError:
                if setting is _PLAIN:
                    raise
            else:
                self._compare(question, setting, batch, plain, [_SHORT_RUNG + count - 1] * count)

        def spoils(blanked: Sequence[int]) -> bool:
            try:
                attempt(_SHORT, Setting(5, draws=1), "mixed", blanked)
            except _InexactError:
                return True
            return False

        for each in ((_SHORT, _PLAIN, "mixed"), *_HARDER):
            attempt(*each)
        # Attention that has nothing to attend to is spread over all positions.
        arrays = sorted({at for each in question.stretches for at, _ in each.axes})
        filled = tuple(at for at in arrays if spoils([at]))
        others = [at for at in arrays if at not in filled]
        return tuple(arrays) if len(others) > 1 and spoils(others) else filled

    def _try_rungs(self, question: Question) -> Answer:
        """A model may cut or treat sequences otherwise from some length on."""
        run, stretches = self._runs[question.shapes], question.stretches
        least = [each.least + at for at, each in enumerate(stretches)]
        batch = self._made_up(question, 2, least, 0, "mixed")
        plain, lengths = run(_PLAIN, batch), [each.rung for each in stretches]
        try:
            return self._compare(question, _PLAIN, batch, plain, lengths)
        except tf.errors.OpError:  # Its table of positions may end before the rung.
            pass

        def longest(at: int) -> int:
            def fails(length: int) -> bool:
                shapes = question.with_lengths(2, [*least[:at], length, *least[at + 1 :]])
                try:
                    run(_PLAIN, _padded(batch, shapes))
                except tf.errors.OpError:
                    return True
                return False

            longer = range(least[at] + 1, lengths[at] + 1)
            return least[at] + bisect.bisect_left(longer, True, key=fails)

        return self._compare(question, _PLAIN, batch, plain, list(map(longest, range(len(least)))))

    def _compare(
        self,
        question: Question,
        setting: Setting,
        batch: list[np.ndarray],
        plain: Results,
        lengths: list[int],
    ) -> Answer:
        """Raises unless `batch` gives the `plain` results when it is padded to `lengths` too."""
        shapes = question.with_lengths(len(batch[0]), lengths)
        longer = self._runs[question.shapes](setting, _padded(batch, shapes))
        own = [batch[at].shape[axis] for at, axis in (s.axes[0] for s in question.stretches)]
        growths = list(zip(own, lengths, strict=True))
        grown: list[tuple[Axis, int]] = []
        for at, (short, long) in enumerate(zip(plain.predictions, longer.predictions, strict=True)):
            for axis, pair in enumerate(zip(short.shape, long.shape, strict=True)):
                if pair[0] != pair[1]:
                    if not axis or pair not in growths:
                        raise _InexactError("padding changes the shape of the predictions")
                    grown.append(((at, axis), growths.index(pair)))
            longer.predictions[at] = long[tuple(map(slice, short.shape))]
        names = "predictions", "gradients", "metrics or other variables"
        for name, first, second in zip(names, plain, longer, strict=True):
            floats = [each for each in first if each.dtype.kind == "f"]
            if setting is _PLAIN and not all(np.isfinite(each).all() for each in floats):
                raise _InexactError("the made-up rows that padding is tried on give NaN")
            # A gradient that is zero in theory holds the rounding of the others.
            noise = _NOISE * max(map(_largest, floats), default=0) * (name == "gradients")
            if not all(_agree(a, b, noise) for a, b in zip(first, second, strict=True)):
                raise _InexactError(f"padding would change the {name}")
        return Answer(tuple(lengths), tuple(grown))

    def _made_up(
        self, question: Question, rows: int, lengths: Sequence[int], seed: int, like: str
    ) -> list[np.ndarray]:
        """Rows of values from the first batch, which the model is sure to take.

        The first row has no zeros. Unless all are "full", the second ends in some.
        """
        batch = []
        for at, shape in enumerate(question.with_lengths(rows, lengths)):
            known = np.asarray(self._prepared.sample.batch[at]).ravel()[: 1 << 16]
            zero = blank(known.dtype)
            numbers = mix(seed, at, np.arange(math.prod(shape))).reshape(shape)
            axes = [axis for each in question.stretches for own, axis in each.axes if own == at]
            filled = known[known != zero] if axes else known
            if not len(filled):
                filled = np.array([b"a" if known.dtype == object else 1], known.dtype)
            array = filled[numbers % np.uint64(len(filled))]
            if like == "signed" and array.dtype.kind == "f":
                array = (numbers / 2.0**63 - 1).astype(array.dtype)
            for axis in axes if like != "full" else ():
                positions = np.moveaxis(array, axis, 1)
                positions[1, -(-shape[axis] * 2 // 3) :] = zero
                positions[2:3, : shape[axis] // 2] = zero  # Padded in front.
            batch.append(array)
        return batch


def _padded(batch: Sequence[np.ndarray], shapes: Shapes) -> list[np.ndarray]:
    return [padded([array], shape)[0] for array, shape in zip(batch, shapes, strict=True)]


def _largest(array: np.ndarray) -> float:
    return float(np.abs(array).max(initial=0, where=np.isfinite(array)))


def _agree(first: np.ndarray, second: np.ndarray, noise: float) -> bool:
    if first.shape != second.shape or first.dtype.kind != "f":
        return np.array_equal(first, second)
    if np.array_equal(first, second):
        return True
    # Large values, such as masked logits, must not hide a change in the others.
    sizes = np.abs(first[np.isfinite(first) & (first != 0)][: 1 << 16])
    margin = noise + _TOLERANCE * (float(np.quantile(sizes, 0.25)) if len(sizes) else 0)
    return np.allclose(second, first, _TOLERANCE, margin, equal_nan=True)
