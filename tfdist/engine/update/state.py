"""Where an optimizer's state lies while each replica holds only a shard of it."""

from __future__ import annotations

import contextlib
import sys
import types
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence

import keras
import tensorflow as tf

from tfdist.common.references import reachable
from tfdist.engine.reduction.bucket import as_shards, from_shards, shard_length
from tfdist.internals import keras_api, tf_api
from tfdist.strategies.replicas import Replicas

type Copies = tuple[tf.Variable, ...]  # One for each replica.

_LIBRARIES = {"keras", "numpy", "tensorflow", "tfdist", *sys.stdlib_module_names}
_KERAS_OBJECTS = keras.Variable, keras.Layer, keras.Optimizer, tf.distribute.Strategy


class ShardedState:
    """Moves variables between their whole copies and their shards, and empties the other form.

    Whoever asks for a sharded variable's value gets it whole, so callbacks notice nothing. If one
    holds its storage, and so will not ask, the state is made whole after each call of the loop.

    Attributes:
        onlookers: The user's objects whose code runs between steps, by their ids.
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
        self._is_held = False
        self.onlookers: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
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
        coming = [each for each in sharded if id(each) not in self._sharded]
        if coming and not self._is_held:
            self._is_held = self._onlookers_hold(coming)
        for variable in coming:
            copies, shards = self._copies(variable), self.shards_of(variable)
            for number, (copy, shard) in enumerate(zip(copies, shards, strict=True)):
                with tf.device(copy.device):  # A slice would keep the whole in memory.
                    overwrite(shard, tf.gather(as_shards(copy.value(), len(copies)), number))
            self._sharded[id(variable)] = variable
            keras_api.watch(variable, self._hand_out)
            _empty(*copies)

    def _onlookers_hold(self, variables: Sequence[keras.Variable]) -> bool:
        """A `tf.Variable` leads to its handle, and so does a function that was traced with it."""
        handles = {id(copy.handle) for each in variables for copy in self._copies(each)}
        found = reachable(self.onlookers.values(), _leads_to_no_handle)
        return not handles.isdisjoint(map(id, found))

    def end_call(self) -> None:
        if self._is_held:
            self.make_whole()

    def _hand_out(self) -> None:
        self._is_held |= tf.inside_function() and not keras_api.in_keras_scope()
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


def _leads_to_no_handle(value: object) -> bool:
    """Keras's objects and tfdist's ask for a variable's value, as does the code of libraries."""
    if isinstance(value, type | types.FunctionType):
        return str(value.__module__).partition(".")[0] in _LIBRARIES
    return isinstance(value, _KERAS_OBJECTS) or str(type(value).__module__).startswith("tfdist.")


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
