"""Times epochs, and lets a trial wait for its turn."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import Any

READY = "READY"


class Clock:
    """Records each epoch's time and loss. After the first epoch, it calls `pause`, untimed."""

    def __init__(self, pause: Callable[[], None] = lambda: None) -> None:
        self._pause = pause
        self.seconds: list[float] = []
        self.losses: list[float] = []
        self._last = time.perf_counter()

    def end_epoch(self, loss: Any) -> None:
        self.losses.append(float(loss))  # That waits for the device.
        self.seconds.append(time.perf_counter() - self._last)
        if len(self.seconds) == 1:
            self._pause()
        self._last = time.perf_counter()


def wait_for_turn() -> None:
    """Tells the parent process that this one is ready, and waits until it closes the input."""
    print(READY, flush=True)
    sys.stdin.read()
