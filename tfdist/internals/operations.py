"""Reads, copies and evaluates single operations of a traced graph."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import attr_value_pb2
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import auto_control_deps_utils, function_def_to_graph, kernels
from tensorflow.python.ops import handle_data_util

from tfdist.internals.graphs import RETIRED

ROW_WISE_CALL = "a fused kernel"
_ROW_WISE = "_tfdist_row_wise"
_OF_ITS_GRAPH = ("_class", "_acd_function_control_output")
_ONLY_READ = ("LookupTableFindV2", "LookupTableSizeV2")  # TensorFlow does not register these.
_rebuilt: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def in_order(graph: tf.Graph) -> list[tf.Operation]:
    """The operations as they were traced, but each after its inputs.

    Differentiating a loop gives it inputs that were made after it.
    """
    placed: dict[tf.Operation, None] = {}
    for operation in graph.get_operations():
        if operation.op_def.is_stateful and RETIRED in operation.node_def.attr:
            continue
        waiting = [operation]
        while waiting:
            if missing := [t.op for t in waiting[-1].inputs if t.op not in placed]:
                waiting += missing
            else:
                placed[waiting.pop()] = None
    return list(placed)


def bodies_of(operation: tf.Operation) -> dict[str, Any]:
    """The graphs of the functions that a call, a branch or a loop runs, by attribute."""
    return {name: _graph_of(function) for name, function in _functions(operation)}


def within(operation: tf.Operation) -> Iterator[tf.Operation]:
    """`operation`, and all operations in the functions that it runs."""
    yield operation
    for body in bodies_of(operation).values():
        for each in in_order(body):
            yield from within(each)


def argument_names(operation: tf.Operation) -> list[str]:
    """The name of each input in the operation's definition, such as "shape"."""
    names = []
    for argument in operation.op_def.input_arg:
        count = operation.get_attr(argument.number_attr) if argument.number_attr else 1
        count = len(operation.get_attr(listed)) if (listed := argument.type_list_attr) else count
        names += [argument.name] * count
    return names


def resources_of(operation: tf.Operation) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
    """The handles that an operation only reads, and those that it may write."""
    handles = [each for each in operation.inputs if each.dtype == tf.resource]
    if not handles or operation.type in _ONLY_READ:
        return handles, []
    reads, writes = auto_control_deps_utils.get_read_write_resource_inputs(operation)
    return list(reads), list(writes)


@functools.cache
def has_xla_kernel(name: str) -> bool:
    """Whether XLA can compile operations of this type at all."""
    _register_xla_kernels()
    registered = kernels.get_registered_kernels_for_op(name).kernel
    return any(each.device_type.endswith("_JIT") for each in registered)


def set_flag(operation: tf.Operation, name: str, value: bool) -> None:
    """Notes something on an operation, which its copies keep."""
    operation._set_attr(name, attr_value_pb2.AttrValue(b=value))


def flag(operation: tf.Operation, name: str) -> bool | None:
    attributes = operation.node_def.attr
    return bool(attributes[name].b) if name in attributes else None


def mark_row_wise(call: tf.Operation, like: Sequence[int]) -> None:
    """Notes that a call keeps rows apart, and which input has each output's open lengths."""
    call._set_attr(_ROW_WISE, attr_value_pb2.AttrValue(list={"i": like}))


def row_wise_like(operation: tf.Operation) -> list[int]:
    """What `mark_row_wise` has noted, if anything."""
    if not operation.type.endswith("PartitionedCall"):
        return []
    return list(operation.node_def.attr[_ROW_WISE].list.i)


def kind(operation: tf.Operation) -> str:
    """An operation's type, or `ROW_WISE_CALL`."""
    return ROW_WISE_CALL if row_wise_like(operation) else str(operation.type)


def has_effect(operation: tf.Operation) -> bool:
    """Whether it must keep its place in the order, even if nothing uses its outputs."""
    return bool(operation.op_def.is_stateful) and not operation.type.startswith("CudnnRNN")


def copied(operation: tf.Operation, inputs: Sequence[tf.Tensor], **lists: Iterable[int]) -> Any:
    """Adds `operation` to the current graph, on other inputs. `lists` replace its attributes."""
    graph = tf.compat.v1.get_default_graph()
    for _, function in _functions(operation):
        graph._add_function_recursive(function)
    attributes = _attributes(operation)
    for name, values in lists.items():
        attributes[name] = attr_value_pb2.AttrValue(list={"i": values})
    with graph.device(operation.device or ""):
        dtypes = [each.dtype for each in operation.outputs]
        twin = graph._create_op_internal(
            operation.type, list(inputs), dtypes, name=operation.name, attrs=attributes
        )
    for original, output in zip(operation.outputs, twin.outputs, strict=True):
        take_description(output, original)
    return twin


def take_description(tensor: tf.Tensor, original: tf.Tensor) -> None:
    """Gives `tensor` the static shape of `original`, and what is known of a list's elements."""
    if not tensor.shape.is_fully_defined():
        tensor.set_shape(original.shape)
    if original.dtype in (tf.variant, tf.resource):
        handle_data_util.copy_handle_data(original, tensor)


def signature(operation: tf.Operation) -> bytes:
    """Equal for operations that compute the same from their inputs."""
    definition = operation.node_def
    definition.ClearField("name")
    definition.ClearField("input")
    return bytes(definition.SerializeToString(deterministic=True))


def output_shapes(
    operation: tf.Operation,
    inputs: Sequence[tuple[int, ...] | np.ndarray | None],
    scratch: tf.Graph,
) -> list[tf.TensorShape]:
    """Infers the outputs' shapes from each input's shape or value. It raises if they do not fit."""
    with scratch.as_default():
        stand_ins = []
        for given, original in zip(inputs, operation.inputs, strict=True):
            if isinstance(given, np.ndarray):
                stand_ins.append(tf.constant(given, original.dtype))
            else:
                stand_ins.append(tf.compat.v1.placeholder(original.dtype, given))
                if original.dtype == tf.resource:
                    handle_data_util.copy_handle_data(original, stand_ins[-1])
        dtypes = [each.dtype for each in operation.outputs]
        twin = scratch._create_op_internal(
            operation.type, stand_ins, dtypes, attrs=_attributes(operation)
        )
    return [each.shape for each in twin.outputs]


def evaluated(operation: tf.Operation, values: Sequence[Any]) -> list[np.ndarray]:
    """Runs a stateless operation on the host."""
    attributes = []
    for attribute in operation.op_def.attr:
        value = operation.get_attr(attribute.name)
        attributes += [attribute.name, getattr(value, "as_datatype_enum", value)]
    with context.eager_mode(), tf.device("CPU:0"):
        inputs = [tf.constant(v, t.dtype) for v, t in zip(values, operation.inputs, strict=True)]
        outputs = execute.quick_execute(
            operation.type, len(operation.outputs), inputs, tuple(attributes), context.context()
        )
        return [np.asarray(each.numpy()) for each in outputs]


@functools.cache
def _register_xla_kernels() -> None:
    """TensorFlow does that when it first translates a function. A run would store its code."""
    with tf.init_scope(), tf.device("CPU:0"), warnings.catch_warnings(action="ignore"):
        function = tf.function(lambda: tf.zeros([]), jit_compile=True, autograph=False)
        function.experimental_get_compiler_ir()("hlo_serialized", tf.identity(0.0).device)


def _graph_of(function: Any) -> Any:
    """Differentiating a function adds to the graph that it was traced in, which is then not its."""
    graph, known = function.graph, function.cached_definition.signature
    if (len(graph.inputs), len(graph.outputs)) != (len(known.input_arg), len(known.output_arg)):
        if function not in _rebuilt:
            with context.eager_mode():
                _rebuilt[function] = function_def_to_graph.function_def_to_graph(
                    function.cached_definition
                )
        return _rebuilt[function]
    return graph


def _attributes(operation: tf.Operation) -> dict[str, Any]:
    return {k: v for k, v in operation.node_def.attr.items() if k not in _OF_ITS_GRAPH}


def _functions(operation: tf.Operation) -> Iterator[tuple[str, Any]]:
    for attribute in operation.op_def.attr:
        if "func" in attribute.type:
            value = operation.node_def.attr[attribute.name]
            for index, each in enumerate([value.func] if value.func.name else value.list.func):
                name = f"{attribute.name}{index or ''}"
                yield name, operation.graph._get_function(each.name)
