"""Finds ids that lie past the end of an embedding. On a CPU Keras reports them, and XLA cannot."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.engine.analysis import effects
from tfdist.engine.analysis.under_xla import CHECKED_AHEAD
from tfdist.engine.compiler import replaying
from tfdist.feeds.blocks import Block, Tensors
from tfdist.feeds.ready import VaryingBlock
from tfdist.internals import graphs, operations

_MOST_GROWTH = 8
_TABLE_WRITES = "LookupTableInsert", "LookupTableImport", "LookupTableRemove"


class IdCheck:
    """Repeats the part of a trace that turns a batch into ids, for a whole block at once.

    It flags the gathers that it covers. XLA may then take them, and with them the whole loop.
    """

    def __init__(self, trace: Any) -> None:
        self._trace = trace
        self._arrays = replaying.arguments_of(trace)[2:]  # After the key and the factors.
        self._lengths: dict[tf.Operation, int] = {}  # Of the axis that each gather picks from.
        self._sources: dict[tf.Operation, None] = {}  # What follows from the batch alone, in order.
        touched = {each.op for each in self._arrays}  # What the batch has any bearing on.
        ordered = operations.in_order(trace.graph)
        self._fills_tables = any(each.type.startswith(_TABLE_WRITES) for each in ordered)
        for operation in ordered:
            if any(each.op in touched for each in operation.inputs):
                touched.add(operation)
            if operation.type != "GatherV2":
                self._sources |= {operation: None} if self._follows_from_batch(operation) else {}
            elif operation in touched and operation.inputs[0].op not in touched:
                self._cover(operation)

    def __call__(self, block: Block) -> None:
        if not self._lengths or not block.data:
            return
        parts = [[np.asarray(each[at])[: block.steps] for at in self._used] for each in block.data]
        if block.even and not isinstance(block, VaryingBlock) and self._stays_small:
            rows = ([a.reshape(len(a) * a.shape[1], *a.shape[2:]) for a in each] for each in parts)
            with contextlib.suppress(tf.errors.OpError):
                if not any(any(self._faults(each)) for each in rows):
                    return
        # Ids may depend on other rows, and a block's room is no part of a batch.
        for step in range(block.steps):
            batch = [np.concatenate([a[step] for a in each]) for each in zip(*parts, strict=True)]
            if isinstance(block, VaryingBlock):
                shapes = (block.fits[step].shapes[at] for at in self._used)
                batch = [a[tuple(map(slice, s))] for a, s in zip(batch, shapes, strict=True)]
            fault = None
            with contextlib.suppress(tf.errors.OpError):  # The step will report what it meets.
                fault = next(self._faults(batch), None)
            if fault:
                raise tf.errors.InvalidArgumentError(None, None, fault)

    def _follows_from_batch(self, operation: tf.Operation) -> bool:
        """Work on text would take too long to do twice."""
        if any(each.dtype == tf.string for each in operation.outputs):
            return False
        if operation.type == "Placeholder":
            return any(each.op is operation for each in self._arrays)
        is_look_up = operation.type == "LookupTableFindV2" and not self._fills_tables
        if operation.type in effects.NESTING or (operation.op_def.is_stateful and not is_look_up):
            return False
        return all(each.op in self._sources for each in operation.inputs[is_look_up:])

    def _cover(self, gather: tf.Operation) -> None:
        table, ids, axis = gather.inputs
        axis = tf.get_static_value(axis)
        is_known = ids.op in self._sources and table.shape.rank and axis is not None
        if is_known and (length := table.shape[int(axis)]):
            self._lengths[gather] = length
            operations.set_flag(gather, CHECKED_AHEAD, True)

    def _faults(self, batch: list[np.ndarray]) -> Iterator[str]:
        with tf.device("CPU:0"):
            found = self._ids(*(tf.raw_ops.Identity(input=each) for each in batch))
        for (gather, length), ids in zip(
            self._lengths.items(), map(np.asarray, found), strict=True
        ):
            if ids.size and (ids.min() < 0 or ids.max() >= length):
                yield (
                    f"The id {ids[(ids < 0) | (ids >= length)][0]} is not in [0, {length}), in "
                    f"{gather.name}. Number the ids from 0, or give the embedding more rows."
                )

    @functools.cached_property
    def _needed(self) -> list[tf.Operation]:
        needed = {gather.inputs[1].op for gather in self._lengths}
        for operation in reversed(self._sources):
            if operation in needed:
                needed.update(each.op for each in operation.inputs)
        return [each for each in self._sources if each in needed]

    @functools.cached_property
    def _used(self) -> list[int]:
        return [at for at, array in enumerate(self._arrays) if array.op in self._needed]

    @functools.cached_property
    def _stays_small(self) -> bool:
        """Whether the ids of a whole block take little more memory than the block."""
        widths = [t.shape[1:].num_elements() for each in self._needed for t in each.outputs]
        given = max(self._arrays[at].shape[1:].num_elements() or 1 for at in self._used)
        return all(each is not None and each <= _MOST_GROWTH * given for each in widths)

    @functools.cached_property
    def _ids(self) -> Callable[..., Tensors]:
        arrays = [self._arrays[at] for at in self._used]
        members = [each for each in self._needed if each.type != "Placeholder"]
        ids = [gather.inputs[1] for gather in self._lengths]
        return graphs.bound(
            replaying.as_function(members, arrays, ids, replaying.captured_by(self._trace))
        )
