"""Runs a user's function on examples: as a graph if it is TensorFlow code, or else in Python."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdist.common.log import log
from tfdist.data import examples as bulk
from tfdist.data.bad_files import MisuseError
from tfdist.data.randomness import SeededScope, generators_used, global_random_state
from tfdist.internals import tf_api
from tfdist.internals.graphs import draws_statefully, operation_types
from tfdist.internals.stateless_draws import SeedCounter, drawing_from

_HOST = "CPU:0"
_LARGEST_BUFFER = 64 << 20  # A larger array that a function holds is its data.
_VIEWABLE = {tf.uint8, tf.uint16, tf.int16, tf.int32, tf.int64, tf.float16, tf.float32}
_RANDOM_FIX = (
    "Randomness belongs in `.augment(fn)`, and must come from the seed that fn is given: use "
    "np.random.default_rng(seed), or in TensorFlow code tf.random or Keras's random layers."
)


class _RandomnessError(MisuseError):
    """Raised where a function draws random numbers that do not follow the pipeline's seed."""


class _FrozenDrawError(_RandomnessError):
    """Raised where a graph would repeat, for all examples, a draw that was made in tracing it."""


@dataclasses.dataclass(frozen=True)
class UserFunction:
    """A function that the user gave to `map`, `augment` or `expand`, with its options."""

    method: str  # "map", "augment" or "expand".
    function: Callable[..., Any]
    batched: bool = False
    parallel: bool = True

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"{self.method} got {self.function!r}. Pass a function.")
        if self.method == "augment" and isinstance(self.function, keras.Layer):
            raise TypeError(
                "augment got a Keras layer, and cannot know which parts of an example it is for. "
                "Pass a function such as `lambda x, y, seed: (layer(x), y)`."
            )


class ExampleFunction:
    """A user's function, ready to run on examples once it has been tried on the one in `sample`.

    The function's meaning is what it does to NumPy values. A graph only makes that faster, unless
    the function takes nothing but tensors, or uses `tf.random`, which only a graph can seed.
    """

    def __init__(
        self, user: UserFunction, sample: Any, adapt: Callable[[Any], Any] = lambda result: result
    ) -> None:
        self._user, self._adapt, self._template = user, adapt, sample
        self._lock = contextlib.nullcontext() if user.parallel else threading.Lock()
        self._uses_tensorflow, self._uses_keras_random = True, False
        example = sample if user.batched else next(bulk.unstack(sample))
        self._invoke = _calling_convention(user, example)
        self._needs_graph = False
        self._exact: Any = None
        self._many: Any = None
        self.result: Any = None
        self._seed = np.zeros((1, 2), np.int32)
        self._returned: list[weakref.ref[np.ndarray]] | None = []  # While it is being tried.
        try:
            result = self._try_in_python(sample)
        except _RandomnessError:
            # KerasHub's layers draw from Python's generator, but in a graph from TensorFlow's.
            if not self._draws_in_a_graph(sample):
                raise
            self.result = self(sample, self._seed)
        except MisuseError:
            raise
        except Exception as in_python:
            try:
                self._trace(sample)
            except MisuseError:
                raise
            except Exception as in_graph:
                in_python.add_note(f"Given tensors in place of NumPy values: {in_graph!r:.1000}")
                raise in_python from None
            self.result = self(sample, self._seed)
        else:
            self.result = result
            if self._uses_tensorflow and not self._graph_agrees(sample):
                self._exact = self._many = None
                log.info("%s's fn cannot be traced, so it runs in Python.", user.method)
        self._kept = [array for each in self._returned or () if (array := each()) is not None]
        self._returned = None

    def take_turns_if_it_refills(self, others: Iterator[Any]) -> None:
        """Makes threads take turns if the function fills one array anew for each example.

        That shows when an array which it returned, and still holds, changes with `others`.
        """
        kept, self._kept = [a for a in self._kept if a.nbytes <= _LARGEST_BUFFER], []
        before = [array.tobytes() for array in kept]
        for number, examples in enumerate(others if kept and self._user.parallel else ()):
            self(examples, self._seed + number + 1)
            if before != [array.tobytes() for array in kept]:
                self._lock = threading.Lock()
                return

    def __call__(self, examples: Any, seeds: np.ndarray | None = None) -> Any:
        return bulk.each_leaf(_writable, self.to_copy(examples, seeds))

    def to_copy(self, examples: Any, seeds: np.ndarray | None = None) -> Any:
        """For a caller that copies the results anyway: they may be read-only views of tensors."""
        count = len(bulk.present(examples)[0])
        results = self._apply(examples, np.zeros((count, 2), np.int32) if seeds is None else seeds)
        if self._user.batched and any(c.shape[:1] != (count,) for c in bulk.present(results)):
            raise MisuseError("With batched=True, fn must return a row for each row it is given.")
        return results

    def _apply(self, examples: Any, seeds: np.ndarray) -> Any:
        columns = bulk.present(examples)
        if self._many is not None and _fit(
            [c[0] for c in columns if not bulk.is_ragged(c)], self._specs
        ):
            return _run(self._many, columns, seeds, _as_view)
        if self._user.batched:
            return _as_columns(self._in_python(examples, seeds[0]))
        run = self._in_python if self._exact is None else self._in_any_graph
        return bulk.stack(list(map(run, bulk.unstack(examples), seeds)))

    def _in_python(self, example: Any, seed: Any, function: Any = None) -> Any:
        function = function or self._user.function
        with self._lock:
            if not self._uses_tensorflow:
                return bulk.copied(self._adapt(self._invoke(function, example, seed)))
            with tf.device(_HOST), SeededScope(seed) as scope:
                returned = self._adapt(self._invoke(function, example, seed))
            result = bulk.copied(returned)
            if self._returned is not None:
                self._returned += map(weakref.ref, map(_owner, _arrays_in(returned)))
        self._uses_keras_random |= bool(scope.streams)
        if scope.streams and self._user.method != "augment":
            raise _RandomnessError(
                f"{self._user.method}'s fn uses Keras's randomness. {_RANDOM_FIX}"
            )
        return result

    def _try_in_python(self, sample: Any) -> Any:
        results = []

        def draws_globally() -> bool:
            before = global_random_state()
            copy = bulk.each_leaf(np.copy, sample)
            example = copy if self._user.batched else next(bulk.unstack(copy))
            results.append(self._in_python(example, self._seed[0]))
            return before != global_random_state()

        # The first call may set things up.
        if draws_globally() and draws_globally():
            raise _RandomnessError(
                f"{self._user.method}'s fn draws from the global generator of NumPy or Python, so "
                f"its results would depend on the shard. {_RANDOM_FIX}"
            )
        if results[0] is None:
            raise MisuseError(f"{self._user.method}'s fn returned None. Return the example.")
        returns_tensors = any(map(tf.is_tensor, tf.nest.flatten(results[0])))
        self._uses_tensorflow = returns_tensors or self._uses_keras_random
        if self._user.batched:
            return _as_columns(results[0])
        return bulk.stack(results[:1])

    def _draws_in_a_graph(self, sample: Any) -> bool:
        if self._user.method != "augment":
            return False
        try:
            self._trace(sample)
        except Exception:
            return False
        return self._needs_graph

    def _graph_agrees(self, sample: Any) -> bool:
        try:
            self._trace(sample)
            if self._needs_graph:  # In Python it drew other numbers.
                self.result = self(sample, self._seed)
                return True
            pairs = zip(
                bulk.present(self(sample, self._seed)), bulk.present(self.result), strict=True
            )
            agrees = all(_same(*pair) for pair in pairs)
        except _FrozenDrawError:
            return False
        except MisuseError:
            raise
        except Exception:
            return False
        # A tensor has a `str` too, so `"cat" in str(path)` would be traced, as a constant.
        has_text = any(spec.dtype == tf.string for spec in self._specs)
        return agrees and not (has_text and self._has_constant_output)

    def _trace(self, sample: Any) -> None:
        self._specs = [_spec(column[0]) for column in bulk.present(sample)]
        stacked = [tf.TensorSpec([None, *spec.shape], spec.dtype) for spec in self._specs]
        seeds = tf.TensorSpec([None, 2], tf.int32)
        self._exact = one = self._traced(stacked if self._user.batched else self._specs)
        if self._user.method == "augment" and draws_statefully(operation_types(one.graph)):
            self._needs_graph = True
            self._exact = one = self._traced(self._specs)
        if draws_statefully(operation_types(one.graph)):
            raise _RandomnessError(
                f"{self._user.method}'s fn uses TensorFlow's stateful random operations, so its "
                f"results would depend on the shard. {_RANDOM_FIX}"
            )
        outputs = bulk.present(one.structured_outputs)

        def many(columns: list[tf.Tensor], seeds: tf.Tensor) -> Any:
            if self._user.batched:
                return one(columns, seeds[0])
            results = tf.map_fn(
                lambda each: bulk.present(one(*each)),
                (columns, seeds),
                parallel_iterations=1,
                fn_output_signature=[tf.TensorSpec(t.shape, t.dtype) for t in outputs],
            )
            return bulk.restructure(one.structured_outputs, results)

        if self._user.batched or all(each.shape.is_fully_defined() for each in outputs):
            with tf.device(_HOST):
                self._many = tf.function(many, autograph=False).get_concrete_function(
                    stacked, seeds
                )

    def _traced(self, specs: list[tf.TensorSpec]) -> Any:
        batched = self._user.batched

        def trace(function: Callable[..., Any]) -> Any:
            def one(leaves: list[tf.Tensor], seed: tf.Tensor) -> Any:
                example = bulk.restructure(self._template, leaves)
                seeding = _seeding(seed) if self._needs_graph else contextlib.nullcontext()
                with generators_used() as generators, seeding:
                    result = _as_tensors(self._in_python(example, seed, function), batched)
                if generators:
                    raise _FrozenDrawError(
                        f"{self._user.method}'s fn runs only as a graph, which would repeat one "
                        f"draw of its {type(generators[0]).__name__} for ever. {_RANDOM_FIX}"
                    )
                tensors = bulk.present(tf.nest.flatten(result, expand_composites=True))
                self._has_constant_output = any(t.op.type == "Const" for t in tensors)
                if self.result is None:
                    return result
                # In a graph, and only there, Keras's layers turn a mask's ids into floats.
                pairs = zip(bulk.present(result), bulk.present(self.result), strict=True)
                return bulk.restructure(result, [_with_dtype_of(*pair) for pair in pairs])

            signature = specs, tf.TensorSpec([2], tf.int32)
            return tf.function(one, autograph=False).get_concrete_function(*signature)

        with tf.device(_HOST), tf_api.outside_strategy():
            try:
                return trace(self._user.function)
            except tf.errors.OperatorNotAllowedInGraphError:  # An `if` or a loop on a tensor.
                return trace(tf.function(self._user.function))

    @functools.cached_property
    def _for_any_shape(self) -> Any:
        with contextlib.suppress(Exception):
            return self._traced(
                [tf.TensorSpec([None] * s.shape.rank, s.dtype) for s in self._specs]
            )

    def _in_any_graph(self, example: Any, seed: np.ndarray) -> Any:
        leaves = bulk.present(example)
        graph = self._exact if _fit(leaves, self._specs) else self._for_any_shape
        if graph is None or not _fit(leaves, graph.structured_input_signature[0][0]):
            if self._needs_graph:
                raise MisuseError(
                    "augment's fn uses tf.random, which follows the seed only in a graph, and no "
                    "graph takes all of these examples. Use tf.random.stateless_* with the seed."
                )
            return bulk.each_leaf(_as_value, _as_tensors(self._in_python(example, seed)))
        return _run(graph, leaves, seed, _as_value)


def _calling_convention(user: UserFunction, example: Any) -> Callable[..., Any]:
    """Returns a caller for the user's function. It spreads a tuple over parameters if they fit."""
    seeded = user.method == "augment"
    try:
        signature = inspect.signature(user.function)
    except ValueError:  # A built-in.
        signature = inspect.signature(lambda *_: None)
    seed_parameter = signature.parameters.get("seed")
    by_name = seed_parameter is not None and seed_parameter.kind != seed_parameter.POSITIONAL_ONLY

    def invoke(spread: bool, function: Callable[..., Any], example: Any, seed: Any) -> Any:
        arguments = example if spread else (example,)
        if not seeded:
            return function(*arguments)
        return function(*arguments, seed=seed) if by_name else function(*arguments, seed)

    for spread in (True, False) if isinstance(example, tuple) else (False,):
        with contextlib.suppress(TypeError):
            invoke(spread, signature.bind, example, None)
            return functools.partial(invoke, spread)
    names = ["x", "y", "sample_weight"][: len(example) if isinstance(example, tuple) else 1]
    raise MisuseError(
        f"{user.method}'s fn takes {signature}, which does not fit this pipeline's examples. "
        f"Let it take ({', '.join(names + ['seed'] * seeded)})."
    )


def _arrays_in(result: Any) -> list[np.ndarray]:
    return [leaf for leaf in tf.nest.flatten(result) if isinstance(leaf, np.ndarray)]


def _owner(array: np.ndarray) -> np.ndarray:
    return _owner(array.base) if isinstance(array.base, np.ndarray) else array


def _run(graph: Any, leaves: list[Any], seed: Any, convert: Callable[[Any], Any]) -> Any:
    with tf.device(_HOST):
        result = graph(list(map(tf.constant, leaves)), tf.constant(seed))
    return bulk.each_leaf(convert, result)


def _seeding(seed: tf.Tensor) -> contextlib.AbstractContextManager[None]:
    counter = SeedCounter(seed)
    return drawing_from(lambda *_: counter)


def _as_tensors(result: Any, batched: bool = False) -> Any:
    if result is None:
        return None
    if isinstance(result, Mapping):
        return {key: _as_tensors(value, batched) for key, value in result.items()}
    if bulk.is_nested(result):
        return bulk.like(result, (_as_tensors(item, batched) for item in result))
    if batched and isinstance(result, tf.RaggedTensor) and result.ragged_rank == 1:
        return result  # Its rows are sequences.
    if isinstance(result, tf.RaggedTensor | tf.SparseTensor):
        raise MisuseError(f"fn returned a {type(result).__name__}. Return dense tensors.")
    traced = any(map(tf.is_tensor, tf.nest.flatten(result)))
    return tf.convert_to_tensor(result if traced else bulk.stack([result])[0])


def _with_dtype_of(tensor: tf.Tensor, column: np.ndarray) -> tf.Tensor:
    return tf.cast(tensor, column.dtype) if column.dtype.kind in "biu" else tensor


def _as_value(tensor: tf.Tensor) -> Any:
    return tensor.numpy()


def _as_view(value: Any) -> np.ndarray:
    is_plain = isinstance(value, tf.Tensor) and value.dtype in _VIEWABLE
    return _as_column(np.asarray(value) if is_plain else value)


def _writable(column: np.ndarray) -> np.ndarray:
    return column if column.flags.writeable else column.copy()


def _as_columns(result: Any) -> Any:
    """For a batched function's result, in which a list that holds no arrays has the rows."""
    if isinstance(result, Mapping):
        return {key: _as_columns(value) for key, value in result.items()}
    if bulk.is_nested(result):
        return bulk.like(result, map(_as_columns, result))
    if isinstance(result, list):
        return bulk.stack(result)
    return None if result is None else _as_column(result)


def _as_column(value: Any) -> np.ndarray:
    if isinstance(value, tf.RaggedTensor) and value.ragged_rank == 1:
        return bulk.ragged_column(value)
    return bulk.delivered(value.numpy() if tf.is_tensor(value) else np.asarray(value))


def _spec(value: Any) -> tf.TensorSpec:
    if isinstance(value, str | bytes):
        return tf.TensorSpec([], tf.string)
    return tf.TensorSpec(value.shape, value.dtype)


def _fit(values: list[Any], specs: list[tf.TensorSpec]) -> bool:
    return len(values) == len(specs) and all(
        spec.is_compatible_with(_spec(value)) for value, spec in zip(values, specs, strict=True)
    )


def _same(traced: np.ndarray, direct: np.ndarray) -> bool:
    traced, direct = (np.stack(list(c)) if bulk.is_ragged(c) else c for c in (traced, direct))
    if traced.shape != direct.shape:
        return False
    if direct.dtype == object:
        return bool(np.all(traced == tf.constant(direct).numpy()))
    return bool(np.allclose(traced, direct, rtol=1e-4, atol=1e-5, equal_nan=True))
