"""Traces Keras code once for all replicas, and decides whether XLA compiles it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tfdist import internals
from tfdist.log import log
from tfdist.training.variables import ReplicaVariables

# XLA's CPU convolutions take up to 2.7 times as long as TensorFlow's.
_SLOW_ON_CPU = ("Conv2D", "Conv3D", "DepthwiseConv2dNative")
# XLA pads results whose size depends on the data, and some later operations ignore the padding.
_DATA_DEPENDENT_SHAPES = ("Where", "Unique", "UniqueV2", "DynamicPartition")

Specs = tuple[tf.TensorSpec, ...]


class Compiler:
    """Makes functions that are all compiled with XLA, or all without."""

    def __init__(self, variables: ReplicaVariables, eager: bool) -> None:
        self.variables = variables
        self.inlined = eager
        self.xla = False
        self.traces: list[Any] = []

    def function(self, python_function: Callable[..., Any]) -> ReplicaFunction:
        return ReplicaFunction(self, python_function)

    @contextlib.contextmanager
    def inline(self) -> Iterator[None]:
        """Makes functions run as plain Python, in the graph that is being traced."""
        before, self.inlined = self.inlined, True
        try:
            yield
        finally:
            self.inlined = before

    def suits_xla(self, what: str, trial: Any, *arguments: Any) -> bool:
        """Whether to use XLA. `trial` is a concrete function that calls all the others.

        The choice never rests on a timing or on the number of replicas, because XLA draws other
        random numbers than plain TensorFlow does.
        """
        replicas = self.variables.replicas
        used = {kind for trace in self.traces for kind in operation_types(trace.graph)}
        if replicas.on_cpu and used.intersection(_SLOW_ON_CPU):
            return False
        captured = [tensor for trace in self.traces for tensor in trace.captured_inputs]
        if culprits := used.intersection(_DATA_DEPENDENT_SHAPES):
            reason = f"it has shapes that depend on the data ({', '.join(sorted(culprits))})"
        elif any(t.dtype == tf.resource and not self.variables.knows(t) for t in captured):
            reason = "it uses a table or a variable that is not Keras's"
        else:
            compiled = tf.function(lambda *each: trial(*each), jit_compile=True, autograph=False)
            try:
                with tf.device(replicas.devices[0]):
                    compiled.experimental_get_compiler_ir(*arguments)(stage="hlo_serialized")
            except (ValueError, tf.errors.OpError) as error:
                reason = f"XLA cannot compile it ({str(error).strip().splitlines()[0][:200]})"
            else:
                return True
        log.info("%s runs without XLA, which can be slower: %s.", what, reason)
        return False


class ReplicaFunction:
    """Runs `python_function(replica, *tensors)` on any replica, from one trace.

    The trace captures the first replica's variables, and a call swaps in those of its own.
    """

    def __init__(self, compiler: Compiler, python_function: Callable[..., Any]) -> None:
        self._compiler = compiler
        self._python_function = python_function
        self._plain: dict[Specs, Any] = {}
        self._with_xla: dict[Specs, Any] = {}

    def __call__(self, replica: int, *arguments: Any) -> Any:
        variables = self._compiler.variables
        device = variables.replicas.devices[replica]
        if self._compiler.inlined:
            with tf.device(device):
                return self._python_function(replica, *arguments)
        function = self._traced(arguments)
        captures = [variables.handle_on(replica, tensor) for tensor in function.captured_inputs]
        with tf.device(device):
            return internals.call_with_captures(function, tf.nest.flatten(arguments), captures)

    def _traced(self, arguments: tuple[Any, ...]) -> Any:
        specs = tuple(tf.TensorSpec(each.shape, each.dtype) for each in tf.nest.flatten(arguments))

        def trace(body: Callable[..., Any], **options: Any) -> Any:
            body.__name__ = self._python_function.__name__
            with tf.device(None):
                return tf.function(body, autograph=False, **options).get_concrete_function(*specs)

        if specs not in self._plain:
            layout = tf.nest.map_structure(lambda _: None, arguments)
            self._plain[specs] = trace(
                lambda *flat: self._python_function(0, *tf.nest.pack_sequence_as(layout, flat)),
                # Inlined, micro-batches would run side by side and all hold memory at once.
                experimental_attributes={"_noinline": True},
            )
            self._compiler.traces.append(self._plain[specs])
        plain = self._plain[specs]
        if not self._compiler.xla:
            return plain
        if specs not in self._with_xla:
            self._with_xla[specs] = trace(lambda *flat: plain(*flat), jit_compile=True)
        return self._with_xla[specs]


def operation_types(graph: tf.Graph) -> Iterator[str]:
    """The type of each operation in `graph` and in the functions that it calls."""
    definition = graph.as_graph_def()
    for nodes in (definition.node, *(f.node_def for f in definition.library.function)):
        yield from (node.op for node in nodes)
