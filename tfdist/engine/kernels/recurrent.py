"""An LSTM or a GRU and its gradients on tensors: what surrounds `programs.recurrent`."""

from __future__ import annotations

import dataclasses

import tensorflow as tf

from tfdist.engine.kernels.building import Program

MOST_UNITS = 128
_BLOCKS, _KEPT = 256, 5


@dataclasses.dataclass(frozen=True)
class Recurrence:
    """One layer in one direction, with the arguments and results of cuDNN's, rows first.

    `parameters` has each gate's input weights, then its recurrent weights, then both biases.
    """

    gates: int  # 4 for an LSTM, and 3 for a GRU.
    features: int
    units: int

    def programs(self) -> tuple[Program, Program]:
        fixed = ("UNITS", self.units), ("GATES", self.gates)
        read = "float32", "float16", *["float32"] * 3, "int32", "int32"
        return (
            Program("recurrent.forward", (*read, *["float32"] * 4), fixed, 4, 1, _BLOCKS),
            Program("recurrent.backward", (*read, *["float32"] * 3), fixed, 4, 1, _BLOCKS),
        )

    def forward(
        self, x: tf.Tensor, h: tf.Tensor, c: tf.Tensor, parameters: tf.Tensor, lengths: tf.Tensor
    ) -> list[tf.Tensor]:
        """Returns the outputs, both last states, and what `backward` needs."""
        kernel, recurrent, bias, candidate_bias = self._parts(parameters)
        rows, steps, _ = tf.unstack(tf.shape(x), 3)
        projected = tf.matmul(tf.reshape(x, [-1, self.features]), kernel, transpose_b=True)
        inputs = [_wide(projected) + bias, tf.cast(recurrent, tf.float16), candidate_bias]
        inputs += [_wide(h), _wide(c), lengths, tf.stack([rows, steps])]
        state, outputs = [rows, 1, self.units], [rows, steps, self.units]
        shapes = outputs, state, state, [rows, steps, _KEPT * self.units]
        *results, kept = self.programs()[0].launch(inputs, shapes)
        return [*(tf.cast(each, x.dtype) for each in results), kept]

    def backward(
        self,
        x: tf.Tensor,
        h: tf.Tensor,
        parameters: tf.Tensor,
        lengths: tf.Tensor,
        outputs: tf.Tensor,
        kept: tf.Tensor,
        *gradients: tf.Tensor,
    ) -> list[tf.Tensor]:
        """From those of the outputs and last states, the gradients of x, h, c and `parameters`."""
        (kernel, recurrent, _, _), units = self._parts(parameters), self.units
        rows, steps, _ = tf.unstack(tf.shape(x), 3)
        inputs = [kept, tf.cast(tf.transpose(recurrent, [0, 2, 1]), tf.float16)]
        inputs += [*map(_wide, gradients), lengths, tf.stack([rows, steps])]
        shapes = [rows * steps, 4 * units], [rows, 1, units], [rows, 1, units]
        results = self.programs()[1].launch(inputs, shapes)
        of_gates, of_h, of_c = (tf.cast(each, x.dtype) for each in results)
        of_recurrent = of_projected = of_gates[:, : self.gates * units]
        if self.gates == 3:
            of_projected = tf.concat([of_gates[:, : 2 * units], of_gates[:, 3 * units :]], 1)
        earlier = tf.reshape(tf.concat([h, outputs[:, :-1]], 1), [-1, units])
        parts = (
            tf.matmul(of_projected, tf.reshape(x, [-1, self.features]), transpose_a=True),
            tf.matmul(of_recurrent, earlier, transpose_a=True),
            tf.reduce_sum(of_projected, 0),
            tf.reduce_sum(of_recurrent, 0),
        )
        of_x = tf.reshape(tf.matmul(of_projected, kernel), tf.shape(x))
        return [of_x, of_h, of_c, tf.concat([tf.reshape(each, [-1]) for each in parts], 0)]

    def _parts(self, parameters: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """Both kinds of weights, the bias, and the bias that a GRU's reset gate multiplies."""
        units, all_units = self.units, self.gates * self.units
        lengths = [all_units * self.features, all_units * units, all_units, all_units]
        kernel, recurrent, bias, later = tf.split(parameters, lengths)
        added = later if self.gates == 4 else tf.pad(later[: 2 * units], [[0, units]])
        return (
            tf.reshape(kernel, [all_units, self.features]),
            tf.reshape(recurrent, [self.gates, units, units]),
            _wide(bias) + _wide(added),
            _wide(later[-units:]),
        )


def _wide(tensor: tf.Tensor) -> tf.Tensor:
    return tf.cast(tensor, tf.float32)
