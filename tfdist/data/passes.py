"""One pass of a dataset: its steps in blocks, which are read ahead of their turn."""

from __future__ import annotations

import collections
import concurrent.futures
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from tfdist.data.buffers import Spares, reusing_memory
from tfdist.data.lookahead import Lookahead
from tfdist.data.order import Steps
from tfdist.data.reader import Reader, UnreadableRowsError
from tfdist.machine.cores import CORES

# Whole blocks go to threads, as far as memory allows. Threads that share a block spend more time in
# Python, where only one of them can run.
_BYTES_IN_FLIGHT = 320 << 20
_GROWTH = 4

type Block = tuple[Steps, list[np.ndarray]]  # Steps, and their arrays of [step, row, ...].


def blocks(
    reader: Reader, runs: Callable[[], Iterable[Steps]], least: int, most: int, step_rows: int
) -> Iterator[Block]:
    """Reads the steps that `runs` gives, in blocks that grow from `least` steps to `most`."""
    lookahead, spares = Lookahead(reader.source, (steps.rows for steps in runs())), Spares()

    def read(steps: Steps, threads: int = CORES, _fetched: object = None) -> list[np.ndarray]:
        with reusing_memory(spares):
            return reader.read(steps.rows, steps.draws, threads)

    def finished(steps: Steps, result: Callable[[], list[np.ndarray]]) -> Block:
        while True:
            try:
                return steps, result()
            except UnreadableRowsError as error:
                reader.source.bad_files.add_all(error.failures)
                steps = next(steps.without(error.failures))
                result = functools.partial(read, steps)

    parts = _growing(runs(), least, most)
    if reader.source.in_memory:  # To hand a mere copy to a thread would cost more than it saves.
        yield from ((steps, read(steps)) for steps in parts)
        return
    block_bytes = max(most * step_rows * reader.source.row_bytes, 1)
    most_at_once = max(min(_BYTES_IN_FLIGHT // block_bytes, CORES), 2)
    threads = concurrent.futures.ThreadPoolExecutor(most_at_once, "tfdist-block")
    begun: collections.deque[tuple[Steps, Callable[[], list[np.ndarray]]]] = collections.deque()

    def fill(at_once: int) -> None:
        for steps in itertools.islice(parts, at_once - len(begun)):
            job = threads.submit(read, steps, -(-CORES // at_once), lookahead.advance(len(steps)))
            begun.append((steps, job.result))

    try:
        fill(at_once := 2)  # Few at first, since the first batch may be all that is wanted.
        while begun:
            block = finished(*begun.popleft())
            fill(at_once := min(2 * at_once, most_at_once))
            yield block
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def python_is_exiting() -> bool:
    """Tells by the only public sign of it: no pool of threads takes work any more."""
    try:
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            thread.submit(int)
    except RuntimeError:
        return True
    return False


def _growing(runs: Iterable[Steps], length: int, most: int) -> Iterator[Steps]:
    for steps in runs:
        while len(steps):
            yield steps[:length]
            steps, length = steps[length:], min(length * _GROWTH, most)
