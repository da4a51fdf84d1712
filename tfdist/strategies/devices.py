"""The devices of this process: finding, naming and splitting them."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from tfdist.arguments import whole_number
from tfdist.strategies import cuda_driver

# The rest is for CUDA's own context and libraries.
_SHARE_OF_GPU_MEMORY = 0.8


def virtual_devices(n: int) -> list[str]:
    """Splits the first GPU, or else the CPU, into `n` logical devices, and returns their names.

    Call it before anything uses TensorFlow's devices. Further GPUs are hidden. Logical devices run
    the same code as real ones, but they share one chip, so they add no speed.
    """
    n = whole_number("n", n)
    gpus = tf.config.get_visible_devices("GPU")
    physical = gpus[0] if gpus else tf.config.list_physical_devices("CPU")[0]
    if len(tf.config.get_logical_device_configuration(physical) or ()) != n:
        megabytes = None
        if gpus:
            total = cuda_driver.gpu_memory()[tf.config.list_physical_devices("GPU").index(physical)]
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
    return [f"/device:{physical.device_type}:{index}" for index in range(n)]


def best_devices() -> list[str]:
    """All GPUs, or else all CPU devices. Raises where there are GPUs that cannot be used."""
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
    return tf.DeviceSpec.from_string(name).device_type


def are_whole_gpus(devices: Sequence[str]) -> bool:
    """Whether each device is a GPU of its own, and not a logical part of one."""
    unsplit = len(_logical_devices("GPU")) == len(tf.config.get_visible_devices("GPU"))
    return unsplit and all(device_type(device) == "GPU" for device in devices)


def _logical_devices(kind: str) -> list[str]:
    specs = [tf.DeviceSpec.from_string(d.name) for d in tf.config.list_logical_devices(kind)]
    return sorted({f"/device:{kind}:{s.device_index}" for s in specs}, key=lambda n: (len(n), n))
