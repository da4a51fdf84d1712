"""Each replica's own copy of the variables that Keras code touches."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from tfdist.common.references import shallow_copy
from tfdist.common.seeds import mix
from tfdist.engine.update.state import ShardedState, overwrite
from tfdist.internals import graphs, keras_api, tf_api
from tfdist.internals.stateless_draws import drawing_from
from tfdist.strategies.replicas import Replicas


class ReplicaVariables:
    """Finds, for any Keras variable, the plain TensorFlow variable on each replica's device."""

    def __init__(self, model: keras.Model, replicas: Replicas) -> None:
        self.replicas = replicas
        self._model = model
        self._copies: dict[int, tuple[keras.Variable, tuple[tf.Variable, ...]]] = {}
        self._by_handle: dict[int, tuple[tf.Variable, ...]] = {}
        self._keras_by_handle: dict[int, keras.Variable] = {}
        self._constants: dict[int, tuple[object, list[tf.Variable]]] = {}
        self._borrowed: list[keras.Variable] = []
        self._spare_generators: dict[tuple[int, int | None], keras.random.SeedGenerator] = {}
        self._equalizers: dict[int, Callable[[], None]] = {}  # By their number of variables.
        self.shards = ShardedState(replicas, self.copies, self._register)

    def copies(self, variable: keras.Variable) -> tuple[tf.Variable, ...]:
        if id(variable) not in self._copies:
            copies = self._find_copies(variable)
            self._copies[id(variable)] = variable, copies
            self._register(copies)
            self._keras_by_handle[id(copies[0].handle)] = variable
        return self._copies[id(variable)][1]

    def _register(self, copies: tuple[tf.Variable, ...]) -> None:
        self._by_handle[id(copies[0].handle)] = copies

    def is_borrowed(self, variable: keras.Variable) -> bool:
        self.copies(variable)
        return any(each is variable for each in self._borrowed)

    def _find_copies(self, variable: keras.Variable) -> tuple[tf.Variable, ...]:
        stored = keras_api.stored_variable(variable)
        devices = self.replicas.devices
        if keras_api.is_seed_state(variable) or (
            is_metric(variable) and not self.replicas.workers.is_chief
        ):
            # Scratch space: the model's generators stay as they were, and a batch counts only once.
            return tuple(_new_variable(variable, device) for device in devices)
        own = getattr(stored, "values", (stored,))
        if len(own) == len(devices) > 1 and self.replicas.in_lockstep:
            return tuple(own)  # The hosts of a pod number their cores alike.
        by_device = {_short_name(copy.device): copy for copy in own}
        if not all(_short_name(device) in by_device for device in devices):
            # Made outside the scope: a loss's weight that a callback changes, say.
            self._borrowed.append(variable)
        copies = []
        for device in devices:
            copy = by_device.get(_short_name(device))
            copies.append(_new_variable(variable, device, stored) if copy is None else copy)
        return tuple(copies)

    @contextlib.contextmanager
    def borrowing(self) -> Iterator[None]:
        """Copies variables from outside the scope to the replicas first, and back afterwards."""
        pairs = [(keras_api.stored_variable(each), self.copies(each)) for each in self._borrowed]
        for (stored, copies), variable in zip(pairs, self._borrowed, strict=True):
            for copy in copies if is_replicated(variable) else ():
                copy.assign(stored.read_value())
        yield
        for stored, (first, *_) in pairs:
            if first is not stored:
                stored.assign(first.read_value())

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Afterwards, every copy has the value that it had before."""
        copies = [copy for each in self._by_handle.values() for copy in each]
        before = [copy.numpy() for copy in copies]
        try:
            yield
        finally:
            for copy, value in zip(copies, before, strict=True):
                overwrite(copy, value)

    def handle_on(self, replica: int, captured: tf.Tensor) -> tf.Tensor:
        """Translates a tensor that was captured while tracing for the first replica."""
        copies = self._by_handle.get(id(captured))
        return captured if copies is None else copies[replica].handle

    def on_first_replica_alone(self) -> ReplicaVariables:
        return shallow_copy(self, replicas=self.replicas.first_alone())

    def owner(self, handle: tf.Tensor) -> keras.Variable | None:
        """The variable whose first copy has this handle."""
        return self._keras_by_handle.get(id(handle))

    def scratch(self, like: tf.Tensor) -> tf.Variable:
        """A variable on the first device, in which steps can leave such a tensor."""
        with tf.init_scope(), tf_api.outside_strategy(), tf.device(self.replicas.data_device(0)):
            shape = tf.TensorShape([] if like.shape.rank == 0 else None)  # Other shapes may vary.
            variable = tf.Variable(tf.zeros([], like.dtype), trainable=False, shape=shape)
        if shape.rank == 0 and like.dtype != tf.string:
            self._register((variable,) * len(self.replicas.devices))
        return variable

    def constants[T](
        self, source: T, make: Callable[[T], Sequence[np.ndarray]]
    ) -> list[tf.Variable]:
        """The first copies of the arrays `make(source)`, which each replica gets once."""
        if id(source) not in self._constants:
            devices = self.replicas.devices
            with tf.init_scope(), tf_api.outside_strategy():
                made = [tuple(_holding(a, device) for device in devices) for a in make(source)]
            for copies in made:
                self._register(copies)
            self._constants[id(source)] = source, [copies[0] for copies in made]
        return self._constants[id(source)][1]

    @contextlib.contextmanager
    def creating(self) -> Iterator[None]:
        """Variables that are made inside this belong to the strategy, also in mid-trace."""
        with (
            tf.init_scope(),
            keras_api.outside_keras_scope(),
            tf_api.outside_strategy(),
            self.replicas.strategy.scope(),
        ):
            yield

    def follow_first(self, variables: Iterable[keras.Variable]) -> None:
        """Gives every replica of every worker the values that the chief's first replica has."""
        copies, workers = list(map(self.copies, variables)), self.replicas.workers
        values = [each[0].read_value() for each in copies]
        for each, value in zip(copies, workers.broadcast(values), strict=True):
            for copy in each[workers.is_chief :]:
                copy.assign(value)

    def make_replicas_equal(self) -> None:
        """Gives this worker's other replicas the values of its first, all in one call."""
        if len(self.replicas.devices) == 1 or self.replicas.in_lockstep:
            return
        self.shards.make_whole()
        copies = list(map(self.copies, self.replicated()))

        def copy() -> None:
            for first, *others in copies:
                with tf.device(first.device):
                    value = first.value()
                for other in others:
                    overwrite(other, value)

        if len(copies) not in self._equalizers:
            self._equalizers[len(copies)] = graphs.traced(copy, [])
        self._equalizers[len(copies)]()

    def replicated(self) -> list[keras.Variable]:
        """The variables seen so far that all replicas must hold alike."""
        return [variable for variable, _ in self._copies.values() if is_replicated(variable)]

    def knows(self, handle: tf.Tensor) -> bool:
        return id(handle) in self._by_handle

    def originals(self, used: Iterable[tf.Variable]) -> list[tf.Variable]:
        """The user's variables of which `used` are copies or parts, less random generators."""
        owners = {id(copies[0]): variable for variable, copies in self._copies.values()}
        found = {}
        for each in used:
            whole = self.replicas.strategy.extended.value_container(each)
            whole = keras_api.stored_variable(owners[id(each)]) if id(each) in owners else whole
            is_scratch = id(each) not in owners and self.knows(each.handle)
            if not keras_api.is_seed_state(whole) and not is_scratch:
                found[id(whole)] = whole
        return sorted(found.values(), key=tf_api.creation_number)

    def spare_generator(self, number: int, seed: int | None) -> keras.random.SeedGenerator:
        """A generator for a pass's nth use of `tf.random`, which was given `seed`."""
        if (number, seed) not in self._spare_generators:
            with tf.init_scope(), keras_api.outside_keras_scope(), tf_api.outside_strategy():
                self._spare_generators[number, seed] = keras.random.SeedGenerator(0)
        return self._spare_generators[number, seed]

    def explicit_seed(self, state: keras.Variable) -> int | None:
        for (_, given), generator in self._spare_generators.items():
            if generator.state is state:
                return given
        for generator in keras_api.seed_generators(self._model):
            if generator.state is state:
                seed: int | None = generator.get_config()["seed"]
                return seed
        return None


def _short_name(device: str) -> str:
    return device.rpartition("device:")[2]


def _holding(array: np.ndarray, device: str) -> tf.Variable:
    with tf.device(device):
        return tf.Variable(array, trainable=False)


def _new_variable(like: keras.Variable, device: str, source: tf.Variable | None = None) -> Any:
    with tf.init_scope(), tf.device(device):
        value = tf.zeros(like.shape, like.dtype) if source is None else source.read_value()
        return tf.Variable(value, trainable=like.trainable)


class ReplicaScope(keras.StatelessScope):
    """Makes Keras code read and write one replica's variables, as if there were no others.

    Writes go straight to the variables, so they work inside `tf.cond` and loops. Random generators
    start from `key`, whatever they have drawn before, and in a trace `tf.random` draws from such
    generators too.
    """

    def __init__(
        self, variables: ReplicaVariables, replica: int, key: tf.Tensor | None = None
    ) -> None:
        super().__init__(collect_losses=True, initialize_variables=False)
        self._variables = variables
        self._replica = replica
        self._key = key
        self._graph = tf.compat.v1.get_default_graph()
        self._keyed: set[int] = set()
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        super().__enter__()
        if self._key is not None and not tf.executing_eagerly():
            self._cleanup.enter_context(drawing_from(self._variables.spare_generator))
        return self

    def __exit__(self, *error: Any) -> None:
        self._cleanup.close()
        super().__exit__(*error)
        self._initialize()

    def get_current_value(self, variable: keras.Variable) -> tf.Variable:
        if keras_api.stored_variable(variable) is None:
            self._initialize()
        copy = self._variables.copies(variable)[self._replica]
        if keras_api.is_seed_state(variable) and id(variable) not in self._keyed:
            # Layers that were given one seed keep drawing alike; all others draw apart.
            seed = self._variables.explicit_seed(variable)
            stream = mix(0, len(self._keyed)) if seed is None else mix(1, seed % 2**63)
            self._keyed.add(id(variable))
            if self._key is not None:
                self._at_top(lambda: copy.assign(tf.add(self._key, [int(stream[0]) >> 33, 0])))
        return copy

    def add_update(self, update: tuple[keras.Variable, tf.Tensor]) -> None:
        variable, value = update
        self.get_current_value(variable).assign(value)

    def _initialize(self) -> None:
        """Keras leaves the variables that are made inside a scope without values."""
        with self._variables.creating():
            keras_api.initialize_variables()

    def _at_top(self, operation: Any) -> Any:
        """Runs `operation` ahead of any branch or loop that is being traced."""
        if tf.compat.v1.get_default_graph() is self._graph:
            return operation()
        with self._graph.as_default():
            return operation()


def is_metric(variable: keras.Variable) -> bool:
    """Whether a variable is a metric's. Reading one sums its copies, so only the first counts."""
    return bool(variable.synchronization == "on_read")


def is_replicated(variable: keras.Variable) -> bool:
    return not (is_metric(variable) or keras_api.is_seed_state(variable))
