"""Examples in bulk: a structure of tuples and dicts with a column at each leaf.

A column is an array with a row for each example. Examples of unequal shapes, such as images that
are not yet resized, make a *ragged* column: an array of objects that are arrays.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf


def present(structure: Any) -> list[Any]:
    """The leaves of `structure`, without those that are None."""
    return [leaf for leaf in tf.nest.flatten(structure) if leaf is not None]


def restructure(template: Any, leaves: Any) -> Any:
    """Puts `leaves` into the structure of `template`: the inverse of `present`."""
    supply = iter(leaves)
    return each_leaf(lambda _: next(supply), template)


def each_leaf(function: Callable[..., Any], *structures: Any) -> Any:
    return tf.nest.map_structure(
        lambda *leaves: None if leaves[0] is None else function(*leaves), *structures
    )


def is_nested(value: Any) -> bool:
    """Tells a tuple or list of inputs from a list of rows."""
    if not isinstance(value, list):
        return isinstance(value, tuple)
    first = next((item for item in value if item is not None), None)
    return isinstance(first, Mapping) or len(getattr(first, "shape", None) or ()) > 0


def like(template: Any, items: Any) -> tuple[Any, ...]:
    return type(template)(*items) if hasattr(template, "_fields") else tuple(items)


def stack(examples: Sequence[Any]) -> Any:
    first = examples[0]
    if first is None:
        return None
    if isinstance(first, Mapping):
        return {key: stack([example[key] for example in examples]) for key in first}
    if is_nested(first):
        return like(first, map(stack, zip(*examples, strict=True)))
    if tf.is_tensor(first):
        return stack([each.numpy() if tf.is_tensor(each) else each for each in examples])
    if isinstance(first, os.PathLike):
        return objects(list(map(os.fspath, examples)))
    if isinstance(first, str | bytes):
        return objects(examples)
    arrays = list(map(np.asarray, examples))
    if len({(array.shape, array.dtype) for array in arrays}) > 1 and arrays[0].ndim:
        return objects(list(map(delivered, arrays)))
    return delivered(np.array(arrays))


def unstack(examples: Any) -> Iterator[Any]:
    if examples is None:
        return itertools.repeat(None)
    if isinstance(examples, Mapping):
        values = zip(*map(unstack, examples.values()), strict=False)
        return (dict(zip(examples, each, strict=True)) for each in values)
    if isinstance(examples, tuple):
        items = zip(*map(unstack, examples), strict=False)
        return (like(examples, each) for each in items) if type(examples) is not tuple else items
    return iter(examples)


def copied(value: Any) -> Any:
    """Copies what a user's function returned, since that function may fill its arrays again."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, tuple):
        return like(value, map(copied, value))
    if isinstance(value, list):
        return list(map(copied, value))
    if isinstance(value, dict):
        return {key: copied(item) for key, item in value.items()}
    return value


def objects(values: Sequence[Any]) -> np.ndarray:
    return np.fromiter(values, object, len(values))


def cut_into_rows(items: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Returns a ragged column whose rows are views of `items`, with these lengths."""
    bounds = itertools.pairwise([0, *np.cumsum(lengths).tolist()])
    return objects([items[start:stop] for start, stop in bounds])


def ragged_column(tensor: tf.RaggedTensor) -> np.ndarray:
    return cut_into_rows(delivered(np.asarray(tensor.values)), np.diff(tensor.row_splits))


def is_ragged(column: np.ndarray) -> bool:
    return column.dtype == object and column.ndim == 1 and isinstance(column[0], np.ndarray)


def size_in_bytes(examples: Any) -> int:
    def size(array: np.ndarray) -> int:
        if array.dtype != object:
            return array.nbytes
        return sum(size(v) if isinstance(v, np.ndarray) else 64 + len(v) for v in array.flat)

    return sum(map(size, present(examples)))


def delivered_dtype(array: np.ndarray) -> np.dtype:
    """Returns the dtype in which `array` is delivered. Floats are `floatx`, as in `model.fit`."""
    if array.dtype.kind in "USO":
        return np.dtype(object)
    if array.dtype.kind == "f":
        return np.dtype(keras.config.floatx())
    return array.dtype.newbyteorder("=")


def delivered(array: np.ndarray) -> np.ndarray:
    return array.astype(delivered_dtype(array), copy=False)
