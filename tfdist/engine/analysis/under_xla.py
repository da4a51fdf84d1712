"""Decides which operations of a trace XLA takes, and which run between its regions.

The choice follows from the trace alone, since XLA draws other random numbers than TensorFlow.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import tensorflow as tf

from tfdist.engine.analysis import effects, rules
from tfdist.engine.analysis.labels import LABEL_LOOK_UP
from tfdist.engine.analysis.rows import RowFlow
from tfdist.engine.analysis.sizes import DATA_DEPENDENT_SHAPES, SHAPE_OPERATIONS
from tfdist.engine.tracing import NO_XLA_SCOPE, in_update
from tfdist.engine.variables import ReplicaVariables
from tfdist.internals import operations

UNDER_XLA = "_tfdist_under_xla"  # The flag that `cut` sets on each operation.
CHECKED_AHEAD = "_tfdist_checked_ahead"  # That of a gather whose ids the host has seen.

# On a CPU these report an id that is out of range, where XLA would clamp it or give NaN.
_LOOK_UPS = "GatherNd", "GatherV2", "ResourceGather"
_SMALLEST_REGION = 24  # Operations. Fewer do not pay for their compiling, unless one is heavy.


def beyond_xla(members: Sequence[tf.Operation], variables: ReplicaVariables) -> list[tf.Operation]:
    """The operations that XLA cannot compile, or that belong to a layer which forbids it."""
    captures = members[0].graph.captures if members else ()

    def is_on_the_host(handle: tf.Tensor) -> bool:
        """No GPU holds a variable of int32, and compiled code reaches only its own device's."""
        owner = variables.owner(handle)
        return not variables.replicas.on_cpu and owner is not None and owner.dtype == "int32"

    foreign = {
        id(inner)
        for outer, inner in captures
        if not variables.knows(outer) or is_on_the_host(outer)
    }

    def is_beyond(operation: tf.Operation) -> bool:
        if effects.is_assertion(operation) or effects.only_hands_on(operation):
            return False
        handles = (effects.source_of(t) for t in operation.inputs if t.dtype == tf.resource)
        kinds = {each.type for each in operations.within(operation)} - {"Placeholder"}
        return (
            NO_XLA_SCOPE in operation.name
            or not foreign.isdisjoint(map(id, handles))
            or not all(map(operations.has_xla_kernel, kinds))
            or not (in_update(operation) or kinds.isdisjoint(DATA_DEPENDENT_SHAPES))
        )

    return list(filter(is_beyond, members))


def silenced_by_xla(
    members: Sequence[tf.Operation], on_cpu: bool, checks_labels: bool
) -> list[tf.Operation]:
    """The operations whose errors or output XLA would lose. The host may check labels itself."""
    look_ups = {*_LOOK_UPS, *[LABEL_LOOK_UP] * (not checks_labels)} if on_cpu else set()
    from_values: set[tf.Operation] = set()  # Those that depend on more than shapes and constants.

    def is_silenced(operation: tf.Operation, varying: list[bool]) -> bool:
        kinds = {each.type for each in operations.within(operation)}
        if effects.checks(operation):
            return any(varying[: 1 if effects.is_assertion(operation) else None])
        if kinds.isdisjoint(look_ups) or "gradient" in operation.name or in_update(operation):
            return "PrintV2" in kinds
        if operations.flag(operation, CHECKED_AHEAD) or operations.row_wise_like(operation):
            return False
        return varying[1] if operation.type in look_ups else any(varying)

    found = []
    for operation in members:
        varying = [t.op in from_values or t.op.type == "Placeholder" for t in operation.inputs]
        if any(varying) and operation.type not in SHAPE_OPERATIONS:
            from_values.add(operation)
        found += [operation] * is_silenced(operation, varying)
    return found


def cut(members: Sequence[tf.Operation], flow: RowFlow, causes: Sequence[tf.Operation]) -> bool:
    """Flags each operation. Returns whether XLA has any heavy work left.

    Besides `causes`, it leaves out what cannot cross a region's border, and whatever has a shape
    that the data decide: XLA would compile anew for each.
    """

    def cannot_cross(tensor: tf.Tensor) -> bool:
        if tensor.dtype in (tf.string, tf.variant):
            return True
        form = flow.form(tensor)
        return not in_update(tensor.op) and (form.varying_axes is None or form.has_made_up_length)

    outside = set(causes)
    outside |= {each for each in members if any(map(cannot_cross, (*each.inputs, *each.outputs)))}
    update = set(filter(in_update, members))
    outside |= update if update & outside else set()
    heavy = {each for each in members if operations.kind(each) in rules.HEAVY}
    for is_outside, run in itertools.groupby(members, outside.__contains__):
        region = set(run)
        is_worth = len(region) >= _SMALLEST_REGION or not heavy.isdisjoint(region)
        for each in region:
            operations.set_flag(each, UNDER_XLA, is_worth and not is_outside)
    return not heavy or not heavy <= outside


def plain_name(operation: tf.Operation) -> str:
    """What to call an operation that XLA does not take: its layer, its type or what it guards."""
    layers, scope, _ = operation.name.partition(NO_XLA_SCOPE)
    if scope:
        return f"layer {layers.rstrip('/').rpartition('/')[2]!r}"
    inner = (each.type for each in operations.within(operation) if each.op_def.is_stateful)
    guards = *effects.NESTING, "ReadVariableOp"
    return next((kind for kind in inner if kind not in guards), operation.type)
