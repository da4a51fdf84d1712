"""The CPU cores that this process may use, and threads to keep them busy."""

from __future__ import annotations

import collections
import concurrent.futures
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any


def usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


CORES = len(usable_cores())


def in_threads[T](function: Callable[[T], Any], items: Sequence[T], most: int = CORES) -> list[Any]:
    """Maps `function` over `items` in threads. The caller works too, which saves wake-ups."""
    results: list[Any] = [None] * len(items)
    waiting = collections.deque(enumerate(items))

    def work() -> None:
        try:
            while waiting:
                try:
                    place, item = waiting.popleft()
                except IndexError:
                    return
                results[place] = function(item)
        finally:
            waiting.clear()  # After an error, the others stop too.

    helpers = [_pool().submit(work) for _ in range(min(most, len(items)) - 1)]
    work()
    for helper in helpers:
        if not helper.cancel():
            helper.result()
    return results


@functools.cache
def _pool() -> concurrent.futures.ThreadPoolExecutor:
    return concurrent.futures.ThreadPoolExecutor(CORES, "tfdist-read")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # A child has none of the threads.
