"""Runs a command as the workers of a cluster on this machine."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import queue
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import IO

from tfdist.arguments import whole_number
from tfdist.launch.resources import Allotment, allot

MAX_WORKERS = 256
_SECONDS_TO_STOP = 5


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
        number = -self.returncode
        return f"worker {self.worker} was ended by signal {number} ({signal.strsignal(number)})"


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
    guard = None
    ended: queue.Queue[Failure] = queue.Queue()
    try:
        for allotment in allot(workers):
            processes.append(_start(command, allotment, environment or {}))
        guard = _guard(processes)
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
        if guard:
            guard.kill()
            guard.communicate()
        for reader in readers:
            reader.join(_SECONDS_TO_STOP)


def _start(
    command: Sequence[str], allotment: Allotment, environment: Mapping[str, str]
) -> subprocess.Popen[str]:
    process = subprocess.Popen(
        command,
        env={**allotment.environment, **environment},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="backslashreplace",
        start_new_session=True,
    )
    if hasattr(os, "sched_setaffinity"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(process.pid, allotment.cores)
    return process


def _guard(processes: Sequence[subprocess.Popen[str]]) -> subprocess.Popen[bytes]:
    """Starts a shell that kills the workers when its input closes, as it does if we are killed."""
    groups = [f"-{process.pid}" for process in processes]
    return subprocess.Popen(
        ["sh", "-c", 'read _; kill -s KILL -- "$@"', "tfdist-guard", *groups],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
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
