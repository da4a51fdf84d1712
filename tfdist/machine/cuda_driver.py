"""What the NVIDIA driver sees, whether or not TensorFlow can use it."""

from __future__ import annotations

import ctypes
import glob
import os
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

# Set for workers that take turns on one GPU, where NCCL does not run.
SHARED_GPU_VARIABLE = "TFDIST_SHARED_GPU"
SHARING = {SHARED_GPU_VARIABLE: "1", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}

_MAJOR, _MINOR, _MOST_SHARED_BYTES = 75, 76, 97  # The driver's numbers for these attributes.
_NEWEST_PTX = 87


class Architecture(NamedTuple):
    """What a kernel must be compiled for."""

    capability: int  # 90 stands for 9.0.
    shared_bytes: int  # That one block may use.
    ptx: int  # A version that the driver reads. CUDA 12.3 brought 8.3, and so on.


def gpu_memory() -> list[int]:
    """Returns the bytes of memory of each GPU that CUDA shows, without allocating any."""
    return [size for _, size, _ in _gpus()]


def gpu_models() -> list[str]:
    return [name for name, _, _ in _gpus()]


def gpu_architectures() -> list[Architecture]:
    return [architecture for _, _, architecture in _gpus()]


def _gpus() -> Iterator[tuple[str, int, Architecture]]:
    try:
        cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return
    count = ctypes.c_int()
    if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return
    version = _number(cuda.cuDriverGetVersion)
    ptx = min(80 + (version - 12000) // 10, _NEWEST_PTX)
    for ordinal in range(count.value):
        device = _number(cuda.cuDeviceGet, ordinal)
        size, name = ctypes.c_size_t(), ctypes.create_string_buffer(256)
        cuda.cuDeviceTotalMem_v2(ctypes.byref(size), device)
        cuda.cuDeviceGetName(name, len(name), device)
        major, minor, shared = (
            _number(cuda.cuDeviceGetAttribute, each, device)
            for each in (_MAJOR, _MINOR, _MOST_SHARED_BYTES)
        )
        yield name.value.decode(), size.value, Architecture(10 * major + minor, shared, ptx)


def _number(ask: Callable[..., int], *arguments: int) -> int:
    answer = ctypes.c_int()
    ask(ctypes.byref(answer), *arguments)
    return answer.value


def gpus_present() -> int:
    """How many GPUs the machine offers this process, even if their driver is broken."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1", "NoDevFiles"):
        return 0
    return len(gpu_memory()) or len(glob.glob("/dev/nvidia[0-9]*"))
