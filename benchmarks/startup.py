"""Times short runs as whole processes: three epochs on digits, and the way to the first step."""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks.workloads import WORKLOADS
from tfdist.machine.cache_folder import FOLDER_VARIABLE

_ON_ARRAYS = [name for name, workload in WORKLOADS.items() if workload.feed == "arrays"]
_SET_UP = """
import sys, time, keras, tfdist
case, devices = sys.argv[1], int(sys.argv[2])
if devices > 1:
    tfdist.virtual_devices(devices)
strategy = tfdist.get_strategy()
"""
_DIGITS = """
from sklearn.datasets import load_digits
x, y = load_digits(return_X_y=True)
with strategy.scope():
    dense = keras.layers.Dense
    model = keras.Sequential([keras.Input([64]), dense(128, "relu"), dense(10, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
fit = tfdist.fit if case == "tfdist" else keras.Model.fit
history = fit(model, x / 16, y, batch_size=32, epochs=3, validation_split=0.2)
assert history.history["val_accuracy"][-1] > 0.7
"""
_FIRST_STEP = """
from benchmarks.workloads import WORKLOADS
workload = WORKLOADS[case]
keras.mixed_precision.set_global_policy(workload.precision)
x, y = workload.data(1)
with strategy.scope():
    model = workload.compiled(keras)
started = time.perf_counter()
tfdist.fit(model, x, y, batch_size=workload.batch_size, verbose=0)
print(time.perf_counter() - started)
"""


def _run(program: str, case: str, devices: int, cache: str) -> tuple[float, str]:
    started = time.perf_counter()
    process = subprocess.run(
        [sys.executable, "-c", _SET_UP + program, case, str(devices)],
        env={**os.environ, FOLDER_VARIABLE: cache},
        capture_output=True,
        text=True,
    )
    if process.returncode:
        raise RuntimeError(f"{case} failed on {devices} device(s):\n{process.stderr[-2000:]}")
    return time.perf_counter() - started, process.stdout


def digits(devices: int, rounds: int) -> None:
    def cold(contender: str) -> float:
        with tempfile.TemporaryDirectory() as cache:
            return _run(_DIGITS, contender, devices, cache)[0]

    pairs = [(cold("tfdist"), cold("stock")) for _ in range(rounds)]
    ours, stock = map(statistics.median, zip(*pairs, strict=True))
    print(f"digits, {devices} device(s): tfdist {ours:.1f} s, stock {stock:.1f} s", flush=True)


def first_step(model: str, devices: int) -> None:
    with tempfile.TemporaryDirectory() as cache:
        cold, again = (float(_run(_FIRST_STEP, model, devices, cache)[1]) for _ in range(2))
    print(f"{model}, {devices} device(s): {cold:.1f} s, and {again:.1f} s on a restart", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=["digits", *_ON_ARRAYS], default=["digits"])
    parser.add_argument("--devices", nargs="+", type=int, default=[1, 2], help="virtual ones")
    parser.add_argument("--rounds", type=int, default=3, help="on digits; the median counts")
    given = parser.parse_args()
    for case in given.cases:
        for count in given.devices:
            digits(count, given.rounds) if case == "digits" else first_step(case, count)
