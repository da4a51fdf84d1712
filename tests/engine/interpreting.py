"""Runs tfdist's Triton programs on the CPU, in Triton's interpreter, in a process of their own."""

import importlib
import os
import pickle
import subprocess
import sys
import threading

import numpy as np


class Interpreter:
    """Stands in for `Program.launch`."""

    def __init__(self):
        self._lock = threading.Lock()
        self.child = subprocess.Popen(
            [sys.executable, "-m", __name__],
            env={**os.environ, "TRITON_INTERPRET": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def launch(self, program, inputs, shapes):
        import tensorflow as tf

        like = list(map(tf.zeros, shapes, program.dtypes[len(inputs) :]))
        assert tuple(each.dtype.name for each in (*inputs, *like)) == program.dtypes

        def run(*arrays):
            with self._lock:
                pickle.dump((program.name, program.constants, arrays, len(like)), self.child.stdin)
                self.child.stdin.flush()
                return pickle.load(self.child.stdout)

        outputs = tf.numpy_function(run, [*inputs, *like], [t.dtype for t in like], stateful=False)
        return [tf.ensure_shape(a, b.shape) for a, b in zip(outputs, like, strict=True)]


def _serve():
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    def address(array):
        kind = tl.pointer_type(getattr(tl, array.dtype.name))
        return tl.tensor(TensorHandle(np.array([array.ctypes.data], np.uint64), kind), kind)

    while sys.stdin.buffer.peek():
        name, constants, arrays, written = pickle.load(sys.stdin.buffer)
        arrays = [np.array(each, order="C") for each in arrays]
        for each in arrays[-written:]:
            each.fill(np.nan)  # Whatever the program fails to write must show.
        module, _, function = name.partition(".")
        programs = importlib.import_module(f"tfdist.engine.kernels.programs.{module}")
        with np.errstate(over="ignore"):
            getattr(programs, function)[(2,)](*map(address, arrays), **dict(constants))
        pickle.dump(arrays[-written:], sys.stdout.buffer)
        sys.stdout.flush()


if __name__ == "__main__":
    _serve()
