"""Times whole calls of `tfdist.fit` through each of its interfaces, against plain arrays."""

from __future__ import annotations

import argparse
import contextlib
import functools
import io
import itertools
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tfdist
from benchmarks import input_files
from benchmarks.workloads import PLAIN, Workload
from tfdist import callbacks


class Interfaces:
    """The ways to hand the same rows to `fit`. Each public method returns the arguments of one."""

    def __init__(self, workload: Workload, steps: int, folder: Path) -> None:
        self._x, self._y = workload.data(steps)
        self._size, self._steps, self._folder = workload.batch_size, steps, folder

    def arrays(self) -> dict[str, Any]:
        return {"x": self._x, "y": self._y, "batch_size": self._size}

    def progress_bar(self) -> dict[str, Any]:
        return {**self.arrays(), "verbose": 1}

    def callbacks(self) -> dict[str, Any]:
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        every_one = [
            callbacks.Warmup(self._size // 2, epochs=1),
            callbacks.EarlyStopping("loss", patience=1_000_000),
            callbacks.Checkpoint(folder / "checkpoints"),
            callbacks.ProgressPlot(folder / "progress.png"),
        ]
        return {**self.arrays(), "callbacks": every_one}

    def records(self) -> dict[str, Any]:
        return {"x": self._records}

    def jpegs(self) -> dict[str, Any]:
        """Reads JPEG files, which hold other pictures of the same shape as the rows."""
        folder = input_files.jpegs(self._folder, len(self._x), 375, 500)
        return {"x": tfdist.data.from_directory(folder, self._size, image_size=self._x.shape[1:3])}

    def dataset(self) -> dict[str, Any]:
        rows = tf.data.Dataset.from_tensor_slices((self._x, self._y)).shuffle(len(self._x))
        return {"x": rows.batch(self._size).prefetch(tf.data.AUTOTUNE)}

    def py_dataset(self) -> dict[str, Any]:
        members = {
            "__len__": lambda _: self._steps,
            "__getitem__": lambda _, step: self._batch(step),
        }
        return {"x": type("Batches", (keras.utils.PyDataset,), members)()}

    def generator(self) -> dict[str, Any]:
        def batches() -> Iterator[Any]:
            yield from map(self._batch, itertools.cycle(range(self._steps)))

        return {"x": batches(), "steps_per_epoch": self._steps}

    def _batch(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        rows = slice(step * self._size, (step + 1) * self._size)
        return self._x[rows], self._y[rows]

    @functools.cached_property
    def _records(self) -> tfdist.data.Pipeline:
        """The rows as a TFRecord pipeline. A record is a row's bytes, and then its label's."""
        x, y, path = self._x, self._y, str(self._folder / "rows.tfrecord")
        with tf.io.TFRecordWriter(path) as writer:
            for row, label in zip(x, y, strict=True):
                writer.write(row.tobytes() + label.tobytes())

        def decode(record: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            words = tf.io.decode_raw(record, tf.int32)
            row = tf.bitcast(tf.reshape(words[: x[0].size], x.shape[1:]), x.dtype)
            return row, tf.reshape(words[x[0].size :], y.shape[1:])

        return tfdist.data.from_tfrecords(path, self._size).map(decode)


CASES = [name for name in vars(Interfaces) if not name.startswith("_")]


def compare(name: str, cases: list[str], seconds: float, rounds: int, folder: Path) -> None:
    workload, strategy = PLAIN[name], tfdist.get_strategy()
    steps = workload.steps(on_gpu=bool(tf.config.list_physical_devices("GPU")))
    interfaces = Interfaces(workload, steps, folder)
    with strategy.scope():
        model = workload.compiled(keras)

    def fit(arguments: Callable[[], dict[str, Any]], epochs: int) -> float:
        options, before = {"verbose": 0, **arguments()}, int(model.optimizer.iterations.numpy())
        started = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()):
            tfdist.fit(model, epochs=epochs, **options)
        taken = time.perf_counter() - started
        if (updates := int(model.optimizer.iterations.numpy()) - before) != epochs * steps:
            raise RuntimeError(f"{arguments.__name__} made {updates} of {epochs * steps} updates.")
        return taken

    takes_photos = model.input.shape[3:] == (3,) and len(model.output.shape) == 2
    cases = [case for case in cases if case != "jpegs" or takes_photos]
    chosen = {case: getattr(interfaces, case) for case in ["arrays", *cases]}
    for arguments in chosen.values():
        fit(arguments, 1)  # It traces and compiles.
    epochs = max(round(3 * seconds / fit(interfaces.arrays, 3)), 1)
    taken = [[fit(arguments, epochs) for arguments in chosen.values()] for _ in range(rounds)]
    medians = list(map(statistics.median, zip(*taken, strict=True)))
    print(f"{name}, {epochs} epochs of {steps} steps")
    for case, median in zip(chosen, medians, strict=True):
        line = f"  {case:13} {median:6.2f} s   {median / medians[0] - 1:+5.0%}"
        if isinstance(source := chosen[case]()["x"], tfdist.data.Pipeline | tf.data.Dataset):
            line += f"   reading alone {epochs * _seconds_to_read(source):.2f} s"
        print(line, flush=True)


def _seconds_to_read(source: Any) -> float:
    dataset = source if isinstance(source, tf.data.Dataset) else source.dataset()
    drain = tf.function(lambda: dataset.reduce(0, lambda count, _: count + 1), autograph=False)
    return min(timeit.repeat(lambda: int(drain()), number=1, repeat=2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=PLAIN, default=["mlp", "cnn"])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--devices", type=int, default=1, help="virtual ones")
    parser.add_argument("--seconds", type=float, default=10, help="of a call on arrays")
    parser.add_argument("--rounds", type=int, default=3, help="of which the median counts")
    given = parser.parse_args()
    if given.devices > 1:
        tfdist.virtual_devices(given.devices)
    for each in given.models:
        with tempfile.TemporaryDirectory() as scratch:
            compare(each, given.cases, given.seconds, given.rounds, Path(scratch))
