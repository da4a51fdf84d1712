"""What a rewrite is, and how rewrites are put into a traced function."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import tensorflow as tf

from tfdist.engine.analysis.facts import Devices, StepOptions
from tfdist.internals import graphs

type Substitute = Callable[..., tf.Tensor]  # Takes an operation's inputs.


class Rewrite(Protocol):
    """A faster equal of single operations."""

    @property
    def operations(self) -> tuple[str, ...]:
        """The types that it replaces."""

    reason: str  # A sentence for the plan.

    def applies(self, devices: Devices, options: StepOptions, xla: bool) -> bool:
        """Whether it gains anything here. `xla` says whether XLA compiles the rest of the model."""

    def substitute(self, operation: tf.Operation) -> Substitute | None:
        """Returns the function that takes this operation's place, or None to leave it."""


def rewritable(
    operations: Iterable[tf.Operation], rewrites: Sequence[Rewrite]
) -> frozenset[Rewrite]:
    """The rewrites that would replace any of these operations."""
    return frozenset(rewrite for rewrite, _, _ in _substitutes(operations, rewrites))


def _substitutes(
    operations: Iterable[tf.Operation], rewrites: Sequence[Rewrite]
) -> Iterator[tuple[Rewrite, tf.Operation, Substitute]]:
    """Where several rewrites fit one operation, the last of them counts."""
    by_type = collections.defaultdict(list)
    for rewrite in rewrites:
        for kind in rewrite.operations:
            by_type[kind].append(rewrite)
    for operation in operations:
        for rewrite in by_type[operation.type]:
            if substitute := rewrite.substitute(operation):
                yield rewrite, operation, substitute


def rewritten(function: Any, rewrites: Sequence[Rewrite]) -> graphs.FlatFunction:
    """A twin of a concrete function, in which XLA compiles each substitute for each shape."""
    calls = {}
    for _, operation, substitute in _substitutes(function.graph.get_operations(), rewrites):
        specs = tuple(tf.TensorSpec(each.shape, each.dtype) for each in operation.inputs)
        calls[operation.name] = _traced(substitute, specs)
    if not calls:
        return graphs.flat(function)

    def edit(definition: Any, _: Mapping[str, str]) -> None:
        if definition.signature.name == function.name.decode():
            definition.signature.name += "_substituted"
            graphs.call_instead(definition, calls)

    return graphs.redefined(function, edit, list(calls.values()))


@functools.lru_cache(256)
def _traced(substitute: Substitute, specs: tuple[tf.TensorSpec, ...]) -> Any:
    with tf.device(None):
        function = tf.function(substitute, autograph=False, jit_compile=True)
        return function.get_concrete_function(*specs)
