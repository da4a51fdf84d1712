"""Looks integers up under XLA, so that a step need not leave its compiled code."""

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

# It is odd, so products with it are equal only for equal ids. Their first bits are spread evenly.
_SCRAMBLER = 0x61C8864680B583EB


class FusedLookup:
    """Replaces a constant table of integers by a hash table of arrays on each replica."""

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
        arrays = self._variables.constants(table, _as_arrays)

        def found(*given: tf.Tensor) -> list[tf.Tensor]:
            return row_wise_call(_search, [*given, *(each.value() for each in arrays)], like=[0])

        return Match([Replacement([ids, default], anchor.outputs, found)])


def _as_arrays(table: tf.lookup.StaticHashTable) -> list[np.ndarray]:
    """The keys' hashes in order, their values, and where each bucket of hashes starts.

    The last hash is repeated, so that the longest bucket fits after any start.
    """
    if not table.size():
        raise NotFusedError("its table is empty")
    keys, values = (each.numpy() for each in table.export())
    order = np.argsort(hashes := keys * _SCRAMBLER)
    buckets = 2 ** len(keys).bit_length()
    sizes = np.bincount(_bucket(tf.constant(hashes), buckets), minlength=buckets)
    starts = np.minimum(sizes.cumsum() - sizes, len(keys) - 1)
    return [np.pad(hashes[order], (0, int(sizes.max()) - 1), "edge"), values[order], starts]


def _bucket(hashes: tf.Tensor, buckets: int) -> tf.Tensor:
    return tf.bitwise.right_shift(hashes, 65 - buckets.bit_length()) + buckets // 2


def _search(
    ids: tf.Tensor, default: tf.Tensor, hashes: tf.Tensor, values: tf.Tensor, starts: tf.Tensor
) -> list[tf.Tensor]:
    """A binary search within each id's bucket."""
    wanted, count = ids * _SCRAMBLER, values.shape[0]
    place, left = tf.gather(starts, _bucket(wanted, starts.shape[0])), hashes.shape[0] - count + 1
    while left > 1:
        middle, left = place + left // 2, left - left // 2
        place = tf.where(tf.gather(hashes, middle) <= wanted, middle, place)
    found = tf.gather(values, tf.minimum(place, count - 1))
    return [tf.where(tf.gather(hashes, place) == wanted, found, default)]
