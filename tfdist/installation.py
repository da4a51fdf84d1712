"""What is installed on this machine, found without importing any of it."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import re
import shutil
import sys
from pathlib import Path

import tfdist

SHARED_MEMORY = "/dev/shm"

_PACKAGES = re.compile(
    r"tensorflow(-cpu|-tpu|-macos)?|tf-nightly|keras|numpy|libtpu"
    r"|nvidia-(cuda-runtime|cudnn|cublas|nccl)(-cu\d+)?"
)
_DRIVER = Path("/proc/driver/nvidia/version")


def versions() -> dict[str, str]:
    found = {"Python": platform.python_version(), "tfdist": tfdist.__version__}
    for package in importlib.metadata.distributions():
        name = str(package.name).lower().replace("_", "-")
        if _PACKAGES.fullmatch(name):
            found.setdefault(name, package.version)
    if _DRIVER.exists() and (number := re.search(r"\b\d{3,}\.[\d.]+", _DRIVER.read_text())):
        found["NVIDIA driver"] = number[0]
    return dict(sorted(found.items()))


def shared_memory_bytes() -> int | None:
    return shutil.disk_usage(SHARED_MEMORY).total if Path(SHARED_MEMORY).exists() else None


def python_path() -> str:
    """A `PYTHONPATH` with which a child imports what this process does."""
    return os.pathsep.join(map(os.path.abspath, sys.path))
