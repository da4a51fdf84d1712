"""What the recipes' command lines share."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from absl import app, flags

import tfdist

_VIRTUAL_DEVICES = flags.DEFINE_integer(
    "virtual_devices", None, "Splits one device into this many.", lower_bound=1
)
_SEED = flags.DEFINE_integer("seed", 0, "Seeds the weights, the order and dropout.", lower_bound=0)
_OUTPUT = flags.DEFINE_string("output", "runs", "The folder for pictures.")


def run(main: Callable[[], None]) -> None:
    def checked(arguments: list[str]) -> None:
        if arguments[1:]:
            raise app.UsageError(f"{arguments[1]!r} is not a flag. Write it as --name=value.")
        main()

    app.run(checked)


def seed() -> int:
    return int(_SEED.value)


def strategy(replicas: int) -> tf.distribute.Strategy:
    """Takes every GPU, or else `replicas` virtual CPUs. It also sets the seed."""
    if _VIRTUAL_DEVICES.value or not tf.config.list_physical_devices("GPU"):
        tfdist.virtual_devices(_VIRTUAL_DEVICES.value or replicas)
    chosen = tfdist.get_strategy()
    keras.utils.set_random_seed(seed())
    return chosen


def output(name: str = "") -> str:
    return os.path.join(os.path.expanduser(_OUTPUT.value), name).rstrip("/")


def write_picture(figure: Any, path: str) -> None:
    tf.io.gfile.makedirs(os.path.dirname(path) or ".")
    with tf.io.gfile.GFile(path, "wb") as file:
        figure.savefig(content := io.BytesIO(), format="png")
        file.write(content.getvalue())


@contextlib.contextmanager
def explaining_bad_input() -> Iterator[None]:
    """A message serves the user better than a stack."""
    try:
        yield
    except (FileNotFoundError, ModuleNotFoundError, ValueError) as error:
        raise SystemExit(str(error)) from error
