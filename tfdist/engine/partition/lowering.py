"""Gives each operation of a trace a node for its parts, a node for its whole, or both."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.engine.analysis import effects
from tfdist.engine.analysis.forms import PARTIAL, VERSIONED, Kind, Take, Takes
from tfdist.engine.analysis.rows import RowFlow
from tfdist.engine.analysis.sizes import SHAPE_OPERATIONS
from tfdist.engine.model_step import FACTORS
from tfdist.engine.partition import joining, measuring
from tfdist.engine.partition.builder import Builder
from tfdist.engine.partition.nodes import Node, Place, Value
from tfdist.engine.tracing import scope_of
from tfdist.engine.variables import ReplicaVariables, is_replicated
from tfdist.internals import operations

_OUTSIDE = 0  # Stands for the world, as a resource that prints and Python functions write to.
_IN_PART = "whole, as a micro-batch works it out"  # It can, for what follows from shapes.
_SMALL_ROW = 64


class Lowering:
    """All nodes that a step might need. The schedule drops those that it does not.

    Attributes:
        impossible: Nodes that stand for a whole which no exchange can make from its parts.
    """

    def __init__(self, trace: Any, flow: RowFlow, variables: ReplicaVariables) -> None:
        self._flow, self._axes, self._variables = flow, flow.axes, variables
        self._builder = builder = Builder(flow.axes.sizer.group_size)
        self.nodes, self.impossible = builder.nodes, set[Node]()
        self._latest_draws: dict[tuple[int, Place], Node] = {}
        self._captured = {id(inner): outer for outer, inner in trace.graph.captures}
        key, factors, *leaves = trace.inputs[: len(trace.inputs) - len(self._captured)]
        # Each version of each tensor so far, by the tensor's id.
        self._known: dict[tuple[int, object], Value] = {
            (id(key), Take.PART): builder.given(Place.PART, "key"),
            (id(key), Take.WHOLE): builder.given(Place.WHOLE, "batch key", is_shared=False),
            (id(factors), Take.WHOLE): builder.given(Place.WHOLE, "factors", spec=FACTORS),
            **{(id(t), Take.PART): builder.given(Place.PART, at) for at, t in enumerate(leaves)},
        }
        for inner, outer in self._captured.items():
            owner = variables.owner(outer)
            held = None
            if owner is not None and is_replicated(owner):
                held = tf.TensorSpec(owner.shape, owner.dtype)
            self._known[inner, Take.WHOLE] = builder.given(
                Place.WHOLE, outer, holds_replicated=held
            )
        for operation in flow.operations:
            self._lower(operation, flow.takes.get(operation))

    def part(self, tensor: tf.Tensor, take: Take | int = Take.PART) -> Value:
        """What a micro-batch gets of a tensor."""
        tensor, form = effects.source_of(tensor), self._flow.form(tensor)
        if isinstance(take, Take) or (form.kind is Kind.ROWS and form.layers == take):
            version = _IN_PART if take is Take.WHOLE else Take.PART
            return self._known.get((id(tensor), version)) or self.whole(tensor)
        if (key := (id(tensor), take)) not in self._known:
            axis = self._axes.axis(form) or 0
            length = self._axes.certain_lengths(tensor, form)[axis]
            width = length and length // take // self._axes.groups
            self._known[key] = joining.cut(
                self._builder, self.whole(tensor), tensor, axis, take, width
            )
        return self._known[key]

    def whole(self, tensor: tf.Tensor, in_scope: bool = False) -> Value:
        """Inside a micro-batch scope, the whole of a statistic is the micro-batches' average."""
        tensor, kind = effects.source_of(tensor), self._flow.form(tensor).kind
        if (
            kind is Kind.SUM
            and scope_of(tensor.op)
            and (in_scope or "gradient" not in tensor.op.name)
        ):
            kind = Kind.MEAN
        if (key := (id(tensor), Kind.MEAN if kind is Kind.MEAN else Take.WHOLE)) not in self._known:
            self._known[key] = self._exchange(tensor, kind)
        return self._known[key]

    def _lower(self, operation: tf.Operation, takes: Takes | None) -> None:
        forms = self._flow.outputs_of(operation)
        if takes is not None and operation.type in SHAPE_OPERATIONS:
            for each in zip(operation.inputs, operation.outputs, takes, strict=True):
                self._measure(*each)
            return
        if takes is not None:
            self._lower_part(operation, takes)
            is_done = effects.is_assertion(operation) or effects.acts_outside(operation)
            if (
                is_done
                or not all(each.is_direct for each in forms)
                or self._picks_length(operation)
            ):
                return
        inputs = [self.whole(each, bool(scope_of(operation))) for each in operation.inputs]
        node = self._copy(operation, Place.WHOLE, inputs, Take.WHOLE)
        node.must_run &= takes is None
        sources = list(map(effects.source_of, operation.inputs))
        is_sized = any((id(each), _IN_PART) in self._known for each in sources)
        is_sent = any(self._flow.form(each).needs_exchange for each in sources)
        if node.is_pure and node.is_shared and is_sized and not is_sent:
            self._copy(operation, Place.PART, [self.part(t, Take.WHOLE) for t in sources], _IN_PART)

    def _lower_part(self, operation: tf.Operation, takes: Takes) -> None:
        inputs = list(map(self.part, operation.inputs, takes))
        if (
            operation.type == "UnsortedSegmentSum"
            and self._flow.form(operation.inputs[2]).value_varies
        ):
            inputs[1] = joining.from_own_start(self._builder, *inputs[1:])
        self._copy(operation, Place.PART, inputs, Take.PART)
        for tensor, form in zip(operation.outputs, self._flow.outputs_of(operation), strict=True):
            if form.kind is Kind.SIZE and form.is_uniform and not form.is_direct:
                self._known[id(tensor), _IN_PART] = self._known[id(tensor), Take.PART]

    def _copy(
        self, operation: tf.Operation, place: Place, inputs: list[Value], version: object
    ) -> Node:
        forms, lists = self._flow.outputs_of(operation), {}
        if (
            operation.type == "Squeeze"
            and forms[0].kind is Kind.ROWS
            and not operation.get_attr("squeeze_dims")
        ):
            # A micro-batch of one row would lose the axis of its rows too.
            shape = self._flow.form(operation.inputs[0]).shape
            lists["squeeze_dims"] = [axis for axis, length in enumerate(shape) if length == 1]

        def compute(*tensors: tf.Tensor) -> Any:
            is_needless = lists.get("squeeze_dims") == []
            return (
                tensors if is_needless else operations.copied(operation, tensors, **lists).outputs
            )

        node = self._builder.add(Node(place, compute, inputs, operation)).node
        self._note_effects(node, operation)
        is_size = any(each.kind in VERSIONED and each.is_direct for each in forms)
        cannot_travel = any(each.dtype in (tf.variant, tf.resource) for each in operation.outputs)
        node.is_cheap = operation.type == "Const" or is_size or cannot_travel
        most = _SMALL_ROW * self._axes.groups
        node.is_small = all(
            not each.varying_axes or math.prod(each.shape) <= most for each in forms
        )
        self._known |= {(id(t), version): Value(node, at) for at, t in enumerate(operation.outputs)}
        return node

    def _note_effects(self, node: Node, operation: tf.Operation) -> None:
        read, written = (
            [effects.source_of(t) for t in each] for each in operations.resources_of(operation)
        )
        seeds = [id(t) for t in (*read, *written) if self._flow.form(t).kind is Kind.SEED]
        node.reads = [id(each) for each in read if id(each) not in seeds]
        node.writes = [id(each) for each in written if id(each) not in seeds]
        if (acts_outside := effects.acts_outside(operation)) and node.place is Place.WHOLE:
            node.writes.append(_OUTSIDE)
        node.is_pure = not node.writes and not acts_outside
        node.must_run = not node.is_pure or effects.checks(operation)
        owners = [
            self._variables.owner(self._captured.get(each)) for each in (*node.reads, *node.writes)
        ]
        # Any replica can read a table or a loose variable, but only one may write to it.
        fits = (not node.writes if each is None else is_replicated(each) for each in owners)
        node.is_shared = not seeds and all(fits)
        # Each stage that draws from a generator first repeats the draws before.
        node.follows = list(filter(None, (self._latest_draws.get((s, node.place)) for s in seeds)))
        if node.is_pure:
            self._latest_draws |= {(id(each), node.place): node for each in written}

    def _measure(self, tensor: tf.Tensor, output: tf.Tensor, take: Take | int) -> None:
        builder, form, size = self._builder, self._flow.form(tensor), self._flow.form(output)
        own = measuring.measured(builder, self.part(tensor, take), output)
        self._known[id(output), Take.PART] = own
        is_certain = (
            None not in self._axes.certain_lengths(tensor, form) or output.op.type == "Rank"
        )
        if is_certain and (whole := measuring.by_formula(builder, self._axes, output, size)):
            self._known[id(output), Take.WHOLE] = whole
        elif size.is_direct:
            self._known[id(output), Take.WHOLE] = measuring.measured(
                builder, self.whole(tensor), output
            )
        elif form.kind is Kind.ROWS:
            of_rows = output.op.type == "Size" or np.arange(len(form.shape)) == self._axes.axis(
                form
            )
            self._known[id(output), _IN_PART] = measuring.scaled_up(builder, own, of_rows)
        else:
            self._known[id(output), _IN_PART] = own

    def _picks_length(self, operation: tf.Operation) -> bool:
        """Notes the whole of `tf.shape(x)[n]`, if that one length is certain."""
        if operation.type != "StridedSlice" or (shape := operation.inputs[0].op).type != "Shape":
            return False
        (output,), place = operation.outputs, self._flow.form(operation.inputs[1]).value
        lengths = self._axes.certain_lengths(shape.inputs[0], self._flow.form(shape.inputs[0]))
        if output.shape.rank != 0 or place is None or not lengths or lengths[place[0]] is None:
            return False
        whole = measuring.by_formula(self._builder, self._axes, output, self._flow.form(output))
        self._known |= {(id(output), Take.WHOLE): whole} if whole else {}
        return whole is not None

    def _exchange(self, tensor: tf.Tensor, kind: Kind) -> Value:
        form, own = self._flow.form(tensor), self._known.get((id(tensor), _IN_PART))
        can_travel = tensor.dtype not in (tf.variant, tf.resource) and form.varying_axes is not None
        if not can_travel or not (own or kind in (Kind.ROWS, *PARTIAL)):
            missing = self._builder.add(Node(Place.WHOLE, None, operation=tensor.op))
            self.impossible.add(missing.node)
            return missing
        part, lengths = own or self.part(tensor), self._axes.certain_lengths(tensor, form)
        if kind is Kind.ROWS:
            axis = self._axes.axis(form) or 0
            return joining.gathered(self._builder, part, tensor, lengths, axis, form.layers)
        return joining.reduced(self._builder, part, tensor, lengths, kind)
