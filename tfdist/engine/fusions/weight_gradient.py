"""Computes the gradient of a matrix that multiplies every position of every row, in one product."""

from __future__ import annotations

from collections.abc import Collection

import tensorflow as tf

from tfdist.engine.fusions.base import Match
from tfdist.engine.fusions.patterns import is_gradient, product_of
from tfdist.engine.fusions.twin import Replacement


class WeightGradient:
    """Replaces a product for each row and the sum of those, which TensorFlow would store."""

    work, anchor = "projection", "Reshape"

    def match(self, anchor: tf.Operation, live: Collection[tf.Operation]) -> Match | None:
        (gradient,), total = anchor.outputs, anchor.inputs[0].op
        if total.type != "Sum" or not is_gradient(anchor) or not gradient.shape.is_fully_defined():
            return None
        each_rows = total.inputs[0].op
        product = product_of(each_rows)
        if not product or [each[-2:] for each in product.terms] != ["ki", "kj"]:
            return None
        if each_rows.type == "Einsum" or each_rows.outputs[0].shape[-2:] != gradient.shape:
            return None

        def flat(*tensors: tf.Tensor) -> list[tf.Tensor]:
            a, b = (tf.reshape(each, [-1, each.shape[-1]]) for each in tensors)
            return [tf.matmul(a, b, transpose_a=True)]

        return Match([Replacement(each_rows.inputs, [gradient], flat)])
