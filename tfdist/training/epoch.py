"""Takes one mode's steps through an epoch, a call of the loop at a time. It knows no callbacks."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Generator, Iterator, Sequence
from typing import Any, get_args

import numpy as np
import tensorflow as tf

from tfdist.common.scaling import Adjustment
from tfdist.common.seeds import mix
from tfdist.engine import resources
from tfdist.engine.analysis.facts import Mode, StepOptions
from tfdist.engine.analysis.labels import check_labels
from tfdist.engine.cache import ModelCache
from tfdist.engine.compiler.ahead import Job
from tfdist.engine.metrics import RunningMetrics, as_python
from tfdist.engine.plan import StepPlan
from tfdist.feeds.base import Blocks, Cut
from tfdist.feeds.blocks import Block, Sample, Tensors, to_transit
from tfdist.feeds.ready import Postponed, VaryingBlock, varies
from tfdist.training.checks import check_adjustable, check_groups_fit
from tfdist.training.experience import Experience
from tfdist.training.hints import Hints
from tfdist.training.hooks import Logs, Progress
from tfdist.training.memory import explaining_lack_of_memory
from tfdist.training.predictions import Predictions

_LONG_EPOCH = 256


class EpochRunner:
    """Hands a feed's blocks to the loop, and counts the steps that have run."""

    def __init__(
        self,
        cache: ModelCache,
        feed: Blocks,
        mode: Mode,
        micro_batch_size: int | None,
        seed: int,
        adjustment: Adjustment | None = None,
    ) -> None:
        self._cache, self._feed, self.mode = cache, feed, mode
        self.reseed(seed)
        share = -(-feed.batch_size // cache.replicas.count)
        check_groups_fit(feed, micro_batch_size, share, cache.replicas.count, mode)
        self.micro_batch_size, self._limit = micro_batch_size or feed.share_size(), micro_batch_size
        follows_format_1 = Experience.of(cache.model).follows_format_1
        self._options = StepOptions(
            mode,
            bool(micro_batch_size),
            adjustment or Adjustment(),
            feed.group_size,
            follows_format_1,
            single_step=feed.is_one_batch,
        )
        self._onlookers: Sequence[object] = ()
        self._prepare()
        if adjustment:
            check_adjustable(cache.model)
        self._hints = Hints(cache, feed)
        self.predictions = Predictions(self._prepared.model_step.structured, cache.replicas)
        self.seconds_per_step = np.inf  # In the latest call.
        self._results: Tensors = []  # Of the metrics, if the latest call brought them along.

    def reseed(self, seed: int) -> None:
        self._seed = int(mix(seed, get_args(Mode.__value__).index(self.mode))[0])

    def beware_of(self, onlookers: Sequence[object]) -> None:
        """Takes the user's objects whose code will run between steps, and may read variables."""
        self._onlookers = onlookers
        self._cache.variables.shards.onlookers.update({id(each): each for each in onlookers})

    def _prepare(self) -> None:
        feed, self._cache = self._feed, ModelCache.of(self._cache.model)
        self.beware_of(self._onlookers)
        batch = [to_transit(array, "CPU:0") for array in feed.sample()]
        self._loop = self._cache.loop(
            self._options, Sample(feed.element_spec, batch, feed.group_size)
        )
        self._prepared = prepared = self._loop.prepared
        self._cut = Cut(prepared.plan().division.value, self._limit, self._loop.padding)
        self._plans: dict[tuple[object, ...], StepPlan] = {}
        self.cuts_freely = prepared.plan(limited=True).division.value == "divided"
        self.outputs_vary = prepared.traits.outputs_vary
        self._known_metrics = None if self.mode == "predict" else self._cache.metrics()

    @property
    def plan(self) -> StepPlan:
        """The plan for the feed's first batches."""
        first = next(self._feed.outlines(self._cut), None)
        return self._prepared.plan(**(_facts_of(first) if first else {"regular": False}))

    def used_variables(self) -> list[tf.Variable]:
        traced = (variable for trace in self._prepared.traces for variable in trace.variables)
        return [*self._prepared.traits.eager_variables, *traced]

    def remove_drift(self) -> None:
        """A GPU adds up a sparse gradient in no fixed order, so replicas round it differently."""
        if self._prepared.traits.has_sparse_gradients and not self._prepared.devices.on_cpu:
            self._cache.variables.make_replicas_equal()

    def tables_checksum(self) -> int:
        return resources.tables_checksum(self._prepared.traces)

    def compilations(self, every_step: bool) -> Iterator[Job]:
        self._follow_changes()
        for outline in self._feed.outlines(self._cut):
            plan, long_calls = self._plan_for(outline), self._has_long_calls(every_step)
            yield from self._loop.compilations(outline, plan, long_calls)

    def run(self, epoch: int, progress: Progress, every_step: bool) -> Generator[int, None, None]:
        """Goes through `epoch` from `progress` on, and yields how many steps `advance` may take.

        It yields 0 now and then while the input keeps it waiting. `every_step` says that callbacks
        will keep each call short.
        """
        self._follow_changes()
        devices, long_calls = self._prepared.devices, self._has_long_calls(every_step)
        self._began, self._has_run = time.perf_counter() - progress.seconds, False
        self._padded_for = self._cut.padding
        with contextlib.closing(self._feed.blocks(epoch, progress, self._cut)) as blocks:
            for block in _made(self._hints.timing(blocks)):
                if block is None:
                    yield 0
                    continue
                if devices.on_cpu or devices.on_tpu:
                    check_labels(self._prepared.traits.label_ranges, block)
                position = ((epoch + progress.earlier_epochs) << 32) + block.first_step
                self._block, self._binding = block, (self._seed, position, long_calls)
                self._bind()
                progress.step = block.first_step
                while (ready := block.first_step + block.steps - progress.step) > 0:
                    yield ready

    def advance(self, progress: Progress, steps: int, factors: np.ndarray | None) -> None:
        """Runs so many steps in one call of the loop."""
        if self._follow_changes():
            self._bind()
        block = self._block
        first = progress.step - block.first_step
        started = time.perf_counter()
        with (
            self._cache.variables.borrowing(),
            explaining_lack_of_memory(block, self._cut, self._feed.largest_group),
        ):
            outputs = self._run_steps(first, first + steps, factors)
        self._has_run = True
        self.seconds_per_step = (time.perf_counter() - started) / steps
        progress.step += steps
        progress.total_steps += steps
        progress.rows += steps * block.spans[-1][1]
        progress.seconds = time.perf_counter() - self._began
        if self.mode == "train":
            self._hints.hear(self.seconds_per_step, steps)
        if self.mode == "predict":
            outputs = block.cropped(outputs) if isinstance(block, VaryingBlock) else outputs
            self.predictions.add(outputs, block, first, first + steps)
        else:
            self._results = outputs if self._loop.metrics is self.metrics else []

    @property
    def metrics(self) -> RunningMetrics | None:
        if self._prepared.traits.has_custom_step and self._prepared.traits.runs_eagerly:
            return self._cache.metrics()  # Such a step makes its metrics as it runs.
        return self._known_metrics

    def reset_metrics(self) -> None:
        self._follow_changes()
        if self.metrics:
            self.metrics.reset()

    def logs(self, of_epoch: bool) -> Logs:
        """As in Keras, what a step returns stands, unless it is just the model's metrics.

        A step's logs must be asked for before any callback has run.
        """
        returned = self._prepared.model_step.logs() if self._has_run else None
        if returned is not None and not of_epoch:
            return as_python(returned)
        logs = self.metrics.logs(*(() if of_epoch else self._results)) if self.metrics else {}
        return logs if returned is None or logs.keys() == returned.keys() else as_python(returned)

    def _follow_changes(self) -> bool:
        """Traces anew if a callback has compiled the model again, or opened a summary writer."""
        if self._cache.is_current(self.mode):
            return False
        self._prepare()
        return True

    def _bind(self) -> None:
        if isinstance(self._block, VaryingBlock) and self._padded_for is not self._loop.padding:
            self._block = self._block.reconsidered(self._padded_for, self._loop.padding)
        self._run_steps = self._loop.bind(self._block, self._plan_for(self._block), *self._binding)

    def _plan_for(self, block: Block) -> StepPlan:
        facts = _facts_of(block)
        if (key := tuple(facts.values())) not in self._plans:
            self._plans[key] = self._prepared.plan(**facts)
            self._prepared.announce(self._plans[key])
        return self._plans[key]

    def _has_long_calls(self, every_step: bool) -> bool:
        return not every_step and (self._feed.steps_per_epoch or 0) >= _LONG_EPOCH


def _facts_of(block: Block) -> dict[str, Any]:
    """The `StepOptions` that follow from a block."""
    return {
        "regular": block.regular,
        "even": block.even,
        "varies": varies(block.element_spec),
        "shape_obstacle": block.fits[0].obstacle if isinstance(block, VaryingBlock) else None,
    }


def _made(blocks: Iterator[Block | None]) -> Iterator[Block | None]:
    for block in blocks:
        yield from block.make() if isinstance(block, Postponed) else [block]
