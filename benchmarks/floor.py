"""The least time that a training step could take on this machine's first device.

It counts only convolutions, matrix products and Adam's update, as if all else were free. Each takes
the longer of two times: its operations at a large product's rate, and its bytes at a large sum's.
"""

from __future__ import annotations

import argparse
import functools
import math
import timeit
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from benchmarks.workloads import PLAIN, Workload

_ADAMS_TRANSFERS = 7  # It reads a weight, its gradient and two moments, and writes three of them.


def measured_rates(dtype: str) -> tuple[float, float]:
    """Measures the device's operations a second, and its bytes a second."""

    def best(function: Callable[[], Any], number: int) -> float:
        def run() -> None:
            for _ in range(number):
                function()
            tf.test.experimental.sync_devices()

        return min(timeit.repeat(run, number=1, repeat=5)) / number

    side, length = (8192, 1 << 28) if tf.config.list_physical_devices("GPU") else (2048, 1 << 25)
    square = tf.random.normal([side, side], dtype=dtype)
    total, addend = tf.Variable(tf.ones([length])), tf.ones([length])
    add = functools.partial(total.assign_add, addend, read_value=False)
    return 2 * side**3 / best(lambda: square @ square, 3), 3 * 4 * length / best(add, 10)


def costs(workload: Workload) -> Iterator[tuple[int, int]]:
    """Yields the operations and bytes of each convolution and product, and of Adam's update."""
    model = workload.model(keras)
    weights = [each.value for each in model.trainable_weights]

    def gradients(x: tf.Tensor) -> Any:
        with tf.GradientTape() as tape:
            y = model(x, training=True)
        return tape.gradient(y, weights)

    spec = tf.TensorSpec([workload.batch_size, *model.input.shape[1:]], model.input.dtype)
    for operation in tf.function(gradients).get_concrete_function(spec).graph.get_operations():
        tensors = [
            each for each in (*operation.inputs, *operation.outputs) if each.dtype.is_floating
        ]
        count = _multiplications(operation, [each.shape for each in tensors])
        if count and operation.outputs[0].consumers():  # Nothing needs the input's gradient.
            yield 2 * count, sum(each.shape.num_elements() * each.dtype.size for each in tensors)
    yield 0, _ADAMS_TRANSFERS * 4 * sum(each.shape.num_elements() for each in weights)


def _multiplications(operation: tf.Operation, shapes: list[tf.TensorShape]) -> int:
    # Which of a convolution's three tensors are its kernel and its output.
    places = {"Conv2D": (1, 2), "Conv2DBackpropInput": (0, 1), "Conv2DBackpropFilter": (2, 1)}
    if operation.type in places:
        kernel, output = (shapes[place] for place in places[operation.type])
        return math.prod((*kernel[:-1], *output))
    if operation.type in ("MatMul", "BatchMatMulV2"):
        turned = operation.get_attr("transpose_a" if operation.type == "MatMul" else "adj_x")
        return math.prod((*shapes[2], shapes[0][-2 if turned else -1]))
    if operation.type == "Einsum":
        letters = filter(str.isalpha, operation.get_attr("equation").decode())
        return math.prod(dict(zip(letters, (n for s in shapes for n in s), strict=True)).values())
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=PLAIN, default=list(PLAIN))
    parser.add_argument("--precision", choices=["float32", "mixed_bfloat16"], default="float32")
    given = parser.parse_args()
    keras.mixed_precision.set_global_policy(given.precision)
    speed, bandwidth = measured_rates(given.precision.removeprefix("mixed_"))
    print(f"{speed / 1e9:,.0f} GFLOP/s and {bandwidth / 1e9:,.0f} GB/s")
    for name in given.models:
        parts = list(costs(PLAIN[name]))
        operations, size = map(sum, zip(*parts, strict=True))
        floor = sum(max(count / speed, moved / bandwidth) for count, moved in parts)
        print(f"{name:12} {operations / 1e9:9.3f} GFLOP {size / 1e6:8.1f} MB {floor * 1e3:8.3f} ms")
