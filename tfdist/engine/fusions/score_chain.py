"""Reads attention off a trace: the operations from a product over a softmax to the next product.

A layout names a tensor's axes: b for the rows, n for the heads, t for the queries, s for the keys,
and d for a head's width.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import tensorflow as tf

from tfdist.engine.fusions.patterns import (
    is_gradient,
    number,
    other_input,
    product_of,
    readers,
)
from tfdist.engine.kernels.building import NotFusedError

_MASKED = -1e4  # A score this low has no weight.
_SCALINGS = "Mul", "RealDiv"
_LINKS = "Add", "AddV2", "Cast", "Identity", "Reshape", "SelectV2", "Tanh", "Transpose", *_SCALINGS
_OF_GRADIENTS = {*_LINKS, "Sub", "Sum"} - {"Add", "AddV2"}


class NotAttentionError(Exception):
    """The softmax is not between two products."""


class Operand(NamedTuple):
    """The queries, the keys, the values or the output."""

    tensor: tf.Tensor
    layout: str


class Factor(NamedTuple):
    """A scalar by which the scores or the weights are multiplied or divided."""

    tensor: tf.Tensor
    divides: bool


class Backward(NamedTuple):
    """One gradient that is taken through the attention."""

    given: tf.Tensor  # That of the output.
    results: list[tf.Tensor | None]  # Those of q, k and v, each in its own layout.


class ScoreChain:
    """All that a step does with tensors of queries by keys, around one softmax.

    Attributes:
        layouts: Each such tensor of the forward pass, with its layout.
        draw: The operation that draws for dropout, if any.
        zeroes_masked: Whether the mask is applied again after the softmax.
    """

    def __init__(self, softmax: tf.Operation, live: Collection[tf.Operation]) -> None:
        self._live, self._obstacles = live, list[str]()
        self.layout = {3: "bts", 4: "bnts"}.get(softmax.outputs[0].shape.rank or 0, "")
        if not self.layout:
            raise NotAttentionError
        self.layouts: list[Operand] = []
        self.scales, self.gains = list[Factor](), list[Factor]()
        self.mask: tf.Tensor | None = None
        self.draw: tf.Operation | None = None
        self.rate: tf.Tensor | None = None
        self.zeroes_masked = False
        self._first = self._follow_back(softmax.inputs[0], self.layout)
        self._second = self._follow_on(softmax.outputs[0], self.layout)
        self._require(
            all(e.tensor.dtype.is_floating for e in self.layouts), "it rounds to integers"
        )
        if self._obstacles:
            raise NotFusedError(self._obstacles[0])

    def _follow_back(self, tensor: tf.Tensor, layout: str) -> tf.Operation:
        while not (product := product_of(operation := tensor.op)):
            self.layouts.append(Operand(tensor, layout))
            if operation.type not in _LINKS or operation.type == "Reshape":
                raise NotAttentionError
            tensor = operation.inputs[0]
            if operation.type == "Transpose":
                layout = "".join(c for _, c in sorted(zip(_order(operation), layout, strict=True)))
            elif operation.type == "SelectV2":
                mask, tensor, filler = operation.inputs
                is_last = self.mask is None and not self.scales and layout == self.layout
                self._require(is_last and (number(filler) or 0) <= _MASKED, "its mask is unusual")
                self.mask = mask
            elif operation.type in _SCALINGS:
                swaps = operation.type == "Mul" and tensor.shape.rank == 0
                tensor = operation.inputs[swaps]
                self.scales.append(self._factor(operation, tensor))
            else:
                self._require(operation.type != "Tanh", "its scores are capped")
                self._require(not operation.type.startswith("Add"), "its scores get a bias")
        self.layouts.append(Operand(tensor, layout))
        operands = _operands(operation, product.result, layout)
        self.q, self.k = sorted(operands[:2], key=lambda each: "s" in each.layout)
        self._require_layouts((self.q, "s"), (self.k, "t"))
        return operation

    def _follow_on(self, tensor: tf.Tensor, layout: str) -> tf.Operation:
        while True:
            self.layouts.append(Operand(tensor, layout))
            users = [each for each in readers(tensor, self._live) if not is_gradient(each)]
            users.sort(key=lambda each: (not product_of(each), each.type not in _LINKS))
            if not users or not (product_of(operation := users[0]) or operation.type in _LINKS):
                raise NotAttentionError
            if product := product_of(operation):
                break
            if operation.type == "Transpose":
                layout = "".join(layout[axis] for axis in _order(operation))
            elif operation.type in _SCALINGS:
                self.gains.append(self._factor(operation, tensor))
            elif operation.type == "SelectV2":
                is_usual = operation.inputs[1] is tensor and number(operation.inputs[2]) == 0
                self._require(is_usual and layout == self.layout, "its weights are changed")
                self._note_zeroing(operation.inputs[0], tensor)
            else:
                self._require(operation.type in ("Cast", "Identity"), "its weights are changed")
            tensor = operation.outputs[0]
        place = int(operation.inputs[1] is tensor)
        operands = _operands(operation, product.terms[place], layout)
        self.v, self.out = operands[1 - place], operands[2]
        self._require_layouts((self.v, "t"), (self.out, "s"))
        return operation

    def _note_zeroing(self, condition: tf.Tensor, weights: tf.Tensor) -> None:
        if condition is self.mask:
            self.zeroes_masked = True
        elif self.draw is None and (draw := _uniform_draw(condition)):
            self.draw, self.rate = draw, condition.op.inputs[1]
            shapes = (each.shape.as_list() for each in (draw.outputs[0], weights))
            self._require(next(shapes) == next(shapes), "its dropout has a noise_shape")
        else:
            self._require(False, "its weights are changed")

    def backwards(self) -> list[Backward]:
        """Finds the gradients, and makes sure that nothing else needs the scores."""
        inner = [each.tensor for each in self.layouts]
        backwards, known = [], {self._second, *(each.op for each in inner)}
        weights, v = other_input(self._second, self.v.tensor), self.v.tensor
        for of_v in filter(_is_product_gradient, dict.fromkeys(weights.consumers())):
            given = other_input(of_v, weights)
            of_weights = [
                each
                for each in given.consumers()
                if _is_product_gradient(each) and other_input(each, given) is v and each is not of_v
            ]
            if len(of_weights) != 1:
                continue
            products, waiting = list[tf.Operation](), [*of_weights]
            while waiting:
                known.add(operation := waiting.pop())
                inner += operation.outputs
                for user in readers(operation.outputs[0], self._live):
                    if _is_product_gradient(user):
                        products.append(user)
                    elif is_gradient(user) and user.type in _OF_GRADIENTS and user not in known:
                        waiting.append(user)
            results = [*self._gradients_of_q_and_k(products), of_v.outputs[0]]
            known |= {each.op for each in results if each is not None}
            backwards.append(Backward(given, results))
        if not all(known.issuperset(readers(each, self._live)) for each in inner):
            raise NotFusedError("the step uses its scores or their gradients in other ways too")
        return backwards

    def _gradients_of_q_and_k(self, products: list[tf.Operation]) -> list[tf.Tensor | None]:
        """Each is a product with the other. If q is k, then their sum is all that counts."""
        results = []
        for partner in self.k.tensor, self.q.tensor:
            found = [each for each in products if any(t is partner for t in each.inputs)]
            results.append(found[0].outputs[0] if found else None)
            products = [each for each in products if each not in found[:1]]
        is_one = self.q.tensor is self.k.tensor
        if is_one and self.q.layout.replace("t", "s") != self.k.layout:
            raise NotFusedError("its axes are unusual")
        return results

    def _factor(self, operation: tf.Operation, scaled: tf.Tensor) -> Factor:
        factor, divides = other_input(operation, scaled), operation.type == "RealDiv"
        is_scalar = factor.shape.rank == 0 and not (divides and operation.inputs[1] is scaled)
        self._require(is_scalar, "its scores or weights are multiplied by a tensor")
        return Factor(factor, divides)

    def _require_layouts(self, *operands: tuple[Operand, str]) -> None:
        """Each has the scores' axes, with the width in place of one."""
        for operand, absent in operands:
            fits = sorted(operand.layout) == sorted(self.layout.replace(absent, "d"))
            self._require(fits, "its axes are unusual")

    def _require(self, condition: bool, otherwise: str) -> None:
        self._obstacles += [] if condition else [otherwise]


def _operands(operation: tf.Operation, letters: str, layout: str) -> list[Operand]:
    """A product's inputs and output, given that its `letters` stand for `layout`."""
    product, names = product_of(operation), dict(zip(letters, layout, strict=True))
    assert product
    tensors, terms = (*operation.inputs, *operation.outputs), (*product.terms, product.result)
    return [
        Operand(tensor, "".join(names.get(letter, "d") for letter in term))
        for tensor, term in zip(tensors, terms, strict=True)
    ]


def _order(transpose: tf.Operation) -> list[int]:
    if (order := tf.get_static_value(transpose.inputs[1])) is None:
        raise NotAttentionError
    return list(order % len(order))


def _is_product_gradient(operation: tf.Operation) -> bool:
    return is_gradient(operation) and product_of(operation) is not None


def _uniform_draw(is_kept: tf.Tensor) -> tf.Operation | None:
    """The draw in `uniform() * 1 + 0 >= rate`, which is how TensorFlow writes dropout."""
    if is_kept.op.type != "GreaterEqual" or is_kept.op.inputs[1].shape.rank != 0:
        return None
    operation = is_kept.op.inputs[0].op
    for kind, neutral in ("AddV2", 0), ("Mul", 1):
        if operation.type == kind and number(operation.inputs[1]) == neutral:
            operation = operation.inputs[0].op
    return operation if operation.type == "StatelessRandomUniformV2" else None
