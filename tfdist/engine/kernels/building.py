"""Has Triton compile a program for this machine's GPUs, and keeps the result on disk."""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import functools
import hashlib
import importlib.metadata
import json
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import tensorflow as tf

from tfdist.internals import ptx
from tfdist.machine import child, compiled_code, cuda_driver

_PROGRAMS = f"{__package__}.programs"
_OLDEST_CAPABILITY = 80  # Ampere, the first with bfloat16 and TensorFloat-32.


class NotFusedError(Exception):
    """Some work keeps its plain form. The message completes "It is not fused, because"."""


@dataclasses.dataclass(frozen=True)
class Program:
    """One Triton function, with everything that it is compiled for."""

    name: str  # Its module in `programs`, and its own name.
    dtypes: tuple[str, ...]  # Of the arrays that it reads, and then of those that it writes.
    constants: tuple[tuple[str, object], ...]
    warps: int
    stages: int
    blocks: int
    registers: int | None = None  # The most for each thread.

    def launch(
        self, inputs: Sequence[tf.Tensor], shapes: Sequence[Sequence[tf.Tensor | int]]
    ) -> list[tf.Tensor]:
        """Runs it under XLA, and returns outputs of these shapes."""
        like = list(map(tf.zeros, shapes, self.dtypes[len(inputs) :]))
        return ptx.launch(_building(self).result(), self.blocks, self.warps * 32, inputs, like)


def start(programs: Sequence[Program]) -> None:
    """Has programs compiled in the background, side by side."""
    for each in programs:
        _building(each)


def obstacle(programs: Sequence[Program]) -> str | None:
    """Waits for programs to be compiled, and says why one cannot run here, if so."""
    try:
        for each in programs:
            _building(each).result()
    except NotFusedError as error:
        return str(error)
    return None


@functools.cache
def _building(program: Program) -> concurrent.futures.Future[ptx.Kernel]:
    thread = concurrent.futures.ThreadPoolExecutor(1)
    future = thread.submit(_built, program)
    thread.shutdown(wait=False)
    return future


def _built(program: Program) -> ptx.Kernel:
    request = json.dumps([dataclasses.asdict(program), _target()])
    digest = hashlib.sha256((request + _sources()).encode()).hexdigest()
    name = f"{digest[:32]}.json"
    with contextlib.suppress(OSError, ValueError):  # A file that is cut short is no JSON.
        return ptx.Kernel(**json.loads((compiled_code.own_folder() / name).read_text()))
    with tempfile.TemporaryDirectory() as scratch:
        # Line numbers would only lengthen the text that XLA carries around.
        settings = {"TRITON_DISABLE_LINE_INFO": "1", "TRITON_CACHE_DIR": scratch}
        done = child.start(
            subprocess.run, "-m", _PROGRAMS, request, env=settings, capture_output=True, text=True
        )
    if done.returncode:
        last = done.stderr.strip().rpartition("\n")[2]
        raise NotFusedError(f"Triton could not compile its kernel: {last}")
    found = json.loads(done.stdout)
    found["ptx"] = re.sub(r"\s*//.*", "", found["ptx"])
    with contextlib.suppress(OSError):
        (compiled_code.own_folder() / name).write_text(json.dumps(found))
    return ptx.Kernel(**found)


def _target() -> dict[str, int]:
    kinds = set(cuda_driver.gpu_architectures())
    if len(kinds) != 1 or min(kinds).capability < _OLDEST_CAPABILITY:
        raise NotFusedError("its kernel needs GPUs of one kind, of compute capability 8.0 or more")
    if not ptx.is_supported():
        raise NotFusedError(f"TensorFlow {tf.__version__} cannot run its kernel")
    return kinds.pop()._asdict()


@functools.cache
def _sources() -> str:
    try:
        version = importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        raise NotFusedError("its kernel needs Triton, which the extra `gpu` installs") from None
    files = sorted(Path(__file__).with_name("programs").glob("*.py"))
    return version + "".join(each.read_text() for each in files)
