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

# Threads that have finished their share of one block go on with the next, and so do not idle.
_BLOCKS_AT_ONCE = 2
_GROWTH = 4

type Block = tuple[Steps, list[np.ndarray]]  # Steps, and their arrays of [step, row, ...].


def blocks(
    reader: Reader, runs: Callable[[], Iterable[Steps]], least: int, most: int
) -> Iterator[Block]:
    """Reads the steps that `runs` gives, in blocks that grow from `least` steps to `most`."""
    lookahead, spares = Lookahead(reader.source, (steps.rows for steps in runs())), Spares()

    def read(steps: Steps, _fetched: object = None) -> list[np.ndarray]:
        with reusing_memory(spares):
            return reader.read(steps.rows, steps.draws)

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
    threads = concurrent.futures.ThreadPoolExecutor(_BLOCKS_AT_ONCE, "tfdist-block")
    jobs = ((s, threads.submit(read, s, lookahead.advance(len(s))).result) for s in parts)
    try:
        begun = collections.deque(itertools.islice(jobs, _BLOCKS_AT_ONCE))
        while begun:
            block = finished(*begun.popleft())
            begun.extend(itertools.islice(jobs, 1))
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
