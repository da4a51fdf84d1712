"""Reads and edits the graphs that TensorFlow traces."""

from __future__ import annotations

import contextlib
import copy
import gc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.framework import attr_value_pb2
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.framework import (
    random_seed,
)
from tensorflow.python.ops import control_flow_ops

type FlatFunction = Callable[[list[tf.Tensor]], Any]

# How the names of stateful random operations begin.
TF_RANDOM = ("Random", "TruncatedNormal", "Multinomial")
RETIRED = "_tfdist_retired"  # The attribute that `retire` sets.


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """A trace makes many objects and frees few, so collecting meanwhile only costs time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def operation_types(graph: tf.Graph) -> set[str]:
    """The types of the operations in `graph` and in the functions that it calls."""
    return {node.op for node in nodes_of(graph) if RETIRED not in node.attr}


def nodes_of(graph: tf.Graph) -> Iterator[tf.compat.v1.NodeDef]:
    """The definitions of the operations in `graph` and in the functions that it calls."""
    definition = graph.as_graph_def()
    yield from definition.node
    for function in definition.library.function:
        yield from function.node_def


def draws_statefully(operations: Iterable[str]) -> bool:
    """Whether any of these is `tf.random`'s, which keeps a state of its own."""
    return any(kind.startswith(TF_RANDOM) for kind in operations)


def captured_variables(function: Any) -> Iterator[tuple[tf.Tensor, tf.TensorSpec]]:
    """The handle of each variable that a concrete function has captured, and what it holds."""
    for handle in function.captured_inputs:
        data = getattr(handle, "_handle_data", None)
        if handle.dtype == tf.resource and data is not None and len(data.shape_and_type) == 1:
            (held,) = data.shape_and_type
            yield handle, tf.TensorSpec(tf.TensorShape(held.shape), held.dtype)


def traced(
    function: Callable[..., Any],
    specs: Sequence[tf.TensorSpec],
    inlined: bool = True,
    **options: Any,
) -> Any:
    """A concrete function, whose operations go to the device that it is called on.

    Where it is `inlined`, calls for several micro-batches run side by side and all hold memory.
    """
    options |= {} if inlined else {"experimental_attributes": {"_noinline": True}}
    with tf.device(None):
        return tf.function(function, autograph=False, **options).get_concrete_function(*specs)


@contextlib.contextmanager
def as_if_under_xla() -> Iterator[None]:
    """Traces loops in the form whose gradients XLA can take without knowing all shapes yet."""
    scope = control_flow_ops.XLAControlFlowContext()
    scope.Enter()
    try:
        yield
    finally:
        scope.Exit()


def flat(function: Any) -> FlatFunction:
    """Calls a concrete function with its arguments, and then any tensors as its captured inputs."""
    return lambda tensors: function._call_flat(tensors, [])


def bound(function: Any, call: FlatFunction | None = None) -> Callable[..., Any]:
    """Calls a concrete function, or its twin `call`, eagerly and without TensorFlow's checks."""
    call, captured = call or function.inference_fn.call_preflattened, function.captured_inputs
    return lambda *tensors: call([*tensors, *captured])


def redefined(
    function: Any, edit: Callable[[Any, Mapping[str, str]], None], newly_called: Sequence[Any] = ()
) -> FlatFunction:
    """Like `flat`, once `edit` has renamed a copy of each `FunctionDef` in it, the innermost first.

    `edit` also gets the new names so far. Functions that get one name must do the same.
    `newly_called` are the concrete functions to which it adds calls in the outermost.
    """
    runtime = context.context()
    twins: dict[str, Any] = {}

    def twin(original: Any, more: Sequence[Any] = ()) -> Any:
        if (name := original.name.decode()) not in twins:
            children = list(map(twin, [*original.children, *more]))
            definition = copy.deepcopy(original.cached_definition)
            edit(definition, {old: new.name.decode() for old, new in twins.items()})
            twins[name] = atomic_function.AtomicFunction(
                definition.signature.name,
                runtime,
                original.function_type,
                children,
                original.call_options,
                original.graph,
            )
            if not runtime.has_function(definition.signature.name):
                runtime.add_function_def(definition)
        return twins[name]

    whole = twin(function.inference_fn, [each.inference_fn for each in newly_called])
    call: FlatFunction = whole.call_preflattened
    return call


def call_instead(definition: Any, calls: Mapping[str, Any]) -> None:
    def source(text: str) -> str:
        name = text.partition(":")[0]
        return f"{name}:output:0" if name in calls else text

    for node in definition.node_def:
        node.input[:] = list(map(source, node.input))
        if called := calls.get(node.name):
            node.op = "PartitionedCall"
            node.attr.clear()
            node.attr["f"].func.name = called.name
            node.attr["Tin"].list.type.extend(t.dtype.as_datatype_enum for t in called.inputs)
            node.attr["Tout"].list.type.extend(t.dtype.as_datatype_enum for t in called.outputs)
            node.attr["_XlaMustCompile"].b = True
    definition.ret.update({name: source(text) for name, text in definition.ret.items()})


@contextlib.contextmanager
def replacing_outputs(replace: Callable[[tf.Operation], tf.Tensor | None]) -> Iterator[None]:
    """Code that this thread traces gets `replace(operation)`, if any, as an operation's output."""

    def callback(
        kind: str,
        inputs: Any,
        attributes: Any,
        outputs: Any,
        op_name: Any = None,
        graph: Any = None,
    ) -> Any:
        traced = graph is not None and len(outputs) == 1
        replacement = replace(outputs[0].op) if traced else None
        return list(outputs) if replacement is None else [replacement]  # As `tf.split` gives them.

    # A new list, since the threads of a strategy's replicas share one.
    thread = context.context()._thread_local_data
    earlier = thread.op_callbacks
    thread.op_callbacks = [callback, *earlier]
    try:
        yield
    finally:
        thread.op_callbacks = earlier


def automatic_seeds(graph: tf.Graph) -> int:
    """How many operations in `graph` took their seed from `tf.random.set_seed` alone."""
    return int(random_seed._graph_to_seed_dict.get(graph, 0))


def retire(operation: tf.Operation) -> None:
    """Marks a random operation whose output goes unused. It still runs, so it gets no work."""
    operation._set_attr(RETIRED, attr_value_pb2.AttrValue(b=True))
    if operation.op_def.input_arg[0].name == "shape":
        operation._update_input(0, tf.zeros_like(operation.inputs[0]))
