"""Follows a batch's rows through a traced step, and finds where they meet.

Most operations keep rows apart, so micro-batches can run them. Some reduce over the rows, and their
parts combine by a known rule. Every other operation needs the whole of its inputs.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

import tensorflow as tf

from tfdist.engine.analysis import containers, dividing, effects, nesting
from tfdist.engine.analysis.axes import RowAxes
from tfdist.engine.analysis.forms import PARTIAL, Division, Form, Kind, Take, Takes
from tfdist.engine.analysis.sizes import traced
from tfdist.engine.tracing import in_update, scope_of
from tfdist.internals import operations


class RowFlow:
    """The form of each tensor in one graph, and how micro-batches can run its operations.

    Attributes:
        takes: For each operation that a micro-batch can run, what it needs of its inputs.
        torn_scopes: The micro-batch scopes in which it cannot run all operations on rows.
    """

    def __init__(
        self,
        graph: tf.Graph,
        inputs: Mapping[int, Form],
        axes: RowAxes,
        kept_whole: Collection[tf.Operation] = (),
    ) -> None:
        """`inputs` has the forms of the graph's inputs, by their ids."""
        self._forms, self.axes = dict(inputs), axes
        self.takes: dict[tf.Operation, Takes] = {}
        self.torn_scopes: set[str] = set()
        self.operations = [
            each
            for each in operations.in_order(graph)
            if each.type not in ("NoOp", "Placeholder") and not effects.only_hands_on(each)
        ]
        self._written_at: dict[int, int] = {}
        for tensor in graph.inputs:
            if tensor.dtype != tf.variant:
                axes.note(inputs[id(tensor)])
        for operation in self.operations:
            self._visit(operation, operation in kept_whole)

    def form(self, tensor: tf.Tensor) -> Form:
        return self._forms[id(effects.source_of(tensor))]

    def outputs_of(self, operation: tf.Operation) -> list[Form]:
        return [self._forms[id(each)] for each in operation.outputs]

    def inside(self, body: tf.Graph, inputs: list[Form]) -> RowFlow:
        return RowFlow(body, dict(zip(map(id, body.inputs), inputs, strict=True)), self.axes)

    def _visit(self, operation: tf.Operation, kept_whole: bool) -> None:
        inputs, scope = list(map(self.form, operation.inputs)), scope_of(operation)
        outputs, takes = self._divide(operation, inputs)
        reads, writes = operations.resources_of(operation)
        writes = [each for each in writes if self.form(each).kind is not Kind.SEED]
        if takes is None or kept_whole or writes or (effects.acts_outside(operation) and not scope):
            takes = None
            outputs = [
                Form(f.sizes, is_zero=f.is_zero, is_empty=f.is_empty, stride=f.stride)
                for f in outputs
            ]
        else:
            self.takes[operation] = takes
        has_rows = [self.axes.axis(each) is not None for each in inputs]
        hides_rows = any(
            f.has_made_up_length and not has for f, has in zip(inputs, has_rows, strict=True)
        )
        if scope and (hides_rows or (takes is None and any(has_rows))):
            self.torn_scopes.add(scope)

        wanted = zip(inputs, takes or [Take.WHOLE] * len(inputs), strict=True)
        depths = [f.depth + (take is Take.WHOLE and f.needs_exchange) for f, take in wanted]
        handles = [id(effects.source_of(each)) for each in (*reads, *writes)]
        depth = max([0, *depths, *(self._written_at.get(each, 0) for each in handles)])
        self._written_at |= dict.fromkeys(handles[len(reads) :], depth)
        for tensor, form in zip(operation.outputs, outputs, strict=True):
            self._forms[id(tensor)] = form.but(depth=depth)
            if tensor.dtype != tf.variant:
                self.axes.note(form)

    def _divide(self, operation: tf.Operation, inputs: list[Form]) -> Division:
        if in_update(operation) or effects.is_assertion(operation):
            takes = None if in_update(operation) else _of_assertion(inputs)
            return [Form(traced(each)) for each in operation.outputs], takes
        if operations.kind(operation) in effects.NESTING:
            return nesting.through_functions(self, operation, inputs)
        if containers.works_on_one(operation):
            return containers.through(self.axes, operation, inputs)
        return dividing.divide(self.axes, operation, inputs)


def _of_assertion(inputs: list[Form]) -> Takes | None:
    """What holds for all rows holds for each micro-batch's, and so does an equality of shapes."""
    condition = inputs[0]
    always = condition.kind is Kind.SIZE and all(
        each.value is not None and each.value.all() for each in condition.sizes
    )
    if condition.kind is not Kind.MIN and not always:
        return None
    return Take.PART, *(Take.WHOLE if each.kind in PARTIAL else Take.PART for each in inputs[1:])
