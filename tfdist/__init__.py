"""Keras on tf.distribute: one script, the same result on one device or many."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from tfdist.common.version import VERSION

if TYPE_CHECKING:
    from tfdist import callbacks, data, testing
    from tfdist.diagnostics.advising import advise
    from tfdist.platforms import is_chief, log_dir
    from tfdist.strategies import (
        get_strategy,
        mirrored,
        multi_worker,
        one_device,
        tpu,
        virtual_devices,
    )
    from tfdist.training import evaluate, explain, fit, predict
    from tfdist.training.attaching import attach
    from tfdist.training.batchwise import predict_batches
    from tfdist.training.exporting import export

__version__ = VERSION
__all__ = [
    "advise",
    "attach",
    "callbacks",
    "data",
    "evaluate",
    "explain",
    "export",
    "fit",
    "get_strategy",
    "is_chief",
    "log_dir",
    "mirrored",
    "multi_worker",
    "one_device",
    "predict",
    "predict_batches",
    "testing",
    "tpu",
    "virtual_devices",
]

_SUBPACKAGES = ("callbacks", "data", "testing")
_HOMES = {
    "advise": "diagnostics.advising",
    "attach": "training.attaching",
    "evaluate": "training",
    "explain": "training",
    "export": "training.exporting",
    "fit": "training",
    "is_chief": "platforms",
    "log_dir": "platforms",
    "predict": "training",
    "predict_batches": "training.batchwise",
}


def __getattr__(name: str) -> Any:
    # Names load on first use, because importing TensorFlow takes seconds.
    if name not in __all__:
        raise AttributeError(f"module 'tfdist' has no attribute {name!r}")
    if name in _SUBPACKAGES:
        return importlib.import_module(f"tfdist.{name}")
    home = _HOMES.get(name, "strategies")
    return getattr(importlib.import_module(f"tfdist.{home}"), name)


def __dir__() -> list[str]:
    return __all__
