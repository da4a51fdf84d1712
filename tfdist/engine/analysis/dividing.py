"""How a micro-batch runs one plain operation, if it can."""

from __future__ import annotations

import math

import numpy as np
import tensorflow as tf

from tfdist.engine.analysis import rules
from tfdist.engine.analysis.axes import RowAxes
from tfdist.engine.analysis.forms import VERSIONED, Division, Form, Kind, Take, Takes
from tfdist.engine.analysis.sizes import FEW, SHAPE_OPERATIONS
from tfdist.engine.tracing import scope_of
from tfdist.internals import operations

_PICKING = "StridedSlice", "Slice", "GatherV2", "Unpack"
_KEEPING_STRIDES = "AddV2", "Cast", "Mul", "Reshape"
_CAPPING = "ClipByValue", "Minimum"  # These follow the rows only up to a point.


def divide(axes: RowAxes, operation: tf.Operation, inputs: list[Form]) -> Division:
    sizes, fits = axes.sizer.of_outputs(operation, [each.sizes for each in inputs])
    is_zero, stride = _is_zero(operation, inputs), _stride(operation, inputs)
    outputs = [Form(each, is_zero=is_zero, stride=stride) for each in sizes]
    if operation.type in SHAPE_OPERATIONS:
        return _measured(axes, inputs, outputs)
    if not fits:
        return outputs, None
    if scope := scope_of(operation):
        divided = _in_micro_batch(axes, scope, inputs, outputs)
    else:
        divided = _linear(operation, inputs, outputs) or _by_rule(axes, operation, inputs, outputs)
    return divided or _versioned(operation, inputs, outputs)


def _measured(axes: RowAxes, inputs: list[Form], outputs: list[Form]) -> Division:
    takes: list[Take | int] = []
    for at, form in enumerate(inputs):
        has_rows = axes.axis(form) is not None
        takes.append(axes.layers(form) if has_rows else Take.PART)
        if has_rows or form.kind is not Kind.WHOLE:
            is_direct, is_uniform = (
                form.kind in (Kind.WHOLE, *VERSIONED),
                not outputs[at].value_varies,
            )
            outputs[at] = outputs[at].but(
                kind=Kind.SIZE, is_direct=is_direct, is_uniform=is_uniform
            )
    return outputs, tuple(takes)


def _in_micro_batch(
    axes: RowAxes, scope: str, inputs: list[Form], outputs: list[Form]
) -> Division | None:
    """Inside such a scope, the micro-batch is the batch: BatchNorm takes its statistics so."""
    rows = [each for each in (*inputs, *outputs) if axes.axis(each) is not None]
    if not rows:
        parts = [each.depth for each in inputs if each.kind not in (Kind.WHOLE, Kind.SIZE)]
        # Moving statistics that were updated before get the average, which is the same.
        if not parts or any(each.depth > max(parts) for each in inputs):
            return None
    layers = axes.layers_in_scope.setdefault(scope, axes.layers(rows[0]) if rows else 1)
    kinds = [Kind.SUM if axes.axis(each) is None else Kind.ROWS for each in outputs]
    return (
        [
            f.but(kind=k, layers=layers, is_direct=False)
            for f, k in zip(outputs, kinds, strict=True)
        ],
        tuple(Take.PART if axes.axis(each) is None else layers for each in inputs),
    )


def _by_rule(
    axes: RowAxes, operation: tf.Operation, inputs: list[Form], outputs: list[Form]
) -> Division | None:
    kind, places = operations.kind(operation), list(map(axes.axis, inputs))
    rows = [each for each in inputs if axes.axis(each) is not None]
    rows.sort(key=lambda each: (each.kind is Kind.WHOLE, each.is_direct))
    if kind not in rules.RULES or not (rows or kind in rules.CREATING):
        return None
    lead = rows[0] if rows else outputs[0]
    has_no_key = kind in rules.RANDOM and all(each.kind is not Kind.SEED for each in inputs)
    if (axis := axes.axis(lead)) is None or has_no_key:
        return None
    site = rules.Site(operation, inputs, places, lead.shape[axis] // axes.layers(lead))
    rest, takes = rules.RULES[kind](site), _takes(axes, site, outputs[0])
    if rest is None or takes is None:
        return None
    # What is whole already stays so, until heavy work makes it worth dividing again.
    is_direct = all(each.is_direct for each in rows) and kind not in rules.RANDOM
    is_heavy = kind in rules.HEAVY or (kind == "GatherV2" and places[0] is None)
    divided = []
    for output in outputs:
        if axes.axis(output) is not None and (layers := _layers_after(axes, site, lead, output)):
            divided.append(
                output.but(kind=Kind.ROWS, layers=layers, is_direct=is_direct and not is_heavy)
            )
        elif (
            rest is Kind.ROWS
            or is_direct
            or (output.varying_axes != () and rest is not Kind.OPAQUE)
        ):
            return None
        else:
            divided.append(output.but(kind=rest, is_direct=False))
    return divided, takes


def _takes(axes: RowAxes, site: rules.Site, output: Form) -> Takes | None:
    takes: list[Take | int] = []
    names = operations.argument_names(site.operation)
    for form, axis, name in zip(site.inputs, site.axes, names, strict=True):
        if axis is not None:
            layers, rest = divmod(form.shape[axis], site.layer)
            if rest:
                return None
            takes.append(layers)
        elif form.kind is Kind.OPAQUE or (form.kind is Kind.SEED and name in rules.SEEDS):
            takes.append(Take.PART)
        elif form.varying_axes != () or _may_hide_rows(axes, site.operation, form, output):
            return None
        elif form.value_varies and name in rules.SHAPES | rules.OFFSETS:
            few, many = form.sizes[FEW].value, form.value
            scales = np.all((few == many) | axes.sizer.is_proportional(few, many))
            if form.kind is not Kind.SIZE or not scales:
                return None
            takes.append(Take.PART)
        else:
            is_setting = name in rules.SHAPES | rules.OFFSETS | rules.SETTINGS
            takes.append(Take.PART if is_setting and form.is_fixed_size else Take.WHOLE)
    return tuple(takes)


def _may_hide_rows(axes: RowAxes, operation: tf.Operation, form: Form, output: Form) -> bool:
    """Whether a length that the data decide stands where the operation expects the rows."""
    axis = axes.axis(output)
    if not form.has_made_up_length or operation.type not in rules.ELEMENTWISE or axis is None:
        return form.has_made_up_length
    from_end = len(output.shape) - axis
    return len(form.shape) >= from_end and form.shape[-from_end] != 1


def _layers_after(axes: RowAxes, site: rules.Site, lead: Form, output: Form) -> int:
    """How many layers of rows an output has, or 0 if the operation has torn them."""
    operation, layers = site.operation, axes.layers(lead)
    axis, own = axes.axis(lead) or 0, axes.axis(output) or 0
    if operation.type == "UnsortedSegmentSum" and site.inputs[2].value_varies:
        return int(layers == 1)
    if operation.type == "Squeeze" and not operation.get_attr("squeeze_dims"):
        return 0 if axes.has_open_lengths else layers
    if operation.type != "Reshape":
        before, after = output.shape[own], site.layer
    elif axis or own:
        leading = axes.certain_lengths(operation.inputs[0], lead)[:axis]
        trailing = axes.certain_lengths(operation.outputs[0], output)[:own]
        before, after = layers * math.prod(lead.shape[:axis]), math.prod(output.shape[:own])
        if None in (*leading, *trailing) and (before, after) != (layers, 1):
            return 0
    else:
        before, after = layers, 1
    layers, rest = divmod(before, max(after, 1))
    return 0 if rest or not layers or output.shape[own] % (layers * axes.groups) else layers


def _linear(operation: tf.Operation, inputs: list[Form], outputs: list[Form]) -> Division | None:
    """A sum stays in parts while it is only added, scaled or reshaped, so that it is sent once."""
    sums = [at for at, each in enumerate(inputs) if each.kind is Kind.SUM]
    if not sums or operation.type not in rules.LINEAR or outputs[0].varying_axes != ():
        return None
    others = [each for at, each in enumerate(inputs) if at not in sums]
    if (places := rules.LINEAR[operation.type]) is None:
        terms = others[:-1] if operation.type == "ConcatV2" else others
        fits = all(each.is_zero and each.kind is Kind.WHOLE for each in terms)
    else:
        depth = inputs[sums[0]].depth
        fits = len(sums) == 1 and sums[0] in places
        fits &= all(not each.needs_exchange and each.depth <= depth for each in others)
    before, after = operation.inputs[sums[0]].dtype, operation.outputs[0].dtype
    widens = before == after or (after.is_floating and after.size >= before.size)
    grows = math.prod(outputs[0].shape) > math.prod(inputs[sums[0]].shape)
    if not (fits and widens) or (grows and operation.type in rules.ELEMENTWISE):
        return None
    is_shaped = operation.type not in rules.ELEMENTWISE
    takes = [
        Take.PART if at in sums or (is_shaped and f.is_fixed_size) else Take.WHOLE
        for at, f in enumerate(inputs)
    ]
    return [outputs[0].but(kind=Kind.SUM, is_direct=False)], tuple(takes)


def _versioned(operation: tf.Operation, inputs: list[Form], outputs: list[Form]) -> Division:
    """What follows from sizes or seeds alone has a version in each micro-batch, and a whole one."""
    kinds = {each.kind for each in inputs}
    wholes = [each for each in inputs if each.kind is Kind.WHOLE]
    if (
        kinds.isdisjoint(VERSIONED)
        or not kinds <= {Kind.WHOLE, *VERSIONED}
        or operation.type in rules.RANDOM
        or (operation.type in _CAPPING and any(each.value_varies for each in inputs))
        or any(each.varying_axes or each.value_varies for each in wholes)
        or any(each.varying_axes for each in outputs)
    ):
        return outputs, None
    kind = Kind.SEED if Kind.SEED in kinds else Kind.SIZE
    all_uniform = all(each.is_uniform for each in inputs if each.kind is not Kind.WHOLE)
    is_picked = operation.type in _PICKING and kind is Kind.SIZE
    return [
        f.but(
            kind=kind,
            is_uniform=all_uniform or (is_picked and f.value is not None and not f.value_varies),
        )
        for f in outputs
    ], (Take.PART,) * len(inputs)


def _is_zero(operation: tf.Operation, inputs: list[Form]) -> bool:
    if operation.type == "Const":
        dtype = operation.outputs[0].dtype
        return bool(dtype.is_floating and not np.any(tf.get_static_value(operation.outputs[0])))
    return operation.type == "ZerosLike" or (operation.type == "Fill" and inputs[1].is_zero)


def _stride(operation: tf.Operation, inputs: list[Form]) -> int:
    """For the rows' positions, times and plus something: how far they reach in the large batch."""
    if operation.type == "Range":
        start, limit, delta = (each.value for each in inputs)
        return int(limit) if inputs[1].value_varies and limit and start == 0 and delta == 1 else 0
    strides = [each.stride for each in inputs if each.stride]
    if len(strides) != 1 or operation.type not in _KEEPING_STRIDES:
        return 0
    if operation.type != "Mul":
        return strides[0]
    factor = next(each for each in inputs if not each.stride)
    known = factor.value is not None and factor.value.size == 1 and not factor.value_varies
    return strides[0] * int(np.ravel(factor.value)[0]) if known else 0  # type: ignore[arg-type]
