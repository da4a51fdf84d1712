"""What to say when a device runs out of memory."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from tfdist.training.blocks import Block
from tfdist.training.feeds.base import Cut


@contextlib.contextmanager
def explaining_lack_of_memory(block: Block, cut: Cut, group: int) -> Iterator[None]:
    try:
        yield
    except tf.errors.ResourceExhaustedError as error:
        rows = max(stop - start for start, stop in block.spans)
        half = max(rows // 2 // group, 1) * group
        if half >= rows:
            fix = "No fewer can be taken: use smaller inputs, mixed precision or a smaller model."
        elif cut.division == "every replica" or (cut.division == "whole" and cut.limit):
            fix = "This model cannot run in micro-batches, so halve its batch_size."
        else:
            fix = f"Pass micro_batch_size={half}, which keeps the batch size and the gradient."
        message = f"A device ran out of memory with {rows} rows at once. {fix}"
        raise tf.errors.ResourceExhaustedError(None, None, message) from error
