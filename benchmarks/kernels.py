"""Times the GPU's kernels over an epoch, and says how much of a step they fill.

It borrows JAX's profiler, which sees the whole process, and works with more versions of CUDA than
TensorFlow's. Profiling slows the host, so the step is timed in another epoch.
"""

from __future__ import annotations

import argparse
import collections
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import tfdist
from benchmarks.clock import Clock
from benchmarks.keras_contender import KerasContender
from benchmarks.trial import Trial
from benchmarks.workloads import PRECISIONS, WORKLOADS
from tfdist.common.extras import require

_LISTED = 25
_KINDS = {
    "tfdist's kernels": "^(forward|backward|to_queries|to_keys)$",
    "cuDNN and cuBLAS": "xmma|cudnn|cutlass|wgrad|convolve|gemv|nvjet",
    "XLA's products": "gemm_fusion",
    "XLA's reductions": "reduce",
    "others": "",
}


def summary(profile: Any, steps: int) -> str:
    """Sums up the GPU's kernels in `profile`, for each step, by kind and for the costliest names.

    Copies from the host are left out: they bring the arrays, once for a whole run.
    """
    events = sorted(
        (event.start_ns, event.end_ns, event.name)
        for plane in profile.planes
        if "GPU" in plane.name
        for line in plane.lines
        for event in line.events
        if event.name != "MemcpyH2D"
    )
    busy = reached = 0.0
    kinds: dict[str, float] = collections.defaultdict(float)
    names: dict[str, list[float]] = collections.defaultdict(list)
    for start, end, name in events:
        names[name].append(end - start)
        busy, reached = busy + max(end - max(start, reached), 0), max(end, reached)
        kinds[next(kind for kind, marks in _KINDS.items() if re.search(marks, name))] += end - start
    parts = "".join(f"\n  {kinds[kind] / steps / 1e6:7.3f} ms {kind}" for kind in _KINDS)
    parts += "\nThe costliest, with their launches in a step:"
    for name, times in sorted(names.items(), key=lambda item: -sum(item[1]))[:_LISTED]:
        parts += f"\n  {sum(times) / steps / 1e6:7.3f} ms {len(times) / steps:7.1f} {name[:120]}"
    return f"{len(events) / steps:.0f} kernels fill {busy / steps / 1e6:.3f} ms of it{parts}"


def main(trial: Trial) -> None:
    contender, jax = KerasContender(trial), require("jax", "benchmarks")
    clock = Clock()
    contender.fit(3, clock.end_epoch)
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            contender.fit(1, lambda _: None)
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    print(f"{trial.workload}: a step takes {clock.seconds[-1] / contender.steps * 1e3:.3f} ms")
    print(summary(profile, contender.steps))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=WORKLOADS)
    parser.add_argument("--devices", type=int, default=1, help="virtual ones")
    parser.add_argument("--precision", choices=PRECISIONS, help="by default, the workload's own")
    parser.add_argument("--steps", type=int, help="in an epoch")
    given = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if given.devices > 1:
        tfdist.virtual_devices(given.devices)
    precision = given.precision or WORKLOADS[given.model].precision
    main(Trial("tfdist", given.model, "all-devices", precision, given.steps))
