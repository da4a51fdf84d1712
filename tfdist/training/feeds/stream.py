"""A user's own batches as a feed: a `tf.data.Dataset`, a `PyDataset` or a generator."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdist import internals
from tfdist.data.arrays import as_arrays
from tfdist.data.pipeline import present, restructure
from tfdist.strategies.replicas import Replicas
from tfdist.training.blocks import MAX_STEPS, Block, place, steps_per_block
from tfdist.training.feeds.base import Cut

Arrays = list[np.ndarray]

# More batch sizes than this, and compiling each would cost more than it gains.
_MAX_BATCH_SIZES = 4


class StreamFeed:
    largest_group = 1

    def __init__(
        self,
        name: str,
        data: Any,
        replicas: Replicas,
        *,
        shuffle: bool,
        steps: int | None,
        steps_name: str,
        carry_on: bool,
        transform: Callable[[Any], Any],
    ) -> None:
        self._name, self._replicas, self._transform = name, replicas, transform
        self._steps, self._carry_on = steps, carry_on
        self._adapter = internals.data_adapter(data, shuffle)
        self._dataset = data if isinstance(data, tf.data.Dataset) else None
        if steps is None and _is_endless(data):
            raise ValueError(f"{name} never ends, and {steps_name} is None. Pass {steps_name}.")
        length = self._adapter.num_batches
        self.steps_per_epoch = steps if carry_on or not length else min(steps or length, length)
        self.steps_per_epoch = self.steps_per_epoch or length

        self._pass = self._one_pass()
        self._ahead = list(itertools.islice(self._pass, 2))
        if not self._ahead:
            raise ValueError(f"The data is empty: {name} yields no batch. Pass at least one row.")
        self._sample = present(self._ahead[0])
        self.element_spec = tf.nest.map_structure(_spec, self._ahead[0])
        self.batch_size = len(self._sample[0])
        self._batch_sizes: set[int] = set()
        for batch in self._ahead:
            self._admit(batch)

    def sample(self) -> Arrays:
        return self._sample

    def blocks(self, epoch: int, cut: Cut) -> Iterator[Block]:
        pending: list[Arrays] = []
        limit = 1  # Doubles, so that the devices have work while the first blocks are read.
        for batch in self._epoch():
            if pending and [a.shape for a in present(batch)] != [a.shape for a in pending[0]]:
                yield self._block(pending, cut)
                pending = []
            pending.append(self._admit(batch))
            if len(pending) >= min(limit, self._capacity(pending[0])):
                yield self._block(pending, cut)
                pending, limit = [], min(limit * 2, MAX_STEPS)
        if pending:
            yield self._block(pending, cut)

    def close(self) -> None:
        self._pass.close()

    def _epoch(self) -> Iterator[Any]:
        done = 0
        while True:
            fresh = self._pass.gi_frame is None and not self._ahead
            if fresh:
                self._pass = self._one_pass()
            before = done
            while done != self._steps:
                batch = self._ahead.pop(0) if self._ahead else next(self._pass, None)
                if batch is None:
                    break
                done += 1
                yield batch
            if not self._carry_on:
                self._ahead.clear()
                self._pass.close()
            used_up = fresh and done == before
            if not self._carry_on or self._steps in (None, done) or used_up:
                return

    def _one_pass(self) -> Generator[Any, None, None]:
        self._adapter.on_epoch_begin()
        with contextlib.ExitStack() as stack:
            stack.callback(self._adapter.on_epoch_end)
            for batch in (
                self._adapter.get_numpy_iterator() if self._dataset is None else self._dataset
            ):
                batch = tuple(batch) if isinstance(batch, list) else batch
                arrays = as_arrays(batch, f"a batch of {self._name}", may_be_empty=True)
                if len(present(arrays)[0]):
                    yield self._transform(arrays)

    def _admit(self, batch: Any) -> Arrays:
        """Widens `element_spec` to cover `batch`, and returns its arrays."""
        arrays, specs = present(batch), present(self.element_spec)
        if len(arrays) != len(specs) or not all(map(_fits, arrays, specs)):
            raise ValueError(
                f"The batches of {self._name} differ: {tf.nest.map_structure(_spec, batch)} came "
                f"after {self.element_spec}. Give them all one structure, rank and kind of dtype."
            )
        pairs = list(zip(arrays, specs, strict=True))
        if not all(spec.shape.is_compatible_with(array.shape) for array, spec in pairs):
            wider = [
                tf.TensorSpec(spec.shape.most_specific_compatible_shape(array.shape), spec.dtype)
                for array, spec in pairs
            ]
            self.element_spec = restructure(self.element_spec, wider)
        self._batch_sizes.add(len(arrays[0]))
        return [array.astype(spec.dtype.as_numpy_dtype, copy=False) for array, spec in pairs]

    def _capacity(self, batch: Arrays) -> int:
        return steps_per_block(self._replicas, sum(array.nbytes for array in batch))

    def _block(self, batches: list[Arrays], cut: Cut) -> Block:
        rows = len(batches[0][0])
        share = -(-max(rows, self.batch_size) // self._replicas.count)
        bounds = cut.bounds(np.arange(rows + 1), share)

        def read(replica: int, start: int, stop: int) -> Arrays:
            columns = zip(*batches, strict=True)
            return [np.stack([array[start:stop] for array in column]) for column in columns]

        regular = len(self._batch_sizes) <= _MAX_BATCH_SIZES and all(
            spec.shape[1:].is_fully_defined() for spec in present(self.element_spec)
        )
        data = place(self._replicas, bounds, read)
        capacity = self._capacity(batches[0])
        return Block(len(batches), capacity, bounds, data, self.element_spec, regular)


def _is_endless(data: Any) -> bool:
    if isinstance(data, tf.data.Dataset):
        return bool(data.cardinality() == tf.data.INFINITE_CARDINALITY)
    return isinstance(data, keras.utils.PyDataset) and data.num_batches is None


def _spec(array: np.ndarray | None) -> tf.TensorSpec | None:
    if array is None:
        return None
    return tf.TensorSpec([None, *array.shape[1:]], tf.as_dtype(array.dtype))


def _fits(array: np.ndarray, spec: tf.TensorSpec) -> bool:
    castable = np.can_cast(array.dtype, spec.dtype.as_numpy_dtype, "same_kind")
    return bool(castable and array.ndim == spec.shape.rank)
