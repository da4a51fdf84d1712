"""Keeps what XLA compiles for a GPU on disk, for the other replicas and for the next run."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from tfdist.common.log import log
from tfdist.machine import environment, installation
from tfdist.machine.cache_folder import cache_folder

NAME_PREFIX = "tfdist_"  # Of tfdist's functions.
FILE_PREFIX = "xla_compile_cache__"

_VARIABLE, _FLAG = "TF_XLA_FLAGS", "--tf_xla_persistent_cache_directory"
_INHERITED = re.compile(rf' ?{_FLAG}="(?:[^"\\]|\\.)*/compiled/[0-9a-f]{{16}}"')
_FOR_A_GPU = "_GPU_JIT.pb"
_MOST_BYTES = 2 << 30
_SECONDS_TO_WRITE = 3600


def keep_on_disk(gpus: Sequence[str], in_time: bool) -> None:
    """Points XLA's persistent cache at a folder for `gpus`, which are the GPUs' model names.

    `in_time` is False once TensorFlow has listed its devices, which is when it reads its flags.
    """
    flags = _INHERITED.sub("", os.environ.get(_VARIABLE, "")).strip()
    if _FLAG in flags or flags[:2] not in ("", "--"):  # The user's choice, or a file of flags.
        return
    # XLA's own key covers the computation, but not what it was compiled with or for.
    setting = gpus[0], installation.versions(), os.environ.get("XLA_FLAGS"), flags
    digest = hashlib.sha256(repr(setting).encode()).hexdigest()[:16]
    folder = cache_folder().absolute() / "compiled" / digest
    if obstacle := _obstacle(gpus, in_time, folder):
        log.info("Compiled code is not kept for the next run: %s.", obstacle)
    else:
        quoted = re.sub(r'["\\]', r"\\\g<0>", folder.as_posix())
        flags += f' {_FLAG}="{quoted}"'
    environment.put(_VARIABLE, flags.strip())


def _obstacle(gpus: Sequence[str], in_time: bool, folder: Path) -> str | None:
    if not in_time:
        return "TensorFlow has listed its devices already. Get the strategy first"
    if len(set(gpus)) > 1:  # One would be handed the other's code.
        return "the GPUs are of several models. Choose one model with CUDA_VISIBLE_DEVICES"
    try:
        _prepare(folder)
    except OSError as error:
        return f"{error}. Set TFDIST_CACHE_DIR"
    return None


def own_folder() -> Path:
    """The folder for compiled code, which only this user can write to. It may raise `OSError`."""
    root = cache_folder().absolute() / "compiled"
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Whoever can write here can run code.
    if os.name == "posix" and root.stat().st_uid != os.getuid():
        raise OSError(f"{root} belongs to another user")
    root.chmod(0o700)
    return root


def _prepare(folder: Path) -> None:
    """Makes `folder` ready or raises, since XLA fails to compile where it cannot write."""
    root = own_folder()
    folder.mkdir(exist_ok=True)
    folder.touch()
    _tidy(root)
    if shutil.disk_usage(folder).free < _MOST_BYTES:
        raise OSError(f"{root} has less than {_MOST_BYTES >> 30} GiB free")


def _tidy(root: Path) -> None:
    """Deletes all cached code but the newest complete files of tfdist's own GPU functions.

    XLA also writes the program's other functions here, and code for the CPU. Those depend on
    settings that no key covers, such as op determinism or the number of threads.
    """
    own = []
    for path in root.glob(f"*/{FILE_PREFIX}*"):
        with contextlib.suppress(FileNotFoundError):  # Other workers tidy up too.
            facts = path.stat()
            if _is_worth_keeping(path, facts.st_size):
                own.append((facts.st_mtime, facts.st_size, path))
            elif path.suffix == ".pb" or time.time() - facts.st_mtime > _SECONDS_TO_WRITE:
                path.unlink()
    room = _MOST_BYTES
    for _, size, path in sorted(own, reverse=True):
        if (room := room - size) < 0:
            path.unlink(missing_ok=True)


def _is_worth_keeping(path: Path, size: int) -> bool:
    if not path.name.endswith(_FOR_A_GPU):
        return False
    with path.open("rb") as file:
        return NAME_PREFIX.encode() in file.read(256) and _is_whole(file, size)


def _is_whole(file: BinaryIO, size: int) -> bool:
    """Whether a cache file is complete: a power cut can shorten one, which then fails every run.

    XLA's error would not name the file. It is a protocol buffer of three fields, each a tag, a
    length and that many bytes.
    """
    end = 0
    for _ in range(3):
        file.seek(min(end, size))
        length = 0
        for place, byte in enumerate(file.read(11)[1:]):
            length |= (byte & 0x7F) << 7 * place
            if byte < 0x80:
                end += 2 + place + length
                break
        else:
            return False
    return end == size
