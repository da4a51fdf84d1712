"""The shapes that a trace's tensors would have in batches of a few made-up sizes.

A trace leaves the number of rows open. Comparing these shapes shows which axes follow the rows.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfdist.internals import operations

SHAPE_OPERATIONS = ("Shape", "ShapeN", "Size", "Rank")
# XLA pads results whose size depends on the data, and some later operations ignore the padding.
DATA_DEPENDENT_SHAPES = "Where", "Unique", "UniqueV2", "DynamicPartition"
# The made-up batches have few groups, many groups, and many groups with other lengths.
FEW, MANY, OTHER_LENGTHS = range(3)

_LARGEST_VALUE = 64
MADE_UP_LENGTHS = 1013, 1013, 1019  # Stand for a length that the data's values decide.


class Size(NamedTuple):
    """A tensor in one made-up batch."""

    shape: tuple[int, ...] | None = None
    value: np.ndarray | None = None  # If it is small, and follows from shapes and constants.
    least: np.ndarray | None = None  # What a value that the data decide cannot be below.

    @property
    def key(self) -> object:
        return self.shape, None if self.value is None else self.value.tobytes()


type Sizes = tuple[Size, ...]  # One for each made-up batch.


class Sizer:
    """Works out the sizes of an operation's outputs from those of its inputs."""

    def __init__(self, batch_size: int, group_size: int) -> None:
        # With a prime number of groups, no reshaping across groups works by chance.
        candidates = itertools.count(max(batch_size // group_size, 10) + 1)
        many = next(
            n
            for n in candidates
            if n not in MADE_UP_LENGTHS and all(n % d for d in range(2, math.isqrt(n) + 1))
        )
        self.groups, self.group_size = (2, many, many), group_size
        self._scratch = tf.Graph()
        self._known: dict[object, list[Size] | None] = {}

    def of_input(self, traced: tf.TensorShape, example: Sequence[int], stretch: int) -> Sizes:
        """`example` has the lengths that the trace leaves open. The last batch has them longer."""

        def shape(groups: int, factor: int) -> tuple[int, ...]:
            pairs = zip(traced[1:], example[1:], strict=True)
            lengths = (max(given, 2) * factor if own is None else own for own, given in pairs)
            return groups * self.group_size, *lengths

        return tuple(map(Size, map(shape, self.groups, (1, 1, stretch))))

    def of_outputs(self, operation: tf.Operation, inputs: list[Sizes]) -> tuple[list[Sizes], bool]:
        """Also returns whether the operation takes batches of few groups and of many."""
        if operation.type == "Const" and operation.outputs[0].dtype != tf.string:
            (output,) = operation.outputs
            small = output.shape.num_elements() <= _LARGEST_VALUE
            return [
                (_of_value(tf.get_static_value(output)),) * 3 if small else traced(output)
            ], True
        found = [self._infer(operation, [each[at] for each in inputs], at) for at in range(3)]
        fallback = list(map(traced, operation.outputs))
        return [
            tuple(own[at] if sizes is None else sizes[index] for at, sizes in enumerate(found))
            for index, own in enumerate(fallback)
        ], None not in found[:OTHER_LENGTHS]

    def is_proportional(self, few: Any, many: Any) -> Any:
        return np.int64(few) * self.groups[MANY] == np.int64(many) * self.groups[FEW]

    def _infer(self, operation: tf.Operation, inputs: list[Size], at: int) -> list[Size] | None:
        if operation.type in SHAPE_OPERATIONS:
            measure: Any = {"Size": math.prod, "Rank": len}.get(operation.type, tuple)
            return [
                Size() if each.shape is None else _of_value(np.array(measure(each.shape), np.int64))
                for each in inputs
            ]
        if like := operations.row_wise_like(operation):
            pairs = zip(operation.outputs, like, strict=True)
            return [_with_lengths_of(inputs[place], output.shape) for output, place in pairs]
        if any(each.dtype == tf.variant for each in operation.outputs):
            return None
        values = [each.value for each in inputs]
        if (
            operation.type == "Pack"
            and inputs[0].shape == ()
            and operation.outputs[0].dtype.is_integer
        ):
            return [_of_value(np.array([MADE_UP_LENGTHS[at] if v is None else v for v in values]))]
        if operation.type in ("Maximum", "Minimum") and (bounded := _bounded(operation, inputs)):
            return [bounded]
        may_fold = inputs and all(each is not None for each in values)
        if not may_fold and all(each.shape.is_fully_defined() for each in operation.outputs):
            return [Size(tuple(each.shape)) for each in operation.outputs]
        if operation.type == "LookupTableFindV2":  # Its shape function says nothing.
            return [Size(inputs[1].shape)]
        traced_shapes = tuple(str(each.shape) for each in operation.outputs)
        given = tuple(each.key for each in inputs)
        key = operations.signature(operation), traced_shapes, at == OTHER_LENGTHS, given
        if key not in self._known:
            try:
                self._known[key] = self._ask_tensorflow(operation, inputs, bool(may_fold), at)
            except (ValueError, TypeError, OverflowError, tf.errors.OpError):
                self._known[key] = None
        return self._known[key]

    def _ask_tensorflow(
        self, operation: tf.Operation, inputs: list[Size], may_fold: bool, at: int
    ) -> list[Size]:
        given = [each.shape if each.value is None else each.value for each in inputs]
        inferred = operations.output_shapes(operation, given, self._scratch)
        shapes = [a.merge_with(b.shape) for a, b in zip(inferred, operation.outputs, strict=True)]
        small = all((each.num_elements() or 0) <= _LARGEST_VALUE for each in shapes)
        numeric = all(each.dtype.is_numeric or each.dtype.is_bool for each in operation.outputs)
        if may_fold and small and numeric and not operation.op_def.is_stateful:
            return list(map(_of_value, operations.evaluated(operation, given)))
        sizes = [Size(_filled(shape, at)) for shape in shapes]
        # Splitting texts and padding them again keeps their number, which no shape function says.
        if operation.type.startswith("StringSplit") and inputs[0].shape:
            sizes[2] = _of_value(np.array([inputs[0].shape[0], MADE_UP_LENGTHS[at]]))
        if operation.type == "RaggedBincount" and inputs[0].shape and inputs[2].value is not None:
            sizes[0] = Size((inputs[0].shape[0] - 1, int(inputs[2].value)))
        if operation.type == "RaggedTensorToTensor" and (shape := sizes[0].shape):
            first, kind = inputs[3], operation.get_attr("row_partition_types")[0]
            if kind == b"FIRST_DIM_SIZE" and first.value is not None:
                sizes[0] = Size((int(first.value), *shape[1:]))
        return sizes


def traced(tensor: tf.Tensor) -> Sizes:
    """The sizes of a tensor of which nothing is known but its static shape."""
    if tensor.dtype == tf.variant:  # Its static shape is not that of what it holds.
        return (Size(),) * 3
    return tuple(Size(_filled(tensor.shape, at)) for at in range(3))


def _bounded(operation: tf.Operation, inputs: list[Size]) -> Size | None:
    """Follows `minimum(n, maximum(n, x))`, by which `bincount` fixes its length."""
    known, other = sorted(inputs, key=lambda each: each.value is None)
    if known.value is None or other.value is not None or (known.shape, other.shape) != ((), ()):
        return None
    if operation.type == "Maximum":
        return Size((), least=known.value)
    return known if other.least is not None and other.least >= known.value else None


def _with_lengths_of(model: Size, shape: tf.TensorShape) -> Size:
    if (known := model.shape) is None:
        return Size()
    return Size(tuple(known[axis] if own is None else own for axis, own in enumerate(shape)))


def _filled(shape: tf.TensorShape, at: int) -> tuple[int, ...] | None:
    if shape.rank is None:
        return None
    return tuple(MADE_UP_LENGTHS[at] if length is None else length for length in shape.as_list())


def _of_value(value: Any) -> Size:
    value = np.asarray(value)
    return Size(value.shape, value if value.size <= _LARGEST_VALUE else None)
