"""`fit`'s `class_weight`, as a weight for each row."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdist.data.examples import is_ragged, objects
from tfdist.data.ids import class_ids
from tfdist.data.permutation import Indices
from tfdist.data.source import Derived, Draws, Source


class ClassWeights:
    """Turns `fit`'s `class_weight` into a weight for each row."""

    def __init__(self, class_weight: Mapping[Any, float]) -> None:
        if not isinstance(class_weight, Mapping):
            raise TypeError(
                f"class_weight={class_weight!r} is not a dict. Pass one such as {{0: 1.0, 1: 5.0}}."
            )
        self._weights = {int(label): float(weight) for label, weight in class_weight.items()}

    def add_to(self, batch: Any) -> Any:
        x, y = _inputs_and_labels(batch)
        return x, y, self._of(y)

    def _of(self, y: np.ndarray) -> np.ndarray:
        """Labels may be ids or one-hot. A class that is not named has weight 1."""
        if is_ragged(y):
            return objects(list(map(self._of, y)))
        y = class_ids(y)
        labels, positions = np.unique(np.rint(y), return_inverse=True)
        weights = [self._weights.get(int(label), 1.0) for label in labels]
        return np.array(weights, keras.config.floatx())[positions].reshape(y.shape)


class WeightedSource(Derived):
    """A source whose rows are weighted by their classes."""

    def __init__(self, parent: Source, weights: ClassWeights) -> None:
        super().__init__(parent)
        self._weights, self.in_memory = weights, parent.in_memory
        self.first = parent.first[0], weights.add_to(parent.first[1])

    def over(self, parent: Source) -> Source:
        return WeightedSource(parent, self._weights)

    def load(self, rows: Indices, draws: Draws) -> Any:
        return self._weights.add_to(self.parent.load(rows, draws))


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
