"""The private parts of TensorFlow's devices, variables, seeds and files that tfdist needs."""

from __future__ import annotations

import contextlib
import copy
import itertools
import os
from collections.abc import Iterator

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.core.framework import tensor_pb2
from tensorflow.python.eager import context
from tensorflow.python.framework import (
    config,
    load_library,
)
from tensorflow.python.lib.io import _pywrap_file_io
from tensorflow.python.ops import resource_variable_ops


def file_content(path: str) -> bytes:
    """Reads a local or remote file. Unlike `open`, it lets go of Python's lock only once."""
    return bytes(_pywrap_file_io.ReadFileToString(os.fsencode(path)))


@contextlib.contextmanager
def outside_strategy() -> Iterator[None]:
    """Suspends any `strategy.scope()` that the caller is in."""
    graph = tf.compat.v1.get_default_graph()
    stacks = graph._distribution_strategy_stack, graph._variable_creator_stack
    graph._distribution_strategy_stack, graph._variable_creator_stack = [], []
    try:
        with tf.device(None):
            yield
    finally:
        graph._distribution_strategy_stack, graph._variable_creator_stack = stacks


def devices_are_listed() -> bool:
    return context.context()._physical_devices is not None


def devices_are_set_up() -> bool:
    return context.context()._context_handle is not None


def load_device_plugin(path: str) -> None:
    load_library.load_pluggable_device_library(path)
    context.context().reinitialize_physical_devices()


def forget_code_for_cpus() -> None:
    """Frees all that XLA has compiled for this process's CPU devices, none of which may be running.

    Each device keeps it in a resource, which is found by a hash of its C++ type.
    """
    kind = "N10tensorflow14DeviceCompilerIN3xla15LocalExecutableENS1_11LocalClientEEE"
    with outside_strategy():
        low_bits = int(tf.strings.to_hash_bucket(kind, 1 << 62))  # The op gives no more.
        for device, high_bits in itertools.product(tf.config.list_logical_devices("CPU"), range(4)):
            with tf.device(device.name):
                here = tf.identity(0.0).device
                handle = tensor_pb2.TensorProto(dtype=tf.resource.as_datatype_enum)
                handle.resource_handle_val.add(
                    device=here,
                    container=tf.DeviceSpec.from_string(here).job,
                    name="xla_device_compiler",
                    hash_code=high_bits << 62 | low_bits,
                )
                resource = tf.io.parse_tensor(handle.SerializeToString(), tf.resource)
                tf.raw_ops.DestroyResourceOp(resource=resource, ignore_lookup_error=True)


def op_determinism_enabled() -> bool:
    return bool(config.is_op_determinism_enabled())


def global_seed() -> int | None:
    """What `keras.utils.set_random_seed` was last given, if anything."""
    seed = context.global_seed()
    return None if seed is None else abs(int(seed))


def seeding_mark() -> object:
    """An object that each call of `keras.utils.set_random_seed` replaces."""
    return getattr(context.context(), "_rng", None)


def reentered(replica: tf.distribute.ReplicaContext) -> tf.distribute.ReplicaContext:
    """A twin to enter. Entered twice, the original would leave its tensor in `tf.summary`."""
    return copy.copy(replica)


def replica_view(variable: tf.Variable, replica: tf.distribute.ReplicaContext) -> tf.Variable:
    """A plain variable on that replica's copy, whose writes the strategy does not aggregate."""
    with reentered(replica):
        handle = variable.handle
    return resource_variable_ops.BaseResourceVariable(
        trainable=False,
        shape=variable.shape,
        dtype=variable.dtype,
        handle=handle,
        unique_id=variable._unique_id,  # By which an optimizer knows it.
    )


@contextlib.contextmanager
def watching_variables() -> Iterator[list[tf.Variable]]:
    """Yields a list that gets each variable which eager code reads or writes."""
    graph = tf.compat.v1.get_default_graph()
    seen: list[tf.Variable] = []
    graph.watch_variable = seen.append
    try:
        yield seen
    finally:
        del graph.watch_variable


def creation_number(variable: tf.Variable) -> int:
    """It is larger for a variable that was made later."""
    return int(variable._unique_id.rpartition("_")[2])


def behind_barrier(tensor: tf.Tensor) -> tf.Tensor:
    """The same tensor, but XLA merges nothing that makes it with anything that uses it."""
    return xla.optimization_barrier(tensor)[0]
