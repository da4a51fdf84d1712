"""Some batches of the user's data, and what it cost to read them."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

from tfdist.data.builders.arrays import from_arrays
from tfdist.data.examples import each_leaf, present, restructure, size_in_bytes
from tfdist.data.pipeline import Pipeline
from tfdist.data.reader import Reader, UnreadableRowsError
from tfdist.feeds import inputs
from tfdist.feeds.streams import Stream, open_stream

_MOST_BYTES = 64 << 20
_MOST_BATCHES = 2048
_LEAST_BATCHES = 4


@dataclasses.dataclass(frozen=True)
class Sample:
    """Batches of the user's data for the trials, with the time that it took to read one."""

    batches: list[Any]
    batch_size: int
    group: int  # Rows that must stay together.
    steps_per_epoch: int | None
    # To read a batch. They are 0 for data in memory, whose small cost the trials have too.
    seconds: float
    cpu_seconds: float

    def as_input(self, batch_size: int, part: slice = slice(None)) -> Any:
        """Returns the batches as input for `fit`, which repeats them given `steps_per_epoch`."""
        batches = [self._cut(batch, batch_size) for batch in self.batches[part]]
        shapes = {tuple(array.shape[1:] for array in present(batch)) for batch in batches}
        if len(shapes) > 1:
            return itertools.cycle(batches)
        joined = each_leaf(lambda *arrays: np.concatenate(arrays), *batches)
        return from_arrays(joined, batch_size, groups=self.group, seed=0)

    def _cut(self, batch: Any, batch_size: int) -> Any:
        """Cuts `batch` down to `batch_size`, and a short batch in proportion.

        So epochs differ in nothing but their rows.
        """
        groups = len(present(batch)[0]) * batch_size // self.batch_size // self.group
        return first_rows(batch, max(groups, 1) * self.group)


def first_rows(batch: Any, rows: int) -> Any:
    return each_leaf(lambda array: array[:rows], batch)


def take_sample(data: Any, batch_size: int | None, seconds: float) -> Sample:
    if not inputs.is_batched(data):
        data = from_arrays(data, batch_size or inputs.DEFAULT_BATCH_SIZE, seed=0)
    elif batch_size is not None:
        raise ValueError(f"batch_size={batch_size} was given beside batches. Leave it out.")
    steps: int | None
    if isinstance(data, Pipeline):
        steps, group, in_memory = data.steps_per_epoch, data.order.run_length, data.source.in_memory
        pieces = _of_padded(data) if data.padding else _of_pipeline(data)
    elif isinstance(data, Iterator):
        raise TypeError(
            "data is a generator, which advise would use up. Pass a Pipeline, arrays, a "
            "tf.data.Dataset or a PyDataset."
        )
    else:
        stream = open_stream("data", data, most=_MOST_BATCHES)
        steps, group, in_memory, pieces = stream.length, 1, False, _of_stream(stream)

    with contextlib.closing(pieces):
        batches = next(pieces)  # The first may have opened files or filled a buffer.
        untimed, size = len(batches), sum(map(size_in_bytes, batches))
        began, cpu_began = time.perf_counter(), time.process_time()
        for piece in pieces:
            batches += piece
            size += sum(map(size_in_bytes, piece))
            late = time.perf_counter() - began > seconds and not in_memory
            enough = late or size > _MOST_BYTES or len(batches) >= _MOST_BATCHES
            if enough and len(batches) >= _LEAST_BATCHES:
                break
        times = np.array([time.perf_counter() - began, time.process_time() - cpu_began])
    times *= (not in_memory) / max(len(batches) - untimed, 1)
    rows = data.batch_size if isinstance(data, Pipeline) else len(present(batches[0])[0])
    return Sample(batches, rows, group, steps, *map(float, times))


def _of_pipeline(pipeline: Pipeline) -> Generator[list[Any], None, None]:
    """Yields a pipeline's batches several at a time, which keeps all cores busy as in `fit`."""
    reader, count = Reader(pipeline.source), 1
    most = max((16 << 20) // max(pipeline.batch_size * pipeline.source.row_bytes, 1), 1)
    for steps in pipeline.steps(0, 0, min(pipeline.steps_per_epoch, _MOST_BATCHES)):
        while len(steps):
            try:
                arrays = reader.read(steps[:count].rows, steps[:count].draws)
                yield [restructure(reader.element_spec, each) for each in zip(*arrays, strict=True)]
            except UnreadableRowsError as error:
                pipeline.source.bad_files.add_all(error.failures)  # Raises past the user's limit.
            steps, count = steps[count:], min(count * 2, most, 8)


def _of_padded(pipeline: Pipeline) -> Generator[list[Any], None, None]:
    yield from ([batch] for batch in pipeline.dataset().take(_MOST_BATCHES).as_numpy_iterator())


def _of_stream(stream: Stream) -> Generator[list[Any], None, None]:
    batches = stream.read(_MOST_BATCHES)
    yield list(itertools.islice(batches, len(stream.first)))
    yield from ([batch] for batch in batches)
