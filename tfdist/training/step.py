"""One step over all replicas: which pass runs where, and what the replicas exchange."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from tfdist.strategies.replicas import Replicas
from tfdist.training.compiler import Compiler
from tfdist.training.contribution import Contribution
from tfdist.training.passes import Passes, Tensors

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class MicroBatch:
    index: int
    replica: int
    data: Tensors
    key: tf.Tensor  # Starts its random generators.
    share: tf.Tensor  # The fraction of the batch's rows that it holds.
    rows: tf.Tensor  # Where it starts and stops in the batch.


@dataclasses.dataclass(frozen=True)
class Work:
    """A step's micro-batches."""

    replicas: Replicas
    micro_batches: list[MicroBatch]
    count: int
    key: tf.Tensor  # For whatever is drawn once for the whole batch.


class Step:
    def __init__(self, passes: Passes, compiler: Compiler, has_denominators: bool) -> None:
        self._passes = passes
        self._has_denominators = has_denominators
        self._main = compiler.function(passes.main)
        self._denominators = compiler.function(passes.denominators)
        self._forward = compiler.function(passes.forward)
        self._judge = compiler.function(passes.judge)

    def __call__(self, work: Work) -> tuple[list[Contribution], Tensors]:
        """Returns the batch's total for each replica, and its predictions if they are asked for."""
        passes = self._passes
        two_passes = passes.mode == "train" and not passes.local_loss
        given: Callable[[MicroBatch], Tensors] = lambda _: []  # noqa: E731
        direct: list[tf.Tensor | None] = []
        if two_passes:
            given, direct = self._differentiate_whole_loss(work)
        elif self._has_denominators:
            found = _in_turn(work, lambda m: [self._denominators(m.replica, m.key, m.data)])
            sums = _all_sum(work, found, lambda: [tf.zeros([passes.loss_count])])
            given = lambda micro_batch: sums[micro_batch.replica]  # noqa: E731

        # Adding each result before the next micro-batch starts keeps only one of them in memory.
        running: dict[int, Tensors] = {}

        def run_main(m: MicroBatch) -> tuple[Any, ...]:
            (dense, sparse), outputs = self._main(m.replica, m.key, m.share, m.data, given(m))
            running[m.replica] = _added(running.get(m.replica), dense)
            return running[m.replica], sparse, outputs

        results = _in_turn(work, run_main)
        outputs = [each[2] for each in results]
        if not two_passes and not passes.local_metrics:
            self._judge_gathered(work, outputs)
        layout = passes.layout
        if any(gradient is not None for gradient in direct):
            with tf.device(work.replicas.devices[0]):
                own = layout.pack(direct, [None] * len(layout.state)).dense
                running[0] = _added(running[0], own)

        dense = _sum_over_replicas(work.replicas, running, layout.bucket.zeros)
        sparse = [
            _join_slices(work, [each[1][index] for each in results], common)
            for index, common in enumerate(layout.common)
        ]
        totals = [Contribution(each, sparse) for each in dense]
        return totals, _gather(work, outputs) if passes.mode == "predict" else []

    def _differentiate_whole_loss(self, work: Work) -> tuple[Any, list[tf.Tensor | None]]:
        outputs = _in_turn(work, lambda m: self._forward(m.replica, m.key, m.share, m.data))
        cotangents, direct = self._judge_gathered(work, outputs)
        own_outputs = dict(zip((m.index for m in work.micro_batches), outputs, strict=True))

        def own_rows(m: MicroBatch) -> Tensors:
            with tf.device(work.replicas.devices[0]):
                pieces = [each[m.rows[0] : m.rows[1]] for each in cotangents[:-1]]
                pieces.append(cotangents[-1][:1])
                shapes = [each.shape for each in own_outputs[m.index] if each.dtype.is_floating]
                return list(map(tf.ensure_shape, pieces, shapes))

        return own_rows, direct

    def _judge_gathered(self, work: Work, outputs: list[Tensors]) -> Any:
        data = [self._passes.needed_by_judge(m.data) for m in work.micro_batches]
        return self._judge(0, work.key, _gather(work, data), _gather(work, outputs))


def _in_turn(work: Work, function: Callable[[MicroBatch], T]) -> list[T]:
    """Calls `function` for each micro-batch: side by side across replicas, in turn within one."""
    results = []
    previous: dict[int, Tensors] = {}
    for micro_batch in work.micro_batches:
        replica = micro_batch.replica
        with (
            tf.device(work.replicas.devices[replica]),
            tf.control_dependencies(previous.get(replica, [])),
        ):
            results.append(function(micro_batch))
        previous[replica] = tf.nest.flatten(results[-1])
    return results


def _added(total: Tensors | None, more: Tensors) -> Tensors:
    return more if total is None else list(map(tf.add, total, more))


def _all_sum(work: Work, values: list[Tensors], zeros: Callable[[], Tensors]) -> list[Tensors]:
    sums: dict[int, Tensors] = {}
    for micro_batch, value in zip(work.micro_batches, values, strict=True):
        with tf.device(work.replicas.devices[micro_batch.replica]):
            sums[micro_batch.replica] = _added(sums.get(micro_batch.replica), value)
    return _sum_over_replicas(work.replicas, sums, zeros)


def _sum_over_replicas(
    replicas: Replicas, values: dict[int, Tensors], zeros: Callable[[], Tensors]
) -> list[Tensors]:
    each = []
    for replica, device in enumerate(replicas.devices):
        with tf.device(device):
            each.append(values[replica] if replica in values else zeros())
    sums = [replicas.all_sum(alike) for alike in zip(*each, strict=True)]
    return [[total[replica] for total in sums] for replica in range(len(each))]


def _gather(work: Work, parts: Sequence[Sequence[tf.Tensor]]) -> Tensors:
    return [work.replicas.gather(alike) for alike in zip(*parts, strict=True)]


def _join_slices(
    work: Work, parts: list[tuple[tf.Tensor, tf.Tensor]], common: bool
) -> tuple[tf.Tensor, tf.Tensor]:
    values, indices = (work.replicas.gather(alike) for alike in zip(*parts, strict=True))
    if not common:
        return values, indices
    # One device would sum these over the rows before Adam squares them.
    with tf.device(work.replicas.devices[0]):
        return tf.add_n(tf.split(values, work.count)), tf.split(indices, work.count)[0]
