"""Collects predictions, and returns them in source order."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.training.blocks import Block
from tfdist.training.program import Program


class Predictions:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._pieces: list[list[np.ndarray]] = []
        self._source_rows: list[np.ndarray] = []

    def add(self, outputs: list[tf.Tensor], block: Block, first: int, last: int) -> Any:
        """Keeps the outputs of one call, and returns them as the model structures them."""
        self._pieces.append([output.numpy() for output in outputs])
        if block.source_rows is not None:
            self._source_rows.append(block.source_rows[first:last].ravel())
        return self._program.structured(outputs)

    def result(self) -> Any:
        joined = [_joined(pieces) for pieces in zip(*self._pieces, strict=True)]
        if self._source_rows:
            rows = np.concatenate(self._source_rows)
            if (np.diff(rows) < 0).any():  # Groups brought their scattered rows together.
                joined = [
                    each[np.argsort(rows)] if len(each) == len(rows) else each for each in joined
                ]
        return self._program.structured(joined)


def _joined(pieces: tuple[np.ndarray, ...]) -> Any:
    if len({piece.shape[1:] for piece in pieces}) == 1:
        return np.concatenate(pieces)
    # As in Keras, outputs whose lengths differ from batch to batch come back ragged.
    varying = [len(set(sizes)) > 1 for sizes in zip(*(p.shape[1:] for p in pieces), strict=True)]
    ragged_rank = len(varying) - varying[::-1].index(True)
    return tf.concat([tf.RaggedTensor.from_tensor(p, ragged_rank=ragged_rank) for p in pieces], 0)
