"""Looks integers up on the GPU, so that a step need not wait for the host in its midst."""

from __future__ import annotations

from collections.abc import Collection

import keras
import numpy as np
import tensorflow as tf

from tfdist.engine.analysis.effects import source_of
from tfdist.engine.fusions.base import Match, row_wise_call
from tfdist.engine.fusions.twin import Replacement
from tfdist.engine.kernels.building import NotFusedError
from tfdist.engine.variables import ReplicaVariables
from tfdist.internals import keras_api


class FusedLookup:
    """Replaces a constant table of integers by a binary search in a sorted copy on each replica."""

    work, anchor = "look-up", "LookupTableFindV2"

    def __init__(self, model: keras.Model, variables: ReplicaVariables) -> None:
        held = (each for layer in keras_api.all_layers(model) for each in vars(layer).values())
        tables = (each for each in held if type(each) is tf.lookup.StaticHashTable)
        self._tables = {id(each.resource_handle): each for each in tables}
        self._variables = variables

    def match(self, anchor: tf.Operation, live: Collection[tf.Operation]) -> Match | None:
        handle, ids, default = anchor.inputs
        if not (ids.dtype == default.dtype == tf.int64 and ids.shape.rank):
            return None
        outer = (outer for outer, inner in anchor.graph.captures if inner is source_of(handle))
        if (table := self._tables.get(id(next(outer, None)))) is None:
            raise NotFusedError("its table is no layer's StaticHashTable, and so may change")
        keys, values = self._variables.constants(table, _sorted_entries)

        def found(*given: tf.Tensor) -> list[tf.Tensor]:
            return row_wise_call(_search, [*given, keys.value(), values.value()], like=[0])

        return Match([Replacement([ids, default], anchor.outputs, found)])


def _sorted_entries(table: tf.lookup.StaticHashTable) -> list[np.ndarray]:
    if not table.size():
        raise NotFusedError("its table is empty")
    keys, values = (each.numpy() for each in table.export())
    order = np.argsort(keys)
    return [keys[order], values[order]]


def _search(
    ids: tf.Tensor, default: tf.Tensor, keys: tf.Tensor, values: tf.Tensor
) -> list[tf.Tensor]:
    """Under XLA, `tf.searchsorted` would compare each id with every key."""
    place, left = tf.zeros_like(ids, tf.int32), keys.shape[0]
    while left > 1:
        middle, left = place + left // 2, left - left // 2
        place = tf.where(tf.gather(keys, middle) <= ids, middle, place)
    return [tf.where(tf.gather(keys, place) == ids, tf.gather(values, place), default)]
