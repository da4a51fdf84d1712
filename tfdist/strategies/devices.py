"""The devices of this process: finding, naming and splitting them."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence

import tensorflow as tf

from tfdist.common.arguments import whole_number
from tfdist.internals import tf_api
from tfdist.internals.versions import require_tensorflow_backend
from tfdist.machine import compiled_code, cuda_driver, environment
from tfdist.platforms.cluster import part_of

# The rest is for CUDA's own context and libraries.
_SHARE_OF_GPU_MEMORY = 0.8
_CUBLASLT_FLAG = "xla_gpu_enable_cublaslt"


def virtual_devices(n: int) -> list[str]:
    """Splits the first GPU, or else the CPU, into `n` logical devices, and returns their names.

    Call it before anything uses TensorFlow's devices. Further GPUs are hidden. Logical devices run
    the same code as real ones, but they share one chip, so they add no speed.

    Args:
        n: How many devices to make.
    """
    n = whole_number("n", n)
    gpus = visible("GPU")
    physical = gpus[0] if gpus else tf.config.list_physical_devices("CPU")[0]
    if len(tf.config.get_logical_device_configuration(physical) or ()) != n:
        megabytes = None
        if gpus:
            total = cuda_driver.gpu_memory()[visible_gpu_numbers()[0]]
            megabytes = int(total * _SHARE_OF_GPU_MEMORY / n) >> 20
        try:
            tf.config.set_logical_device_configuration(
                physical, [tf.config.LogicalDeviceConfiguration(megabytes)] * n
            )
            tf.config.set_visible_devices(gpus[:1], "GPU")
        except RuntimeError as error:
            raise RuntimeError(
                f"virtual_devices(n={n}) came too late: TensorFlow has already set up its devices. "
                "Call it first, before any tensor, model or strategy is made. "
                "In a notebook, restart the kernel."
            ) from error
    prepare_split_gpus()
    return [f"/device:{physical.device_type}:{index}" for index in range(n)]


def prepare_split_gpus() -> None:
    """Keeps XLA from cuBLASLt if a GPU is split into logical devices.

    Those share one cache of cuBLASLt's plans but are tuned apart, so one can be handed a plan that
    does not fit its buffers, and crash. XLA reads its flags when the devices are set up.
    """
    flags = os.environ.get("XLA_FLAGS", "")
    split = len(_logical_devices("GPU")) > len(visible("GPU"))
    if split and _CUBLASLT_FLAG not in flags:
        environment.put("XLA_FLAGS", f"{flags} --{_CUBLASLT_FLAG}=false".strip())


def take_share_of_gpus(index: int, parts: int) -> None:
    """Keeps this worker's part of the GPUs that several see. If too few, workers share one."""
    gpus = visible("GPU")
    if parts == 1 or not gpus:
        return
    tf.config.set_visible_devices(part_of(gpus, index, parts), "GPU")
    if len(gpus) < parts:
        for name, value in cuda_driver.SHARING.items():
            environment.put(name, value)


def best_devices() -> list[str]:
    """Returns all GPUs, or else all CPU devices. Raises where there are unusable GPUs."""
    require_tensorflow_backend()
    _keep_compiled_code()
    if not tf.config.list_physical_devices("GPU") and (count := cuda_driver.gpus_present()):
        raise RuntimeError(
            f"This machine has {count} GPU(s), but TensorFlow can use none. Check that nvidia-smi "
            "runs, and install the CUDA libraries: pip install 'tensorflow[and-cuda]'. "
            "To train on the CPU on purpose, set CUDA_VISIBLE_DEVICES=-1 or call "
            "tfdist.one_device('cpu')."
        )
    return _logical_devices("GPU") or _logical_devices("CPU")


def named_device(argument: str, name: object) -> str:
    """The full name of an existing device, from any usual spelling: "gpu", "/GPU:1", and so on."""
    known = _logical_devices("GPU") + _logical_devices("CPU")
    spelling = str(getattr(name, "name", name)).upper().rpartition("DEVICE:")[2].strip("/")
    full_name = f"/device:{spelling}" if ":" in spelling else f"/device:{spelling}:0"
    if full_name not in known:
        raise ValueError(
            f"{argument} names {name!r}, which does not exist. Choose from {', '.join(known)}."
        )
    return full_name


def device_type(name: str) -> str:
    return str(tf.DeviceSpec.from_string(name).device_type)


def are_whole_gpus(devices: Sequence[str]) -> bool:
    return have_whole_gpus() and all(device_type(device) == "GPU" for device in devices)


def have_whole_gpus() -> bool:
    """Whether this process has GPUs to itself, none of them split into logical parts."""
    gpus = visible("GPU")
    shared = cuda_driver.SHARED_GPU_VARIABLE in os.environ
    return bool(gpus) and len(_logical_devices("GPU")) == len(gpus) and not shared


def visible_gpu_numbers() -> list[int]:
    """Returns the visible GPUs' numbers, as a process that has hidden none counts them."""
    return [tf.config.list_physical_devices("GPU").index(gpu) for gpu in visible("GPU")]


def show_only_gpus(numbers: Sequence[int]) -> None:
    """Hides all GPUs but `numbers`, which count the GPUs that are visible so far."""
    gpus = visible("GPU")
    tf.config.set_visible_devices([gpus[number] for number in numbers], "GPU")


def memory_of_a_gpu() -> int:
    """Returns the bytes of memory of the smallest GPU, or of one logical part of it."""
    whole = min(cuda_driver.gpu_memory(), default=0)
    return whole * len(visible("GPU")) // max(len(_logical_devices("GPU")), 1)


@functools.cache
def _keep_compiled_code() -> None:
    if gpus := cuda_driver.gpu_models():
        compiled_code.keep_on_disk(gpus, in_time=not tf_api.devices_are_listed())


def visible(kind: str) -> list[tf.config.PhysicalDevice]:
    _keep_compiled_code()
    return list(tf.config.get_visible_devices(kind))


def _logical_devices(kind: str) -> list[str]:
    # Listing them would set them up, after which a cluster can no longer be joined.
    physical = visible(kind)
    count = sum(len(tf.config.get_logical_device_configuration(d) or [d]) for d in physical)
    return [f"/device:{kind}:{index}" for index in range(count)]
