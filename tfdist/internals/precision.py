"""Makes a traced function compute in float64, whatever floats it was traced with."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from tfdist.internals import graphs

_NARROW = {each.as_datatype_enum for each in (tf.float16, tf.bfloat16, tf.float32)}
_WIDE = tf.float64.as_datatype_enum


def in_float64(function: Any) -> graphs.FlatFunction:
    """A twin of a concrete function, whose inputs and variables hold float64 for any float.

    Calling it fails if one of its operations has no such form.
    """
    return graphs.redefined(function, _widen)


def _widen(definition: Any, new_names: Mapping[str, str]) -> None:
    signature = definition.signature
    signature.name += "_float64"
    for argument in (*signature.input_arg, *signature.output_arg):
        argument.type = _wide(argument.type)
        argument.ClearField("experimental_full_type")
        for held in argument.handle_data:
            held.dtype = _wide(held.dtype)
    owners = [*definition.arg_attr.values()]
    for node in list(definition.node_def):
        node.ClearField("experimental_type")
        _narrow_inputs(definition, node)
        owners += [node] * (node.op != "Bitcast")
    for owner in owners:
        for value in owner.attr.values():
            match value.WhichOneof("value"):
                case "type":
                    value.type = _wide(value.type)
                case "tensor" if value.tensor.dtype in _NARROW:
                    wide = tf.make_ndarray(value.tensor).astype(np.float64)
                    value.tensor.CopyFrom(tf.make_tensor_proto(wide))
                case "func":
                    value.func.name = new_names[value.func.name]
                case "list":
                    value.list.type[:] = list(map(_wide, value.list.type))
                    for called in value.list.func:
                        called.name = new_names[called.name]


def _narrow_inputs(definition: Any, node: Any) -> None:
    """Rounds the inputs that an operation takes in one type only, as Keras's `argmax` needs."""
    known = op_def_registry.get(node.op)
    dtypes = [each.type for each in known.input_arg] if known else []
    for at, dtype in enumerate([node.attr["T"].type] if node.op == "Bitcast" else dtypes):
        if dtype in _NARROW:
            name = f"{node.name}/narrowed_{at}"
            cast = definition.node_def.add(name=name, op="Cast", input=[node.input[at]])
            cast.attr["SrcT"].type, cast.attr["DstT"].type = _WIDE, dtype
            node.input[at] = f"{name}:y:0"


def _wide(dtype: int) -> int:
    return int(_WIDE if dtype in _NARROW else dtype)
