"""Where an optimizer's state lies while each replica holds only a shard of it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence

import keras
import tensorflow as tf

from tfdist.engine.reduction.bucket import as_shards, from_shards, shard_length
from tfdist.internals import keras_api, tf_api
from tfdist.strategies.replicas import Replicas

type Copies = tuple[tf.Variable, ...]  # One for each replica.


class ShardedState:
    """Moves variables between their whole copies and their shards, and empties the other form.

    Whoever asks for a sharded variable's value gets it whole, so callbacks notice nothing.

    Attributes:
        on_whole: Is told which copies have got their values back.
    """

    def __init__(
        self,
        replicas: Replicas,
        copies: Callable[[keras.Variable], Copies],
        register: Callable[[Copies], None],
    ) -> None:
        self._replicas, self._copies, self._register = replicas, copies, register
        self._shards: dict[int, Copies] = {}
        self._sharded: dict[int, keras.Variable] = {}
        self._is_captured = False  # By a function of the user's, which will not ask again.
        self.on_whole: Callable[[Sequence[keras.Variable]], None] = lambda _: None

    def shards_of(self, variable: keras.Variable) -> Copies:
        if id(variable) not in self._shards:
            length = shard_length(variable.shape.num_elements(), len(self._replicas.devices))

            def empty(_: object) -> tf.Variable:
                shard = tf.Variable(tf.zeros([length], variable.dtype), trainable=False)
                _empty(shard)
                return shard

            with _eagerly():
                shards = tuple(self._replicas.on_each(empty, self._replicas.devices))
            self._shards[id(variable)] = shards
            self._register(shards)
        return self._shards[id(variable)]

    def arrange(self, sharded: Sequence[keras.Variable], whole: Collection[int]) -> None:
        """Prepares for a step. `whole` has the ids of the other variables that it uses."""
        if not self._sharded.keys().isdisjoint(whole):
            self.make_whole()
        for variable in (each for each in sharded if id(each) not in self._sharded):
            copies, shards = self._copies(variable), self.shards_of(variable)
            for number, (copy, shard) in enumerate(zip(copies, shards, strict=True)):
                with tf.device(copy.device):  # A slice would keep the whole in memory.
                    overwrite(shard, tf.gather(as_shards(copy.value(), len(copies)), number))
            self._sharded[id(variable)] = variable
            keras_api.watch(variable, self._hand_out)
            _empty(*copies)

    def end_call(self) -> None:
        if self._is_captured:
            self.make_whole()

    def _hand_out(self) -> None:
        self._is_captured |= tf.inside_function() and not keras_api.in_keras_scope()
        self.make_whole()

    def make_whole(self) -> None:
        if not (variables := list(self._sharded.values())):
            return
        with _eagerly():
            for variable in variables:
                copies, shards = self._copies(variable), self._shards[id(variable)]
                with tf.device(copies[0].device):
                    whole = from_shards(tf.concat([s.value() for s in shards], 0), copies[0].shape)
                for copy in copies:
                    overwrite(copy, whole)
                keras_api.watch(variable, None)
                del self._sharded[id(variable)]
                _empty(*shards)
            self.on_whole(variables)


def _empty(*variables: tf.Variable) -> None:
    for each in variables:
        with tf.device(each.device):
            overwrite(each, tf.zeros([0] * each.shape.rank, each.dtype))


def overwrite(variable: tf.Variable, value: tf.Tensor) -> None:
    """Assigns a value of any shape."""
    tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)


@contextlib.contextmanager
def _eagerly() -> Iterator[None]:
    with tf.init_scope(), tf_api.outside_strategy():
        yield
