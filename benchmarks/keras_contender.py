"""Runs a workload's Keras model: through tfdist, through Keras's own methods, or by a loop."""

from __future__ import annotations

import contextlib
import importlib
import os
from collections.abc import Callable
from typing import Any

import tfdist
from benchmarks.trial import Trial
from benchmarks.workloads import WORKLOADS, Workload
from tfdist.common.extras import require
from tfdist.launch.resources import allot


class KerasContender:
    """A `Contender` for Keras. It sets the back end, so it is made before Keras is imported."""

    def __init__(self, trial: Trial) -> None:
        self._name, self._workload = trial.contender, WORKLOADS[trial.workload]
        _set_environment(self._name)
        self._jax_device = (
            require("jax", "benchmarks").devices()[0] if self._name == "jax" else None
        )
        self._tf = importlib.import_module("tensorflow")
        self._strategy = _strategy(trial)  # As in a user's script, before any call of tf.config.
        if self._jax_device:
            self.on_gpu = bool(self._jax_device.platform == "gpu")
            # TensorFlow only reads data here, and would take the GPU's memory.
            self._tf.config.set_visible_devices([], "GPU")
        else:
            self.on_gpu = bool(self._tf.config.list_physical_devices("GPU"))
        self._keras = require("tf_keras" if self._name == "tf-keras" else "keras", "benchmarks")
        self._keras.mixed_precision.set_global_policy(trial.precision)
        self._keras.utils.set_random_seed(0)

        self.steps = trial.steps or self._workload.steps(self.on_gpu)
        self._data = _arguments(self._workload, self.steps, self._keras, self._tf)
        with self._strategy.scope() if self._strategy else contextlib.nullcontext():
            self._model = self._workload.compiled(self._keras, **trial.compile_options)
        self._library = tfdist if self._name in ("tfdist", "one-worker") else type(self._model)

    def fit(self, epochs: int, end_epoch: Callable[[Any], None]) -> None:
        if self._name == "loop":
            from benchmarks.hand_written import train

            arrays, size = (self._data["x"], self._data["y"]), self._workload.batch_size
            train(self._model, self._strategy, arrays, size, epochs, end_epoch)
            return
        callback = self._keras.callbacks.LambdaCallback
        callbacks = [callback(on_epoch_end=lambda _, logs: end_epoch(logs["loss"]))]
        if self._workload.watches_steps:
            callbacks.append(callback(on_train_batch_end=lambda _, logs: float(logs["loss"])))
        self._library.fit(self._model, **self._data, epochs=epochs, callbacks=callbacks, verbose=0)

    def call(self, task: str) -> None:
        data = {key: value for key, value in self._data.items() if (task, key) != ("predict", "y")}
        getattr(self._library, task)(self._model, **data, verbose=0)

    def updates(self) -> int:
        return int(self._model.optimizer.iterations.numpy())

    def peak_bytes(self) -> int:
        if self._jax_device:
            return int(self._jax_device.memory_stats()["peak_bytes_in_use"])
        config = self._tf.config
        gpus = range(len(config.list_logical_devices("GPU")))
        return sum(config.experimental.get_memory_info(f"GPU:{gpu}")["peak"] for gpu in gpus)

    def release_memory(self) -> None:
        """Does nothing: TensorFlow and JAX keep the memory that they have grown into."""


def _set_environment(contender: str) -> None:
    os.environ["KERAS_BACKEND"] = "jax" if contender == "jax" else "tensorflow"
    if contender == "auto-jit":
        os.environ["TF_XLA_FLAGS"] = "--tf_xla_auto_jit=2 --tf_xla_cpu_global_jit"
    if contender == "one-worker":
        share = allot(2)[0]
        os.environ.update({**share.environment, "TF_CONFIG": ""})
        os.sched_setaffinity(0, share.cores)


def _strategy(trial: Trial) -> Any:
    if trial.contender in ("tuned", "auto-jit", "jax"):
        return None
    if trial.bucket_megabytes:
        distribute = importlib.import_module("tensorflow").distribute
        packs = distribute.experimental.CommunicationOptions(int(trial.bucket_megabytes * 2**20))
        return distribute.MultiWorkerMirroredStrategy(communication_options=packs)
    if trial.setup == "two-devices":
        tfdist.virtual_devices(2)
    return tfdist.one_device() if trial.setup == "one-device" else tfdist.get_strategy()


def _arguments(workload: Workload, steps: int, keras: Any, tf: Any) -> dict[str, Any]:
    """Returns the arguments that hand the workload's data to `fit`."""
    data, size = workload.data(steps), workload.batch_size
    if workload.feed == "arrays":
        return {"x": data[0], "y": data[1], "batch_size": size}
    if workload.feed == "dataset":
        rows = tf.data.Dataset.from_tensor_slices(data).shuffle(steps * size)
        return {"x": rows.batch(size).prefetch(tf.data.AUTOTUNE)}

    class Batches(keras.utils.PyDataset):
        """The workload's list of batches."""

        def __len__(self) -> int:
            return steps

        def __getitem__(self, index: int) -> Any:
            return data[index]

    return {"x": Batches()}
