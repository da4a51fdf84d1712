"""`fit`'s `class_weight`, as a weight for each row."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdist.data.permutation import Indices
from tfdist.data.pipeline import Source


class ClassWeights:
    def __init__(self, class_weight: Mapping[Any, float]) -> None:
        if not isinstance(class_weight, Mapping):
            raise TypeError(
                f"class_weight={class_weight!r} is not a dict. Pass one such as {{0: 1.0, 1: 5.0}}."
            )
        self._weights = {int(label): float(weight) for label, weight in class_weight.items()}

    def add_to(self, batch: Any) -> Any:
        x, y = _inputs_and_labels(batch)
        return x, y, self.of(y, batch_axes=1)

    def of(self, y: np.ndarray, batch_axes: int) -> np.ndarray:
        """Labels may be ids or one-hot. A class that is not named has weight 1."""
        if y.ndim > batch_axes:
            y = y.argmax(-1) if y.shape[-1] > 1 else y[..., 0]
        labels, positions = np.unique(np.rint(y), return_inverse=True)
        weights = [self._weights.get(int(label), 1.0) for label in labels]
        return np.array(weights, keras.config.floatx())[positions].reshape(y.shape)


class WeightedSource:
    def __init__(self, source: Source, weights: ClassWeights) -> None:
        self._source, self._weights = source, weights
        self.num_rows, self.row_bytes = source.num_rows, source.row_bytes
        x, y = _inputs_and_labels(source.element_spec)
        shape = y.shape[:-1] if y.shape.rank > 1 else y.shape
        self.element_spec = x, y, tf.TensorSpec(shape, keras.config.floatx())

    def read(self, rows: Indices) -> list[np.ndarray]:
        arrays = self._source.read(rows)
        return [*arrays, self._weights.of(arrays[-1], rows.ndim)]


def _inputs_and_labels(batch: Any) -> tuple[Any, Any]:
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
    if sample_weight is not None:
        raise ValueError(
            "class_weight was given for data that has sample weights. "
            "Multiply the class weights into those, and leave class_weight out."
        )
    if y is None or tf.nest.is_nested(y):
        raise ValueError(
            "class_weight needs exactly one array of labels. Pass sample weights instead."
        )
    return x, y
