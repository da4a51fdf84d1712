"""What a fusion is, and how fusions make a faster twin of a traced step."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from tfdist.engine.analysis.facts import Fusible
from tfdist.engine.compiler import replaying
from tfdist.engine.fusions.twin import Replacement, live_operations, twin_of
from tfdist.engine.kernels import building
from tfdist.engine.kernels.building import NotFusedError, Program
from tfdist.engine.tracing import NO_XLA_SCOPE
from tfdist.internals import graphs, operations


class Match(NamedTuple):
    """One place where a fusion applies."""

    replacements: Sequence[Replacement]
    programs: Sequence[Program] = ()


class Fusion(Protocol):
    """A faster equal of a pattern of operations, under XLA."""

    work: str  # What the pattern does, for the plan.
    anchor: str  # The type of the operation from which it is found.

    def match(self, anchor: tf.Operation, live: Collection[tf.Operation]) -> Match | None:
        """Returns None if this is other work, and raises `NotFusedError` if it does not fit.

        `live` has the operations on which the step's results depend.
        """


def fused(trace: Any, fusions: Sequence[Fusion]) -> tuple[Any, tuple[Fusible, ...]]:
    """A twin of a concrete function with all fusions that fit, and what was found."""
    if not fusions:
        return trace, ()
    live, by_anchor = live_operations(trace, {}), {each.anchor: each for each in fusions}
    found: list[Fusible] = []
    matches: list[tuple[str, Match]] = []
    for operation in live:
        if (fusion := by_anchor.get(operation.type)) and NO_XLA_SCOPE not in operation.name:
            try:
                if match := fusion.match(operation, live):
                    building.start(match.programs)
                    matches.append((fusion.work, match))
            except NotFusedError as error:
                found.append(Fusible(fusion.work, str(error)))
    replaced: dict[int, Replacement] = {}
    for work, match in matches:
        found.append(Fusible(work, obstacle := building.obstacle(match.programs)))
        if not obstacle:
            replaced |= {id(t): each for each in match.replacements for t in each.outputs}
    return twin_of(trace, replaced) if replaced else trace, tuple(dict.fromkeys(found))


def row_wise_call(
    function: Callable[..., list[tf.Tensor]], inputs: Sequence[tf.Tensor], like: Sequence[int]
) -> list[tf.Tensor]:
    """Runs `function` as one operation that keeps rows apart, and adds up where it has none.

    The rows lie along the first axis. An output's open lengths are those of its input in `like`.
    """
    outputs = list(_traced(function, replaying.specs_of(inputs))(*inputs))
    operations.mark_row_wise(outputs[0].op, like)
    return outputs


@functools.lru_cache(256, typed=True)
def shared[T](settings: T) -> T:
    """The first object that equals this one. Equal layers then share their methods' traces."""
    return settings


@functools.lru_cache(256)
def _traced(function: Callable[..., list[tf.Tensor]], specs: tuple[tf.TensorSpec, ...]) -> Any:
    return graphs.traced(function, specs, jit_compile=True)
