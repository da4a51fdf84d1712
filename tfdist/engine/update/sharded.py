"""An update of which each replica does one shard, before all gather the new weights."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Sequence

import keras
import tensorflow as tf

from tfdist.engine.analysis.under_xla import UNDER_XLA, beyond_xla
from tfdist.engine.compiler import replaying
from tfdist.engine.compiler.stages import StageFunction, StageRunner
from tfdist.engine.partition.nodes import Node
from tfdist.engine.partition.schedule import Round, Schedule
from tfdist.engine.reduction.bucket import buckets_for
from tfdist.engine.reduction.traffic import PackedStage, largest_packed
from tfdist.engine.update import splitting
from tfdist.engine.update.pure import NotPureError, as_pure
from tfdist.engine.variables import ReplicaVariables
from tfdist.feeds.blocks import Tensors
from tfdist.internals import graphs, operations

# In elements. Below these, the second exchange costs more than the shards save.
_SMALLEST_GRADIENT, _SMALLEST_STATE = 1 << 12, 1 << 22


class NotShardedError(Exception):
    """Why each replica applies the whole update."""


class ShardedUpdate:
    """Takes the place of a round's follower, and runs its operations on shards where it can.

    The replicas of one worker share the state between them, so that any worker can save alone.

    Attributes:
        scattered: The sums of which each replica needs only a shard.
        state: The optimizer's variables of which each replica holds only a shard.
    """

    def __init__(
        self,
        schedule: Schedule,
        round_: Round,
        variables: ReplicaVariables,
        optimizer_variables: Collection[keras.Variable],
        xla: bool,
    ) -> None:
        """Raises `NotShardedError`, unless enough of the state can be sharded."""
        self._variables, self._count = variables, len(variables.replicas.devices)
        stage = round_.follower
        if sum(each.shape.num_elements() for each in optimizer_variables) < _SMALLEST_STATE:
            raise NotShardedError("the optimizer's state is small")
        if not round_.all_follow:
            raise NotShardedError("the step goes on to use what the update has written")
        specs = [spec for each in stage.inputs if (spec := each.spec) is not None]
        if len(specs) < len(stage.inputs):
            raise NotShardedError("it depends on how the batch is cut")
        flags = (operations.flag(n.operation, UNDER_XLA) for n in stage.nodes if n.is_update)
        shapes_repeat = xla and False not in flags
        if not shapes_repeat and not all(each.shape.is_fully_defined() for each in specs):
            raise NotShardedError("XLA would compile it anew for each sparse gradient")
        trace = graphs.traced(functools.partial(stage.run, lambda handle: handle), specs)
        try:
            if beyond := beyond_xla(replaying.working_operations(trace), variables):
                raise NotPureError(beyond[0].type)
            self._function = function = as_pure(trace)
        except NotPureError as error:
            raise NotShardedError(f"it uses {error}") from None
        others = [each for each in schedule.stages() if each is not stage]
        used = {value.node for each in others for value in each.inputs}
        touched = {id(node.given) for each in others for node in each.nodes}
        self._owners = owners = {
            at: owner
            for at, handle in enumerate(function.handles)
            if (owner := variables.owner(handle)) is not None
        }
        own = set(map(id, optimizer_variables))
        self._split = split = splitting.split(
            function,
            {
                at
                for at, (node, _) in enumerate(stage.inputs)
                if node in round_.sums and node not in used
                if specs[at].shape.num_elements() >= _SMALLEST_GRADIENT
            },
            [
                at
                for at, owner in owners.items()
                if id(owner) in own and id(function.handles[at]) not in touched
            ],
        )
        self.scattered: set[Node] = {stage.inputs[at].node for at in split.gradients}
        self.state = [owners[at] for at in sorted(split.state)]
        if sum(each.shape.num_elements() for each in self.state) < _SMALLEST_STATE:
            raise NotShardedError("most of its state is for sparse gradients or whole tensors")
        weights = {
            at: tf.TensorSpec.from_tensor(function.before[at])
            for at, value in function.after.items()
            if id(value) in split.sharded and at not in split.state
        }
        self._gathered = buckets_for(weights, largest_packed(variables.replicas), self._count)
        self._turns: dict[tuple[PackedStage, int], StageFunction] = {}

    def __call__(self, run: StageRunner, stage: PackedStage, arguments: Sequence[Tensors]) -> None:
        """`arguments` are those of `stage`, for each replica."""
        variables, replicas, shared = self._variables, self._variables.replicas, list[tf.Tensor]()
        numbers = replicas.on_each(lambda at: tf.constant(at, tf.int64), range(self._count))
        for turn in range(len(self._split.totals) + 1):
            work = self._turns.setdefault((stage, turn), functools.partial(self._turn, stage, turn))
            results = [
                run(work, variables, replica, [numbers[replica], *shared, *given], xla=True)
                for replica, given in enumerate(arguments)
            ]
            shared += [each for own in results for each in own]
        rows = [row for each in zip(*results, strict=True) for row in each]
        if replicas.on_cpu:  # They share one memory, so a weight is joined once and never copied.
            rows = run(self._joined, variables, 0, rows, xla=False)
        write = self._write if replicas.on_cpu else self._join_and_write
        for replica in range(self._count):
            run(write, variables, replica, rows, xla=not replicas.on_cpu)

    def _turn(
        self, stage: PackedStage, turn: int, _: object, number: tf.Tensor, *given: tf.Tensor
    ) -> Tensors:
        """Each turn starts anew, and knows the totals so far. Only the last changes variables."""
        function, split, count = self._function, self._split, self._count
        handles, shards_of = list(function.handles), self._variables.shards.shards_of
        for at in split.state:
            handles[at] = shards_of(self._owners[at])[0].handle
        shard = splitting.Shard(split, number, count)
        arguments = stage.arguments(given[turn * count :])
        for each, argument in zip(function.arguments, arguments, strict=True):
            shard.values[id(each)] = tf.cast(argument, each.dtype)  # A count may be narrower.
        for handle, each in zip(handles, function.before, strict=True):
            shard.values[id(each)] = tf.raw_ops.ReadVariableOp(resource=handle, dtype=each.dtype)
        for earlier in range(turn):
            shard.learn(split.totals[earlier], given[earlier * count : (earlier + 1) * count])
        if turn < len(split.totals):
            return [shard.contribution(split.totals[turn])]
        new = dict(zip(function.after, shard.compute(list(function.after.values())), strict=True))
        rows = [tf.concat([new.pop(at) for at in each.specs], 0)[None] for each in self._gathered]
        for at, value in new.items():
            tf.raw_ops.AssignVariableOp(resource=handles[at], value=value)
        return rows

    def _joined(self, _: object, *rows: tf.Tensor) -> Tensors:
        """The new weights, from each bucket's row of each replica."""
        packed = (tf.concat(list(each), 0) for each in itertools.batched(rows, self._count))
        pairs = zip(self._gathered, packed, strict=True)
        return [weight for bucket, whole in pairs for weight in bucket.unpack(whole).values()]

    def _write(self, _: object, *weights: tf.Tensor) -> Tensors:
        handles = (self._function.handles[at] for each in self._gathered for at in each.specs)
        for handle, weight in zip(handles, weights, strict=True):
            tf.raw_ops.AssignVariableOp(resource=handle, value=weight)
        return []

    def _join_and_write(self, _: object, *rows: tf.Tensor) -> Tensors:
        return self._write(_, *self._joined(_, *rows))
