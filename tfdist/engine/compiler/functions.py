"""Compiles a traced function as the plan says, and runs it on any replica."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfdist.engine.analysis.under_xla import UNDER_XLA
from tfdist.engine.compiler import replaying
from tfdist.engine.compiler.regions import in_regions
from tfdist.engine.plan import StepPlan
from tfdist.engine.rewrites.base import rewritten
from tfdist.engine.tracing import in_update
from tfdist.engine.variables import ReplicaVariables
from tfdist.internals import graphs, operations
from tfdist.internals.naming import named_by_content

type Callee = tuple[graphs.FlatFunction, list[tf.Tensor]]  # A function, and its captured inputs.


class ReplicaFunction:
    """Runs one trace on any replica.

    The trace has captured the first replica's variables, and a call swaps in those of its own.
    """

    def __init__(
        self,
        trace: Any,
        variables: ReplicaVariables,
        plan: StepPlan,
        is_cut: bool,
        xla: bool | None = None,
    ) -> None:
        """With `is_cut`, XLA takes only the operations that `under_xla.cut` has flagged.

        Given `xla`, it takes all of the trace or nothing, whatever the plan says.
        """
        self._variables, rewrites = variables, plan.rewrites.value

        def compiled(function: Any) -> Callee:
            call, captured = rewritten(function, rewrites), function.captured_inputs
            specs = replaying.specs_of(replaying.arguments_of(function))
            jitted = graphs.traced(lambda *each: call([*each, *captured]), specs, jit_compile=True)
            return named_by_content(jitted), jitted.captured_inputs

        if (plan.xla.value and not is_cut) if xla is None else xla:
            self._call, self._captured = compiled(trace)
            return
        members = replaying.working_operations(trace)
        inside = _flagged(members) if plan.xla.value else set(filter(in_update, members))
        if inside and xla is None and (plan.xla.value or plan.update.value == "xla"):
            trace = in_regions(trace, inside.__contains__, compiled)
        self._call, self._captured = rewritten(trace, rewrites), trace.captured_inputs

    def __call__(self, replica: int, arguments: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        captures = [self._variables.handle_on(replica, tensor) for tensor in self._captured]
        with tf.device(self._variables.replicas.devices[replica]):
            return list(self._call([*arguments, *captures]))


def _flagged(members: Sequence[tf.Operation]) -> set[tf.Operation]:
    """The operations for XLA. One that a stage has added goes with those that feed it."""
    flags: dict[tf.Operation, bool] = {}
    for operation in members:
        if (own := operations.flag(operation, UNDER_XLA)) is None:
            sources = [flags[each.op] for each in operation.inputs if each.op in flags]
            is_fixed = all(each.shape.is_fully_defined() for each in operation.inputs)
            has_strings = any(each.dtype == tf.string for each in operation.inputs)
            own = all(sources) and (is_fixed or bool(sources)) and not has_strings
        flags[operation] = own
    return {operation for operation, own in flags.items() if own}
