"""Drives one mode's loop through an epoch, and tells the callbacks."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from tfdist.arguments import optional_whole_number
from tfdist.seeds import mix
from tfdist.training.adjustment import Adjustment, AdjustsOptimizer
from tfdist.training.blocks import Block, read_ahead, to_transit
from tfdist.training.engine import Engine
from tfdist.training.events import needs_every_step, shows_progress
from tfdist.training.feeds.base import Cut, Feed
from tfdist.training.predictions import Predictions
from tfdist.training.survey import Mode

# Long enough to hide Python, and short enough for a live progress bar and a prompt Ctrl-C.
_SECONDS_PER_CALL = 0.25
_LONG_EPOCH = 256
_STOP_FLAGS = {"train": "stop_training", "test": "stop_evaluating", "predict": "stop_predicting"}


class Runner:
    def __init__(
        self,
        engine: Engine,
        feed: Feed,
        mode: Mode,
        micro_batch_size: int | None,
        seed: int,
        adjustment: Adjustment | None = None,
    ) -> None:
        self._engine, self._feed, self._mode = engine, feed, mode
        self._seed = int(mix(seed, list(_STOP_FLAGS).index(mode))[0])
        replicas = engine.replicas
        limit = optional_whole_number("micro_batch_size", micro_batch_size)
        _check_groups_fit(feed, limit, replicas.count, mode)
        divided = replicas.count > 1 or limit is not None
        rows = limit or -(-feed.batch_size // replicas.count)
        rows = max(rows // feed.largest_group, 1) * feed.largest_group
        sample = [to_transit(array[:rows], "CPU:0") for array in feed.sample()]
        self._loop = engine.loop(
            mode, feed.element_spec, sample, divided, adjustment or Adjustment()
        )
        self._cut = Cut(limit, whole=self._loop.program.whole_batches or not divided)
        self._metrics = None if mode == "predict" else engine.metrics()
        self._steps_per_call = 1
        self.predictions = Predictions(self._loop.program)

    def run_epoch(
        self,
        epoch: int,
        callbacks: keras.callbacks.CallbackList,
        adjuster: AdjustsOptimizer | None = None,
    ) -> dict[str, Any] | None:
        """Returns the epoch's logs, or None if the data had no batch left."""
        mode, model = self._mode, self._engine.model
        every_step = any(needs_every_step(each, mode) for each in callbacks.callbacks)
        live_logs = every_step or any(map(shows_progress, callbacks.callbacks))
        begin = getattr(callbacks, f"on_{mode}_batch_begin")
        end = getattr(callbacks, f"on_{mode}_batch_end")
        if self._metrics:
            self._metrics.reset()

        long_epochs = not every_step and (self._feed.steps_per_epoch or 0) >= _LONG_EPOCH
        done = 0
        with contextlib.closing(read_ahead(self._feed.blocks(epoch, self._cut))) as blocks:
            for block in blocks:
                run = self._loop.bind(block, self._seed, (epoch << 32) + done, long_epochs)
                for first, last in self._calls(block, every_step):
                    begin(done)
                    self._engine.variables.refresh_borrowed()
                    outputs = run(first, last, adjuster and adjuster.advance(last - first))
                    done += last - first
                    if self._metrics is None:
                        logs = {"outputs": self.predictions.add(outputs, block, first, last)}
                    else:
                        logs = self._metrics.logs() if live_logs else {}
                    end(done - 1, logs)
                    if getattr(model, _STOP_FLAGS[mode]):
                        return self._logs()
        return self._logs() if done else None

    def _logs(self) -> dict[str, Any]:
        return self._metrics.logs() if self._metrics else {}

    def _calls(self, block: Block, every_step: bool) -> Iterator[tuple[int, int]]:
        """Divides a block into calls. That changes no result, so it may rest on a timing."""
        first = 0
        while first < block.steps:
            last = min(first + (1 if every_step else self._steps_per_call), block.steps)
            started = time.perf_counter()
            yield first, last
            seconds_per_step = (time.perf_counter() - started) / (last - first)
            self._steps_per_call = int(np.clip(_SECONDS_PER_CALL / seconds_per_step, 1, 1e6))
            first = last


def _check_groups_fit(feed: Feed, limit: int | None, replicas: int, mode: Mode) -> None:
    group = feed.largest_group
    if limit is not None and limit < group:
        raise ValueError(
            f"micro_batch_size={limit} is smaller than the largest of groups, which has {group} "
            f"rows and cannot be split. Pass a micro_batch_size of at least {group}."
        )
    share = -(-feed.batch_size // replicas)
    if limit is None and share < group and mode == "train":
        raise ValueError(
            f"batch_size={feed.batch_size} on {replicas} replicas makes micro-batches of {share} "
            f"rows, but the largest of groups has {group}. Pass a batch_size of at least "
            f"{group * replicas}, or micro_batch_size={group} to leave some replicas idle."
        )
