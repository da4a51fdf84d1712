"""Compiles the program that its argument describes, and prints the result as JSON.

It needs no GPU. It exits with a reason if the program does not fit the one that is described.
"""

import importlib
import json
import sys
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

_TYPES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "int32": "i32", "int64": "i64"}


def compiled(program: dict[str, Any], gpu: dict[str, int]) -> dict[str, Any]:
    module, _, name = program["name"].partition(".")
    function = getattr(importlib.import_module(f"{__package__}.{module}"), name)
    constants, arrays = dict(program["constants"]), [f"*{_TYPES[t]}" for t in program["dtypes"]]
    signature = dict(zip(function.arg_names, arrays + ["constexpr"] * len(constants), strict=True))
    aligned = {(place,): [["tt.divisibility", 16]] for place in range(len(arrays))}
    source = triton.compiler.ASTSource(function, signature, constants, aligned)
    for stages in range(program["stages"], 0, -1):  # Each loads further ahead, and takes room.
        options = {"num_warps": program["warps"], "num_stages": stages, "ptx_version": gpu["ptx"]}
        options["maxnreg"] = program["registers"]
        kernel = triton.compile(source, GPUTarget("cuda", gpu["capability"], 32), options)
        if (shared := kernel.metadata.shared) <= gpu["shared_bytes"]:
            return {"name": kernel.metadata.name, "ptx": kernel.asm["ptx"], "shared_bytes": shared}
    sys.exit("it needs more shared memory than this GPU has")


if __name__ == "__main__":
    json.dump(compiled(*json.loads(sys.argv[1])), sys.stdout)
