"""Asks XLA whether it can compile a trace or its parts, without compiling anything."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from tfdist.engine.analysis.rows import RowFlow
from tfdist.engine.analysis.sizes import MANY
from tfdist.engine.analysis.under_xla import UNDER_XLA, beyond_xla
from tfdist.engine.compiler import replaying
from tfdist.engine.tracing import in_update
from tfdist.engine.variables import ReplicaVariables
from tfdist.internals import graphs, operations, tf_api
from tfdist.internals.error_texts import operation_refused_by_xla
from tfdist.internals.naming import content_name
from tfdist.machine import compiled_code, installation

_MANY_OPERATIONS = 2000  # From here on, XLA takes about a second to answer.


def xla_obstacle(
    function: Any, specs: Sequence[tf.TensorSpec], variables: ReplicaVariables
) -> str | None:
    """Why XLA cannot take a concrete function with arguments of these shapes, if so.

    That it can take a large one is noted on disk, so that a restart need not ask again.
    """
    with tf.device(variables.replicas.devices[0]):
        device = tf.identity(0.0).device
    note = None
    with contextlib.suppress(OSError, RuntimeError):  # No folder, or no home for one.
        is_large = len(function.graph.get_operations()) >= _MANY_OPERATIONS
        if is_large and (note := _note_for(function, specs, device)).exists():
            return None
    obstacle = _ask(function, specs, device)
    if note and not obstacle:
        with contextlib.suppress(OSError):
            note.touch()
    return obstacle


def _note_for(function: Any, specs: Sequence[tf.TensorSpec], device: str) -> Path:
    settings = [os.environ.get(name) for name in ("XLA_FLAGS", "TF_XLA_FLAGS")]
    machine = tf.DeviceSpec.from_string(device).device_type, installation.versions(), settings
    question = content_name(function), list(specs), tf_api.op_determinism_enabled(), machine
    digest = hashlib.sha256(repr(question).encode()).hexdigest()[:32]
    return compiled_code.own_folder() / f"accepted-{digest}"


def _ask(function: Any, specs: Sequence[tf.TensorSpec], device: str) -> str | None:
    compiled = tf.function(lambda *each: function(*each), jit_compile=True, autograph=False)
    try:
        with tf.device(device), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "device_name is being deprecated")
            # Without a device's name, TensorFlow finds it by drawing a random number.
            compiled.experimental_get_compiler_ir(*specs)("hlo_serialized", device)
    except (ValueError, tf.errors.OpError) as error:
        return f"XLA cannot compile {operation_refused_by_xla(error) or 'it'}"
    return None


def update_obstacle(trace: Any, variables: ReplicaVariables) -> str | None:
    """Why XLA cannot take the optimizers' updates in a trace, if so."""
    for is_update, run in itertools.groupby(replaying.working_operations(trace), in_update):
        if is_update:
            inputs = replaying.inputs_of(members := list(run))
            if beyond := beyond_xla(members, variables):
                return f"XLA cannot compile {beyond[0].type}"
            if not all(each.shape.is_fully_defined() for each in inputs):
                return "the shapes of its gradients are not known"
            update = replaying.as_function(members, inputs, [], replaying.captured_by(trace))
            if obstacle := xla_obstacle(update, replaying.specs_of(inputs), variables):
                return obstacle
    return None


def regions_obstacle(trace: Any, flow: RowFlow, variables: ReplicaVariables) -> str | None:
    """Why XLA cannot take the flagged operations of a trace, if so. All are asked for at once."""
    members = [
        each for each in replaying.working_operations(trace) if operations.flag(each, UNDER_XLA)
    ]
    inputs, own = replaying.inputs_of(members), set(members)
    used = {
        t.ref(): t
        for each in members
        for t in each.outputs
        if t.dtype != tf.resource and not own.issuperset(t.consumers())
    }
    sizes = [flow.form(each).sizes[MANY] for each in inputs]

    def regions(*tensors: tf.Tensor) -> list[tf.Tensor]:
        values = replaying.captured_by(trace)
        for original, tensor, size in zip(inputs, tensors, sizes, strict=True):
            # A shape from another region is a constant too, when that one is compiled.
            values[id(original)] = (
                tensor if size.value is None else tf.constant(size.value, tensor.dtype)
            )
        replaying.replay(members, values)
        return [values[id(each)] for each in (*used.values(), *trace.outputs) if id(each) in values]

    specs = [tf.TensorSpec(size.shape, t.dtype) for size, t in zip(sizes, inputs, strict=True)]
    try:
        function = graphs.traced(regions, specs)
    except ValueError:
        return "its shapes could not be worked out"
    return xla_obstacle(function, specs, variables)
