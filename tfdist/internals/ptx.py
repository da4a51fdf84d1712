"""Runs a kernel in NVIDIA's assembly language, PTX, as part of what XLA compiles.

XLA has a custom call for that, which TensorFlow reaches through a module of StableHLO.
"""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf
from packaging.version import Version
from tensorflow.compiler.mlir.stablehlo import stablehlo
from tensorflow.compiler.tf2xla.python import xla

_TYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16", "int32": "i32", "int64": "i64"}


class Kernel(NamedTuple):
    """A compiled kernel, all of whose parameters are addresses."""

    name: str
    ptx: str
    shared_bytes: int


def is_supported() -> bool:
    return Version(tf.__version__).release >= (2, 22)


def launch(
    kernel: Kernel,
    blocks: int,
    threads: int,
    inputs: Sequence[tf.Tensor],
    like: Sequence[tf.Tensor],
) -> list[tf.Tensor]:
    """The kernel gets the inputs, and then outputs with the shapes and dtypes of `like`."""
    # Flat arrays leave XLA no choice of layout.
    flat = [tf.reshape(each, [-1]) for each in (*inputs, *like)]
    outputs = xla.call_module(
        flat,
        module=_module(kernel, blocks, threads, tuple(t.dtype.name for t in flat), len(inputs)),
        version=9,
        Tout=[each.dtype for each in like],
        Sout=[[None]] * len(like),
        platforms=["CUDA"],
        disabled_checks=[xla.call_module_disable_check_platform()],
    )
    pairs = zip(outputs, like, strict=True)
    return [tf.ensure_shape(tf.reshape(output, tf.shape(t)), t.shape) for output, t in pairs]


@functools.cache
def _module(kernel: Kernel, blocks: int, threads: int, dtypes: Sequence[str], read: int) -> bytes:
    """A module for arrays of any lengths. XLA fills those in when it compiles."""
    types, size = [f"tensor<?x{_TYPES[each]}>" for each in dtypes], "tensor<1xi32>"
    # Triton adds parameters for scratch space, which these kernels do not use.
    spare = len(re.findall(rf"\.param [^,]*{kernel.name}_param_\d+", kernel.ptx)) - len(types)
    settings = {
        **{"name": kernel.name, "kernel_type": "ptx", "kernel_data": kernel.ptx},
        **{"grid_x": blocks, "grid_y": 1, "grid_z": 1},
        **{"block_x": threads, "block_y": 1, "block_z": 1},
        "shared_mem_bytes": kernel.shared_bytes,
    }
    config = ", ".join(f"{name} = {json.dumps(value)}" for name, value in settings.items())
    written = range(read, len(types))
    lengths = "".join(
        f"""%n{at} = stablehlo.get_dimension_size %a{at}, dim = 0 : ({types[at]}) -> tensor<i32>
        %s{at} = stablehlo.reshape %n{at} : (tensor<i32>) -> {size}
        """
        for at in written
    )
    operands = [*(f"%a{at}" for at in range(read)), *(f"%s{at}" for at in written)]
    operands += ["%one"] * spare
    returned, count = ", ".join(types[read:]), len(written) + spare
    text = f"""module attributes {{jax.uses_shape_polymorphism = true}} {{
      func.func public @main({", ".join(f"%a{at}: {t}" for at, t in enumerate(types))})
          -> ({returned}) {{
        %one = stablehlo.constant dense<1> : {size}
        {lengths}
        %r:{count} = stablehlo.custom_call @"__gpu$xla.gpu.ptx"({", ".join(operands)}) {{
          backend_config = {json.dumps(f"{{{config}}}")},
          indices_of_shape_operands = dense<{[*range(read, read + count)]}> : tensor<{count}xi64>
        }} : ({", ".join(types[:read] + [size] * count)})
          -> ({", ".join(types[read:] + ["tensor<?xi32>"] * spare)})
        return {", ".join(f"%r#{at}" for at in range(len(written)))} : {returned}
      }}
    }}"""
    return bytes(stablehlo.serialize_portable_artifact_str(text, stablehlo.get_current_version()))
