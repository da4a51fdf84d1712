"""A `tf.data.Dataset` as a stream."""

from __future__ import annotations

import collections
import contextlib
import itertools
import queue
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tfdist.common.references import referenced_by
from tfdist.data.composites import packed
from tfdist.feeds.bulk import in_bulk, open_pass
from tfdist.feeds.random_state import Generators, moved
from tfdist.feeds.streams.base import PEEKED, Batch, Stream, as_batches
from tfdist.internals import dataset_api
from tfdist.internals.graphs import draws_statefully, operation_types

_PYTHON = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
_VARIABLES = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd"}
# With these, only reading a whole pass leaves the shuffles as the next pass needs them.
_NEED_WHOLE_PASSES = {
    "Repeat",
    "ShuffleAndRepeat",
    "Concatenate",
    "DirectedInterleave",
    "CacheOfShuffle",
}
_EMPTIED_BY_READING = Iterator, queue.Queue, queue.SimpleQueue, collections.deque

# A shuffle counts its passes. These are its states when the latest calls began to read it.
_beginnings: weakref.WeakKeyDictionary[tf.data.Dataset, collections.deque[tf.Tensor]]
_beginnings = weakref.WeakKeyDictionary()


class DatasetStream(Stream):
    """A dataset, opened once for each pass, so that its shuffles give the orders of Keras's."""

    def __init__(self, name: str, data: tf.data.Dataset, most: int | None, steered: bool) -> None:
        self.name, self._data = name, data
        cardinality = int(data.cardinality())
        self.length = cardinality if cardinality >= 0 else None
        self.is_endless = cardinality == tf.data.INFINITE_CARDINALITY
        stages = list(dataset_api.stages_of(data))
        self._kinds = {kind for kind, _ in stages}
        self.is_sharded = "Shard" in self._kinds
        graphs = [graph for _, stage in stages for graph in dataset_api.graphs_of(stage)]
        operations = set().union(*map(operation_types, graphs))
        self._runs_python = not operations.isdisjoint(_PYTHON)
        reads_variables = not operations.isdisjoint(_VARIABLES)
        functions = filter(None, (dataset_api.generator_function(stage) for _, stage in stages))
        referenced = [value for function in functions for value in referenced_by(function)]
        self.generators = Generators(referenced if self._runs_python else None)
        self.is_one_shot = any(isinstance(value, _EMPTIED_BY_READING) for value in referenced)

        shuffles = [stage for kind, stage in stages if kind == "Shuffle"]
        cached = (dataset_api.stages_of(stage) for kind, stage in stages if kind == "Cache")
        if any("Shuffle" in dict(each) for each in cached):
            self._kinds.add("CacheOfShuffle")
        # Opening a pass moves one shuffle on. What lies behind that runs at the first read.
        self._reads_to_move_on = int(self._runs_python or len(shuffles) > 1)

        options = tf.data.Options()
        options.experimental_warm_start = False  # It would read as soon as it is opened.
        data = (data.take(most) if most else data).with_options(options)
        # Reading in bulk goes further ahead than a dataset's own stages do.
        self._readable = data if self._runs_python or reads_variables else in_bulk(data)
        self._pass: Iterator[Batch] | None = None
        states = self.generators.states()
        may_change = (reads_variables or (self._runs_python and steered)) and not self.is_one_shot
        iterator, beginning = self._peek(None, may_change)
        self.is_random = (
            draws_statefully(operations)
            or not self._kinds.isdisjoint({"Random"})
            or any(kind.startswith(("Assign", "RngRead")) for kind in operations)
        )
        self.drawn_from = moved(states, self.generators.states())
        if may_change:  # The callbacks are yet to run, so it will be read anew.
            self._pass = None
            if beginning is not None:
                dataset_api.restore_iterator(iterator, beginning)
                self._pass = self._batches(iterator)
            del iterator
            self.generators.restore(states)
        if beginning is not None and "Shuffle" in self._kinds:
            _beginnings.setdefault(self._data, collections.deque(maxlen=8)).append(beginning)

    def read(self, most: int | None) -> Iterator[Batch]:
        self._pass = self._pass or self.spare_pass()
        return itertools.islice(self._pass, most)

    def skip(self, most: int | None) -> Iterator[object]:
        if most or self.is_one_shot or not self._kinds.isdisjoint(_NEED_WHOLE_PASSES):
            return self.read(most)
        return self.read(self._reads_to_move_on)

    def restart(self) -> None:
        self._pass = None

    def spare_pass(self) -> Iterator[Batch]:
        return self._batches(open_pass(self._readable)[1])

    def rewind(self, is_wanted: Callable[[list[Batch]], bool]) -> bool:
        *earlier, own = _beginnings.get(self._data) or [None]
        if not earlier or self.is_one_shot:
            return False
        for beginning in reversed(earlier):
            with contextlib.suppress(tf.errors.OpError):  # That call may have read it otherwise.
                self._peek(beginning)
                if is_wanted(self.first):
                    return True
        self._peek(own)
        return False

    def stored_arrays(self) -> list[Any]:
        stages = dataset_api.stages_of(self._data)
        return [tensor for _, stage in stages for tensor in dataset_api.sliced_tensors(stage)]

    def _batches(self, items: Iterator[Any]) -> Iterator[Batch]:
        """Only the dataset's spec tells which lengths of a sparse tensor vary."""
        spec = self._data.element_spec

        def pack(own: Any, value: Any) -> Any:
            return packed(value, own.shape) if isinstance(own, tf.SparseTensorSpec) else value

        if any(isinstance(each, tf.SparseTensorSpec) for each in tf.nest.flatten(spec)):
            items = (tf.nest.map_structure(pack, spec, item) for item in items)
        return as_batches(self.name, items, copy=False)

    def _peek(
        self, beginning: tf.Tensor | None, comes_back: bool = False
    ) -> tuple[tf.data.Iterator, tf.Tensor | None]:
        """Opens a pass, at `beginning` if given. Returns its iterator, and where that began."""
        iterator, batches = open_pass(self._readable)
        if beginning is not None:
            dataset_api.restore_iterator(iterator, beginning)
        elif (comes_back or "Shuffle" in self._kinds) and "Cache" not in self._kinds:
            with contextlib.suppress(tf.errors.OpError):  # A cache's state would hold all its rows.
                beginning = dataset_api.iterator_state(iterator)
        rest = self._batches(batches)
        self.first = list(itertools.islice(rest, PEEKED))
        self._pass = itertools.chain(self.first, rest)
        return iterator, beginning
