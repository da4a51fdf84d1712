"""Runs a function on a cluster of real processes."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle

from tfdist.launch.local import run_workers
from tfdist.machine import child


def run_on_cluster[T](
    function: Callable[..., T],
    *arguments: Any,
    workers: int = 2,
    devices_per_worker: int = 1,
    timeout: float = 600,
) -> list[T]:
    """Calls `function(*arguments)` in each of several new processes, which form a cluster.

    Args:
        function: What each worker runs. It may be a closure. Inside it, `tfdist.get_strategy()`
            gives the cluster's strategy.
        *arguments: Passed to `function`.
        workers: How many processes to start.
        devices_per_worker: How many virtual devices each of them has.
        timeout: The most seconds that they may take.

    Returns:
        What `function` returned on each worker, the chief's first.

    Raises:
        RuntimeError: A worker failed. The message has its last lines and its stack.
        TimeoutError: They were not done in `timeout` seconds.
    """

    def show(worker: int, is_stderr: bool, line: str) -> None:
        (sys.stderr if is_stderr else sys.stdout).write(f"[worker {worker}] {line}\n")

    with tempfile.TemporaryDirectory(prefix="tfdist-") as folder:
        Path(folder, "call").write_bytes(cloudpickle.dumps((function, arguments)))
        failure = run_workers(
            [sys.executable, "-m", "tfdist.testing.worker", folder, str(devices_per_worker)],
            workers,
            show,
            environment=child.import_path(),
            timeout=timeout,
        )
        if failure:
            raise RuntimeError(f"On the cluster, {failure}")
        return [cloudpickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(workers)]
