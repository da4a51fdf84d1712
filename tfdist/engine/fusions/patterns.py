"""Small questions about the operations of a trace, from which fusions are matched."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import NamedTuple

import tensorflow as tf

from tfdist.internals import operations

MEASURES = "Shape", "OnesLike", "ZerosLike"  # They need only their input's shape.
_GRADIENT = re.compile(r"(^|/)gradient(_tape|s)(_\d+)?/")


class Product(NamedTuple):
    """A product of two tensors, with a letter for each axis as in `tf.einsum`."""

    terms: tuple[str, ...]
    result: str


def product_of(operation: tf.Operation) -> Product | None:
    if operation.type == "Einsum" and len(operation.inputs) == 2:
        terms, _, result = operation.get_attr("equation").decode().partition("->")
        return None if "." in terms else Product(tuple(terms.split(",")), result)
    if not operation.type.startswith("BatchMatMul"):
        return None
    rank, other = (each.shape.rank for each in operation.inputs)
    if rank is None or rank != other:
        return None
    batch = "abcdefgh"[: rank - 2]
    x = "ki" if operation.get_attr("adj_x") else "ik"
    y = "jk" if operation.get_attr("adj_y") else "kj"
    return Product((batch + x, batch + y), f"{batch}ij")


def is_gradient(operation: tf.Operation) -> bool:
    return bool(_GRADIENT.search(operation.name))


def readers(tensor: tf.Tensor, live: Collection[tf.Operation]) -> list[tf.Operation]:
    """The operations that use a tensor's values."""
    users = dict.fromkeys(tensor.consumers())
    return [each for each in users if each in live and each.type not in MEASURES]


def other_input(operation: tf.Operation, known: tf.Tensor) -> tf.Tensor:
    first, second = operation.inputs
    return second if first is known else first


def number(tensor: tf.Tensor) -> float | None:
    """The value of a scalar that follows from constants alone."""
    operation = tensor.op
    if tensor.shape.rank != 0 or operation.type == "Placeholder" or operation.op_def.is_stateful:
        return None
    if operation.type == "Const":
        return float(tf.get_static_value(tensor))
    given = list(map(number, operation.inputs)) if operation.type in _ARITHMETIC else [None]
    return None if None in given else float(operations.evaluated(operation, given)[0])


_ARITHMETIC = "AddV2", "Cast", "Identity", "Mul", "Neg", "RealDiv", "Sub"
