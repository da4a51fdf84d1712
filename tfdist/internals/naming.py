"""Names compiled functions by what they compute, so that equal ones are compiled once.

XLA finds compiled code by a function's name, in memory and on disk. TensorFlow ends each name with
a counter of all tensors made so far, which differs from model to model and from run to run.
"""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from tfdist.internals import graphs
from tfdist.machine.compiled_code import NAME_PREFIX

# They hold counters or names, and XLA reads none of them.
_REMARKS = ("_gradient_op_type", "_class", "_user_specified_name", "_tfdist_under_xla")


def named_by_content(function: Any) -> graphs.FlatFunction:
    """A twin of a concrete function. It takes the arguments, and then the captured inputs."""
    return graphs.redefined(function, _rename)


def content_name(function: Any) -> str:
    """The name that `named_by_content` would give, without making the twin."""
    names: dict[str, str] = {}

    def name_of(original: Any) -> str:
        if (name := original.name.decode()) not in names:
            for child in original.children:
                name_of(child)
            _rename(definition := copy.deepcopy(original.cached_definition), names)
            names[name] = definition.signature.name
        return names[name]

    return name_of(function.inference_fn)


def _rename(definition: Any, new_names: Mapping[str, str]) -> None:
    """`new_names` are those of the functions that it calls."""
    for node in definition.node_def:
        for called in _functions_in(node):
            called.name = new_names[called.name]
    # XLA reads this setting when it compiles, and would not compile again after a change.
    rounding = tf.config.experimental.tensor_float_32_execution_enabled()
    digest = hashlib.sha256(repr([rounding, *_content(definition)]).encode()).hexdigest()
    definition.signature.name = NAME_PREFIX + digest[:32]


def _functions_in(node: Any) -> Iterator[Any]:
    for value in node.attr.values():
        if value.HasField("func"):
            yield value.func
        yield from value.list.func


def _content(definition: Any) -> Iterator[Any]:
    """All of a `FunctionDef`, with places instead of the names of its nodes."""
    signature, nodes = definition.signature, definition.node_def
    places = {each.name: place for place, each in enumerate([*signature.input_arg, *nodes])}

    def source(text: str) -> tuple[int, str]:
        name, _, output = text.partition(":")
        return places[name], output

    yield _attributes(definition.attr), signature.is_stateful
    for index, argument in enumerate(signature.input_arg):
        known = definition.arg_attr[index].attr if index in definition.arg_attr else {}
        yield argument.type, list(map(_bytes, argument.handle_data)), _attributes(known)
    for node in nodes:
        inputs = [source(each) for each in node.input if not each.startswith("^")]
        after = sorted(places[each[1:]] for each in node.input if each.startswith("^"))
        yield node.op, node.device, inputs, after, _attributes(node.attr)
    yield [(each.type, source(definition.ret[each.name])) for each in signature.output_arg]
    yield sorted(places[name] for name in definition.control_ret.values())


def _attributes(values: Mapping[str, Any]) -> list[tuple[str, bytes]]:
    return [(name, _bytes(values[name])) for name in sorted(values) if name not in _REMARKS]


def _bytes(message: Any) -> bytes:
    whole: bytes = message.SerializeToString(deterministic=True)
    return whole if len(whole) < 64 else hashlib.sha256(whole).digest()
