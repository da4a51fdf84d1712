"""Runs a command as the workers of a cluster on this machine."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import functools
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import IO

from tfdist.arguments import whole_number
from tfdist.launch.resources import Allotment, allot

MAX_WORKERS = 256
_SECONDS_TO_STOP = 5
_PR_SET_PDEATHSIG = 1


@dataclasses.dataclass(frozen=True)
class Failure:
    worker: int
    returncode: int  # Negative for a signal.

    @property
    def exit_code(self) -> int:
        """As a shell would give it."""
        return self.returncode if self.returncode > 0 else 128 - self.returncode

    def __str__(self) -> str:
        if self.returncode > 0:
            return f"worker {self.worker} exited with code {self.returncode}"
        return f"worker {self.worker} was ended by signal {-self.returncode} ({signal.strsignal(-self.returncode)})"


def run_workers(
    command: Sequence[str],
    workers: int,
    show: Callable[[int, bool, str], None],
    *,
    environment: Mapping[str, str] | None = None,
    timeout: float | None = None,
) -> Failure | None:
    """Returns the first failure, if any. No process of any worker outlives the call.

    `show(worker, is_stderr, line)` gets each line that a worker prints.
    """
    if whole_number("workers", workers) > MAX_WORKERS:
        raise ValueError(
            f"workers={workers} is too many for one machine. Pass at most {MAX_WORKERS}."
        )
    deadline = None if timeout is None else time.monotonic() + timeout
    processes: list[subprocess.Popen[str]] = []
    readers = []
    ended: queue.Queue[Failure] = queue.Queue()
    try:
        # All start before any thread does, since a fork must not copy one that holds a lock.
        for allotment in allot(workers):
            processes.append(_start(command, allotment, environment or {}))
        for index, process in enumerate(processes):
            readers.append(
                _in_thread(_relay, process.stdout, functools.partial(show, index, False))
            )
            readers.append(_in_thread(_relay, process.stderr, functools.partial(show, index, True)))
            _in_thread(
                lambda index, process: ended.put(Failure(index, process.wait())), index, process
            )
        for _ in processes:
            try:
                outcome = ended.get(timeout=deadline and max(deadline - time.monotonic(), 0))
            except queue.Empty:
                raise TimeoutError(
                    f"The workers had not finished after timeout={timeout} s."
                ) from None
            if outcome.returncode:
                return outcome
        return None
    finally:
        _stop(processes)
        for reader in readers:
            reader.join(_SECONDS_TO_STOP)


def _start(
    command: Sequence[str], allotment: Allotment, environment: Mapping[str, str]
) -> subprocess.Popen[str]:
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None

    def prepare() -> None:
        if prctl:
            os.sched_setaffinity(0, allotment.cores)
            prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # In case the launcher itself is killed.

    return subprocess.Popen(
        command,
        env={**allotment.environment, **environment},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="backslashreplace",
        start_new_session=True,
        preexec_fn=prepare,
    )


def _relay(stream: IO[str], show: Callable[[str], None]) -> None:
    with stream:
        for line in stream:
            # A worker would block on a full pipe, so reading goes on when nobody listens.
            with contextlib.suppress(BrokenPipeError):
                show(line.rstrip("\n"))


def _in_thread(function: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _stop(processes: Sequence[subprocess.Popen[str]]) -> None:
    """Signals each worker's process group, which holds whatever it started."""

    def send(number: signal.Signals) -> None:
        for process in processes:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, number)

    try:
        send(signal.SIGTERM)
        deadline = time.monotonic() + _SECONDS_TO_STOP
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
    finally:
        send(signal.SIGKILL)
        for process in processes:
            process.wait()
