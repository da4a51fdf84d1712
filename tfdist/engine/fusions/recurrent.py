"""Hands an LSTM or a GRU from cuDNN to one kernel for the whole sequence, which XLA can call."""

from __future__ import annotations

from collections.abc import Collection

import tensorflow as tf

from tfdist.engine.fusions.base import Match, row_wise_call, shared
from tfdist.engine.fusions.twin import Replacement
from tfdist.engine.kernels.building import NotFusedError
from tfdist.engine.kernels.recurrent import MOST_UNITS, Recurrence

_AS_KERAS_CALLS_IT = {
    "input_mode": b"linear_input",
    "direction": b"unidirectional",
    "dropout": 0,
    "num_proj": 0,
    "time_major": False,
}


class FusedRecurrence:
    """Replaces `CudnnRNNV3` and its gradient, which launch several kernels for each step."""

    work, anchor = "recurrence", "CudnnRNNV3"

    def match(self, anchor: tf.Operation, live: Collection[tf.Operation]) -> Match:
        kernel, kept = _kernel_for(anchor), object()
        x, h, c, parameters, lengths = anchor.inputs
        is_lstm = kernel.gates == 4  # A GRU's second state means nothing, so its first stands in.

        def forward(*given: tf.Tensor) -> list[tf.Tensor]:
            return row_wise_call(kernel.forward, given, like=[0] * 4)

        def backward(*given: tf.Tensor) -> list[tf.Tensor]:
            return row_wise_call(kernel.backward, given, like=[0] * 4)

        inputs = [x, h, c if is_lstm else h, parameters, lengths]
        outputs, last_h, last_c, reserved, _ = anchor.outputs
        results = [outputs, last_h, last_c if is_lstm else None, kept]
        replacements = [Replacement(inputs, results, forward)]
        for each in reserved.consumers():
            if each in live and each.type == "CudnnRNNBackpropV3":
                of_outputs, of_h, of_c = each.inputs[8:11]
                inputs = [x, h, parameters, lengths, outputs, kept, of_outputs, of_h]
                results = [*each.outputs]
                results[2] = results[2] if is_lstm else None
                inputs.append(of_c if is_lstm else of_h)
                replacements.append(Replacement(inputs, results, backward))
        return Match(replacements, kernel.programs()[: len(replacements)])


def _kernel_for(operation: tf.Operation) -> Recurrence:
    x, h = operation.inputs[:2]
    gates = {b"lstm": 4, b"gru": 3}.get(operation.get_attr("rnn_mode"))
    is_usual = all(operation.get_attr(name) == value for name, value in _AS_KERAS_CALLS_IT.items())
    known = x.shape.rank == h.shape.rank == 3 and None not in (x.shape[2], h.shape[2])
    if not (gates and is_usual and known and h.shape[1] == 1):
        raise NotFusedError("it calls cuDNN otherwise than Keras's layers do")
    if h.shape[2] > MOST_UNITS:
        raise NotFusedError(f"it has more than {MOST_UNITS} units")
    if x.dtype.size > (4 if tf.config.experimental.tensor_float_32_execution_enabled() else 2):
        raise NotFusedError("its kernel multiplies only as precisely as TensorFloat-32")
    return shared(Recurrence(gates, x.shape[2], h.shape[2]))
