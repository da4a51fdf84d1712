"""What one call of `fit`, `evaluate` or `predict` sets up, and takes down again."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from tfdist.common.arguments import optional_whole_number
from tfdist.common.scaling import Adjustment
from tfdist.data.buffers import reusing_memory
from tfdist.engine import resources
from tfdist.engine.analysis.facts import Mode
from tfdist.engine.cache import ModelCache
from tfdist.engine.compiler import release
from tfdist.engine.compiler.ahead import compile_ahead
from tfdist.engine.variables import ReplicaVariables
from tfdist.engine.weight_sharing import WeightSharing
from tfdist.feeds import inputs
from tfdist.feeds.base import Blocks, Feed
from tfdist.internals import tf_api
from tfdist.machine import heartbeat
from tfdist.strategies.workers import Workers
from tfdist.training import agreement, events
from tfdist.training.checks import check_class_names, check_model, check_scope
from tfdist.training.epoch import EpochRunner
from tfdist.training.experience import Experience
from tfdist.training.pacing import Pacer

_NAMES = {"train": "fit", "test": "evaluate", "predict": "predict"}

_suspended: list[Workers] = []  # Of the calls that wait for the user's code.


class CallContext:
    """The model, feeds and workers of one call of `fit`, `evaluate` or `predict`."""

    def __init__(
        self,
        cache: ModelCache,
        mode: Mode,
        micro_batch_size: int | None,
        seed: int,
        cleanup: contextlib.ExitStack,
        surroundings: contextlib.ExitStack,
    ) -> None:
        self.replicas, self.workers = cache.replicas, cache.replicas.workers
        self._cache, self.mode, self._cleanup = cache, mode, cleanup
        self.model, self.micro_batch_size = cache.model, micro_batch_size
        self._surroundings = surroundings
        self.sharing: WeightSharing | None = None
        self._feeds: dict[inputs.Names, Feed] = {}
        self.seed: int = self.workers.meet(f"tfdist.{_NAMES[mode]}", seed)[0]

    def feed(self, data: tuple[Any, Any, Any], names: inputs.Names, **options: Any) -> Feed:
        data = inputs.for_inputs_of(self.model, data[0]), *data[1:]
        feed = self._feeds[names] = inputs.open_feed(data, self._cache.replicas, names, **options)
        self._cleanup.callback(feed.close)
        if names is inputs.TRAINING:
            self._cache.class_names = feed.class_names
        elif self.mode != "predict":
            check_class_names(self._cache.class_names, feed.class_names)
        return feed

    @property
    def variables(self) -> ReplicaVariables:
        return self._cache.variables

    def check_agreement(self, **arguments: Any) -> None:
        """Compares the model, each feed and `arguments` with those of the other workers."""
        if self.workers.count == 1:
            return
        facts = {name: repr(value) for name, value in arguments.items()}
        facts["micro_batch_size"] = repr(self.micro_batch_size)
        for names, feed in self._feeds.items():
            suffix = " for validation" if names is inputs.VALIDATION else ""
            facts.update({name + suffix: value for name, value in feed.facts().items()})
        facts.update(agreement.model_facts(self._cache.model, compiled=self.mode != "predict"))
        agreement.check_agreement(self.workers, _NAMES[self.mode], facts)
        for names, feed in self._feeds.items():
            what = "validation data" if names is inputs.VALIDATION else "data"
            agreement.check_rows(self.workers, what, feed)

    def runner(
        self,
        feed: Blocks,
        mode: Mode,
        adjustment: Adjustment | None = None,
        limit: int | None = None,
    ) -> EpochRunner:
        limit = self.micro_batch_size or limit
        return EpochRunner(self._cache, feed, mode, limit, self.seed, adjustment)

    def keep_in_step(self, callbacks: keras.callbacks.CallbackList, *pacers: Pacer) -> None:
        """Compares the workers' look-up tables, and makes `pacers` share what callbacks assign."""
        if self.workers.count == 1:
            return
        tables = {"the look-up tables": [pacer.runner.tables_checksum() for pacer in pacers]}
        agreement.check_agreement(self.workers, _NAMES[self.mode], tables)
        if self.workers.sum([events.may_assign(callbacks)])[0]:
            variables = [*resources.held_variables(self.model), *self.loose_variables(*pacers)]
            self.sharing = self._cache.sharing(variables)
            for pacer in pacers:
                pacer.sharing = self.sharing

    def loose_variables(self, *pacers: Pacer) -> list[tf.Variable]:
        """The variables that the steps use, and that the model does not hold."""
        used = [variable for pacer in pacers for variable in pacer.runner.used_variables()]
        return resources.loose_variables(self.model, self.variables, used)

    def compile_ahead(self, *pacers: Pacer) -> None:
        jobs = (job for pacer in pacers for job in pacer.runner.compilations(pacer.every_step))
        compile_ahead(jobs)

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Gives the thread back to the user's code as it was before the call, for a while."""
        self._surroundings.close()
        _suspended.append(self.workers)
        try:
            yield
        finally:
            _suspended.remove(self.workers)
            _surround(self._surroundings)
            _silence(self._surroundings, self.workers)

    def pacer(self, feed: Feed, callbacks: keras.callbacks.CallbackList) -> Pacer:
        """Checks and compiles all that `evaluate` or `predict` needs."""
        self.check_agreement()
        pacer = Pacer(self.runner(feed, self.mode), callbacks, self.workers)
        self.keep_in_step(callbacks, pacer)
        self.compile_ahead(pacer)
        return pacer

    def callbacks(
        self, callbacks: Any, verbose: Any, epochs: int, feed: Feed
    ) -> keras.callbacks.CallbackList:
        model, steps = self._cache.model, feed.steps_per_epoch
        return events.callback_list(
            model, callbacks, self.mode, verbose, epochs, steps, self.workers.is_chief
        )


@contextlib.contextmanager
def begin(
    model: keras.Model,
    mode: Mode,
    micro_batch_size: int | None,
    seed: int | None,
    is_repeated: bool = False,
) -> Iterator[CallContext]:
    """With `is_repeated`, a like call has passed the checks that take a look at every variable."""
    check_model(model, mode)
    micro_batch_size = optional_whole_number("micro_batch_size", micro_batch_size)
    caller = tf.distribute.get_strategy() if tf.distribute.has_strategy() else None
    surroundings = contextlib.ExitStack()
    with release.postponed(), surroundings, contextlib.ExitStack() as cleanup:
        _surround(surroundings)
        cleanup.enter_context(reusing_memory())
        if not is_repeated:
            check_scope(model, mode, caller)
        cache = ModelCache.of(model)
        workers = cache.replicas.workers
        if workers.count > 1 and workers in _suspended:
            raise RuntimeError(
                "An iterator from predict_batches is still open, and a cluster makes one call at "
                "a time. Finish the loop over it, or call its close(), first."
            )
        cleanup.enter_context(workers.in_a_call())
        if mode == "train":  # Code that was traced earlier would not ask for its variables.
            cleanup.callback(cache.variables.shards.make_whole)
            # A callback may have compiled the model again.
            cleanup.callback(lambda: ModelCache.of(model).variables.shards.make_whole())
        if workers.count > 1 and model.run_eagerly:
            raise ValueError("run_eagerly=True does not work on a cluster. Debug in one process.")
        _silence(surroundings, workers)
        seed = Experience.of(model).seed(seed, training=mode == "train")
        yield CallContext(cache, mode, micro_batch_size, seed, cleanup, surroundings)


def _surround(stack: contextlib.ExitStack) -> None:
    stack.enter_context(tf_api.outside_strategy())
    stack.enter_context(heartbeat.doing(heartbeat.Activity.OWN_WORK))


def _silence(stack: contextlib.ExitStack, workers: Workers) -> None:
    if not workers.is_chief and keras.config.is_interactive_logging_enabled():
        keras.config.disable_interactive_logging()
        stack.callback(keras.config.enable_interactive_logging)
