"""What is kept with a model between calls, so that nothing is traced or compiled twice."""

from __future__ import annotations

import operator
from typing import Any

import keras
import tensorflow as tf

from tfdist.engine.analysis.facts import Devices, Mode, StepOptions
from tfdist.engine.loop.base import Loop
from tfdist.engine.loop.device_loop import DeviceLoop
from tfdist.engine.metrics import RunningMetrics
from tfdist.engine.plan import StepPlan
from tfdist.engine.preparing import PreparedStep
from tfdist.engine.tpu.loop import TpuLoop, check_for_tpu
from tfdist.engine.variables import ReplicaVariables
from tfdist.engine.weight_sharing import WeightSharing
from tfdist.feeds.blocks import Sample
from tfdist.internals import graphs, keras_api, optimizer_api, tf_api
from tfdist.strategies.replicas import Replicas
from tfdist.strategies.workers import Workers, workers_of

_ATTRIBUTE = "_tfdist_engine"


class ModelCache:
    """One compiled model's replicas, variables, metrics and loops."""

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        self.replicas = _replicas_of(model)
        self.variables = ReplicaVariables(model, self.replicas)
        self._compilation = _compilation(model)
        self.class_names: list[str] | None = None  # Those of the latest training data.
        self.hints_given: set[str] = set()
        self.single_batches: dict[Any, Any] = {}  # What `train_on_batch` and its like keep.
        self.loops: dict[Any, Loop] = {}
        self._surroundings: dict[Mode, tuple[object, ...]] = {}
        self._metrics: dict[tuple[int, ...], RunningMetrics] = {}
        self._sharings: dict[tuple[int, ...], WeightSharing] = {}

    @classmethod
    def of(cls, model: keras.Model) -> ModelCache:
        cache: ModelCache | None = vars(model).get(_ATTRIBUTE)
        if cache is None or not cache._is_for_this_compilation():
            # Held by the model, it goes when the model does. Keras neither tracks nor saves it.
            cache = vars(model)[_ATTRIBUTE] = cls(model)
        return cache

    @staticmethod
    def single_batches_of(model: Any) -> dict[Any, Any]:
        """Unlike `of`, this takes a model that has not been checked."""
        cache: ModelCache | None = getattr(model, "__dict__", {}).get(_ATTRIBUTE)
        return cache.single_batches if cache and cache._is_for_this_compilation() else {}

    def _is_for_this_compilation(self) -> bool:
        return all(map(operator.is_, self._compilation, _compilation(self.model)))

    def loop(self, options: StepOptions, sample: Sample) -> Loop:
        def key() -> Any:
            kinds = tf.nest.map_structure(
                lambda s: s and (s.dtype, s.shape.rank), sample.element_spec
            )
            flags = [
                (each.trainable, each.supports_jit) for each in keras_api.all_layers(self.model)
            ]
            return options, repr(kinds), *flags, *map(id, self.model.trainable_weights)

        if not self.is_current(options.mode):
            self._surroundings[options.mode] = _surroundings(self.model, options.mode)
            self.loops = {k: v for k, v in self.loops.items() if k[0].mode != options.mode}
        if key() not in self.loops:
            loop = self._new_loop(options, sample)
            loop.metrics = None if options.mode == "predict" else self.metrics()
            self.loops[key()] = loop  # That may have built the model, so the key is taken anew.
        return self.loops[key()]

    def is_current(self, mode: Mode) -> bool:
        """Whether Keras too would still use the trace that it had made for this mode."""
        before = *self._compilation, *self._surroundings.get(mode, (self,))
        now = *_compilation(self.model), *_surroundings(self.model, mode)
        return all(map(operator.is_, before, now))

    @graphs.tracing()
    def _new_loop(self, options: StepOptions, sample: Sample) -> Loop:
        replicas = self.replicas
        deterministic = tf_api.op_determinism_enabled()
        devices = Devices(
            replicas.count,
            replicas.on_cpu,
            replicas.in_lockstep,
            deterministic,
            len(replicas.devices) if replicas.reach_each_other else 1,
        )
        if devices.on_tpu:
            check_for_tpu(self.model, options.mode, sample.element_spec)
        prepared = PreparedStep(self.model, self.variables, devices, options, sample)
        return TpuLoop(prepared) if devices.on_tpu else DeviceLoop(prepared)

    @property
    def uses_xla(self) -> bool:
        return any(each.prepared.plan().xla.value for each in self.loops.values())

    def plan(self, mode: Mode) -> StepPlan:
        """That of the newest loop for this mode."""
        *_, newest = (each for key, each in self.loops.items() if key[0].mode == mode)
        return newest.prepared.plan()

    def sharing(self, variables: list[tf.Variable]) -> WeightSharing:
        key, shards = tuple(map(id, variables)), self.variables.shards
        if key not in self._sharings:
            self._sharings[key] = WeightSharing(self.replicas.workers, variables, shards)
        self._sharings[key].mark()
        return self._sharings[key]

    def metrics(self) -> RunningMetrics:
        key = tuple(map(id, self.model.metrics_variables))
        if key not in self._metrics:
            self._metrics[key] = RunningMetrics(self.model, self.variables)
        return self._metrics[key]


def _compilation(model: keras.Model) -> tuple[object, ...]:
    optimizer = getattr(model, "optimizer", None)
    rate = optimizer and optimizer_api.learning_rate_source(optimizer)
    return keras_api.loss_tracker(model), optimizer, rate, model.run_eagerly


def _surroundings(model: keras.Model, mode: Mode) -> tuple[object, ...]:
    """`make_train_function(force=True)` asks for a new trace, and a trace keeps its writer."""
    return getattr(model, f"{mode}_function"), keras_api.summary_writer()


def _replicas_of(model: keras.Model) -> Replicas:
    strategy = model.distribute_strategy
    if strategy is not tf.distribute.get_strategy():
        return Replicas(strategy, strategy.extended.worker_devices, workers_of(strategy))
    if model.weights:
        return Replicas(strategy, [keras_api.stored_variable(model.weights[0]).device], Workers())
    gpus = tf.config.list_logical_devices("GPU")
    return Replicas(strategy, [gpus[0].name if gpus else "/device:CPU:0"], Workers())
