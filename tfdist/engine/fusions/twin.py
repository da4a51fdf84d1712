"""Copies a trace with replacements, and without what is then unused or computed twice."""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from tfdist.engine.analysis.effects import source_of
from tfdist.engine.compiler import replaying
from tfdist.engine.tracing import in_update
from tfdist.internals import graphs, operations

# The parts of a name by which the analysis tells operations apart.
_MEANINGFUL = re.compile(r"tfdist_\w+|gradient")


@dataclasses.dataclass(frozen=True, eq=False)
class Replacement:
    """Another way to compute some tensors of a trace.

    An input or output that is no tensor stands for a value that only replacements pass on.
    """

    inputs: Sequence[object]
    outputs: Sequence[object]
    compute: Callable[..., Sequence[tf.Tensor]]


def live_operations(trace: Any, replaced: dict[int, Replacement]) -> dict[tf.Operation, None]:
    """The operations that the outputs and the effects need, in order."""
    ordered = replaying.working_operations(trace)
    effects = [each for each in ordered if operations.has_effect(each)]
    needed: set[object] = set(effects)
    waiting: list[Any] = [*trace.outputs, *(t for each in effects for t in each.inputs)]
    while waiting:
        tensor = waiting.pop()
        if (source := replaced.get(id(tensor)) or tensor.op) not in needed:
            needed.add(source)
            waiting += source.inputs
    return dict.fromkeys(
        each
        for each in ordered
        if each in needed or any(replaced.get(id(t)) in needed for t in each.outputs)
    )


def twin_of(trace: Any, replaced: dict[int, Replacement]) -> Any:
    """`replaced` has the replacements by the ids of their outputs."""
    arguments = replaying.arguments_of(trace)

    def twin(*tensors: tf.Tensor) -> list[tf.Tensor]:
        values = replaying.captured_by(trace) | dict(zip(map(id, arguments), tensors, strict=True))
        copier = _Copier(values)

        def provide(wanted: Iterable[Any]) -> None:
            """A replacement may need what the trace computes only later."""
            for each in wanted:
                if id(each) not in values:
                    run(replaced.get(id(each)) or each.op)

        def run(source: Any) -> None:
            provide(source.inputs)
            if not isinstance(source, Replacement):
                return copier.copy(source)
            results = source.compute(*(tf.convert_to_tensor(values[id(t)]) for t in source.inputs))
            for original, result in zip(source.outputs, results, strict=True):
                if isinstance(original, tf.Tensor):
                    result.set_shape(original.shape)
                values[id(original)] = result

        for operation in live_operations(trace, replaced):
            if not operation.outputs:
                run(operation)
            provide(operation.outputs[:1])
        return [values[id(each)] for each in trace.outputs]

    return graphs.traced(twin, replaying.specs_of(arguments), inlined=False)


class _Copier:
    """Copies equal operations once. Half of a large step repeats constants and learning rates."""

    def __init__(self, values: dict[int, tf.Tensor]) -> None:
        self._values = values
        self._copies: dict[object, list[tf.Tensor]] = {}
        self._writes: collections.Counter[int] = collections.Counter()

    def copy(self, operation: tf.Operation) -> None:
        key = self._key(operation)
        if key in self._copies:
            self._values |= zip(map(id, operation.outputs), self._copies[key], strict=True)
            return
        replaying.replay([operation], self._values)
        self._writes.update(id(source_of(each)) for each in operations.resources_of(operation)[1])
        if key is not None:
            self._copies[key] = [self._values[id(each)] for each in operation.outputs]

    def _key(self, operation: tf.Operation) -> object:
        if operation.type == "ReadVariableOp" and in_update(operation):
            handle = id(source_of(operation.inputs[0]))
            inputs = [handle, self._writes[handle]]
        elif operation.op_def.is_stateful:
            return None
        else:
            inputs = [id(self._values[id(each)]) for each in operation.inputs]
        scopes = _MEANINGFUL.findall(operation.name)
        return operations.signature(operation), *inputs, *scopes
