"""What an operation does besides computing its outputs."""

from __future__ import annotations

import tensorflow as tf

from tfdist.internals import operations

CALLS = "PartitionedCall", "StatefulPartitionedCall"
BRANCHES = "If", "StatelessIf", "Case", "StatelessCase"
LOOPS = "While", "StatelessWhile"
NESTING = *CALLS, *BRANCHES, *LOOPS
CHECKS = "Assert", "CheckNumerics", "CheckNumericsV2"

_HARMLESS = *CHECKS, *NESTING, "CudnnRNNV3", "CudnnRNNBackpropV3", "XlaCallModule"
_IDENTITIES = "Identity", "IdentityN", "PreventGradient", "StopGradient"
_OF_AN_ASSERTION = {"Assert", "Const", "Identity", "If", "NoOp", "Placeholder"}


def acts_outside(operation: tf.Operation) -> bool:
    """Whether it prints, calls Python or the like, and so must run exactly once."""
    return any(
        each.op_def.is_stateful
        and each.type not in _HARMLESS
        and all(tensor.dtype != tf.resource for tensor in each.inputs)
        for each in (operations.within(operation) if operation.op_def.is_stateful else ())
    )


def checks(operation: tf.Operation) -> bool:
    """Whether it may raise on purpose, so that it must run even if its outputs go unused."""
    return operation.op_def.is_stateful and any(
        each.type in CHECKS for each in operations.within(operation)
    )


def is_assertion(operation: tf.Operation) -> bool:
    """Whether it does nothing but raise if its first input is false."""
    if operation.type not in ("Assert", "If"):
        return False
    return {each.type for each in operations.within(operation)} <= _OF_AN_ASSERTION and checks(
        operation
    )


def only_hands_on(operation: tf.Operation) -> bool:
    """Whether `source_of` looks through it, and it does nothing else."""
    return operation.type in _IDENTITIES


def source_of(tensor: tf.Tensor) -> tf.Tensor:
    """The tensor that identities and loops have handed on unchanged, or else `tensor` itself."""
    while True:
        operation, index = tensor.op, tensor.value_index
        if operation.type in LOOPS:
            body = operations.bodies_of(operation)["body"]
            if source_of(body.outputs[index]) is not body.inputs[index]:
                return tensor
        elif operation.type in CALLS:
            body = operations.bodies_of(operation)["f"]
            inner = source_of(body.outputs[index])
            if not (places := [at for at, each in enumerate(body.inputs) if each is inner]):
                return tensor
            index = places[0]
        elif operation.type not in _IDENTITIES:
            return tensor
        tensor = operation.inputs[index]
