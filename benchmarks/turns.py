"""Runs trials in processes of their own, so that only one is being timed at any moment."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.clock import READY
from benchmarks.trial import RESULT_PREFIX, Trial
from tfdist.machine.cache_folder import FOLDER_VARIABLE

Record = dict[str, Any]  # A trial's settings, with its figures or a "failure".

_SIDE_BY_SIDE = {
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "TORCHINDUCTOR_COMPILE_THREADS": "4",  # Otherwise each trial starts a process for every core.
}
_CACHES = (FOLDER_VARIABLE, "TORCHINDUCTOR_CACHE_DIR")
_NO_MEMORY = re.compile(r"out.of.memory|resource.?exhausted|alloc_failed", re.IGNORECASE)


def records_of(trials: Sequence[Trial], timeout: float) -> Iterator[Record]:
    """Yields a record for each trial as it ends.

    A trial that waits for its turn has `timeout` seconds to get ready, and as many for its turn.
    If it finds too little memory beside the others, it runs again at the end, alone.
    """
    alone = [trial for trial in trials if not trial.waits_for_turn]
    with contextlib.ExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor(len(trials) or 1))
        early = [_Process(trial, timeout, stack) for trial in trials if trial.waits_for_turn]
        list(threads.map(lambda process: process.read_until(READY), early))
        for process in early:
            record = process.finish()
            if "failure" in record and process.lacked_memory():
                alone.append(dataclasses.replace(process.trial, waits_for_turn=False))
            else:
                yield record
    for trial in alone:
        with contextlib.ExitStack() as stack:
            yield _Process(trial, timeout, stack).finish()


def fault_in(result: dict[str, Any]) -> str | None:
    if result["updates"] != result["expected_updates"]:
        return f"{result['updates']} updates, not {result['expected_updates']}"
    first, *_, last = result["losses"]
    if not last < 0.97 * first:
        return f"did not learn: its loss went from {first:.3f} to {last:.3f}"
    return None


class _Process:
    """The child process that runs one trial."""

    def __init__(self, trial: Trial, timeout: float, stack: contextlib.ExitStack) -> None:
        self.trial, self._timeout, self._timed_out = trial, timeout, False
        command = [sys.executable, "-m", "benchmarks.trial", json.dumps(dataclasses.asdict(trial))]
        if trial.link:
            link = "--gigabits={} --milliseconds={}".format(*trial.link).split()
            command = [sys.executable, "-m", "benchmarks.hosts", *link, "--", *command]
        elif trial.setup == "two-workers" and trial.contender != "one-worker":
            command = [sys.executable, "-m", "tfdist", "launch", "--workers=2", "--", *command]
        # A first epoch starts with no compiled code, unless the environment names a cache.
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        caches = {name: os.path.join(folder, name) for name in _CACHES}
        self._errors = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))  # noqa: SIM115
        self._child = subprocess.Popen(
            command,
            env={**caches, **os.environ, **(_SIDE_BY_SIDE if trial.waits_for_turn else {})},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
        )
        stack.enter_context(self._child)
        stack.callback(self._child.kill)

    def read_until(self, marker: str) -> str | None:
        """Reads the child's output up to `marker`, and returns the rest of that line."""
        assert self._child.stdout
        watchdog = threading.Timer(self._timeout, self._give_up)
        watchdog.start()
        try:
            lines = (line.partition(marker) for line in self._child.stdout)
            return next((rest for _, found, rest in lines if found), None)
        finally:
            watchdog.cancel()

    def finish(self) -> Record:
        assert self._child.stdin
        self._child.stdin.close()  # Which tells it that its turn has come.
        found = self.read_until(RESULT_PREFIX)
        record, code = dataclasses.asdict(self.trial), self._child.wait()
        if self._timed_out:
            return {**record, "failure": f"no result in {self._timeout:g} s"}
        if code or not found:
            log = self._log()
            errors = [line.strip()[:160] for line in log.splitlines() if "Error" in line]
            failure = errors[-1] if errors else f"exit code {code}"
            return {**record, "failure": failure, "log": log[-4000:]}
        record |= json.loads(found)
        return {**record, "failure": fault} if (fault := fault_in(record)) else record

    def lacked_memory(self) -> bool:
        if self._timed_out or not self._child.returncode:
            return False
        # The kernel kills a process when the host's memory runs out.
        return self._child.returncode == -signal.SIGKILL or bool(_NO_MEMORY.search(self._log()))

    def _log(self) -> str:
        self._errors.seek(0)
        return self._errors.read()

    def _give_up(self) -> None:
        self._timed_out = True
        self._child.terminate()
