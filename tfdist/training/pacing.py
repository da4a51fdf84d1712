"""What happens between two calls of the loop: callbacks, saves, and the workers' agreement."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Sequence
from typing import NamedTuple

import keras

from tfdist.engine.weight_sharing import WeightSharing
from tfdist.internals import optimizer_api
from tfdist.machine import heartbeat
from tfdist.strategies.workers import Workers
from tfdist.training.epoch import EpochRunner
from tfdist.training.events import needs_every_step, shows_progress, users_own
from tfdist.training.hooks import AdjustsOptimizer, Logs, PauseHook, Progress

# Long enough to hide Python, and short enough for a live progress bar and a prompt Ctrl-C.
_SECONDS_PER_CALL, _SECONDS_PER_CALL_ON_A_CLUSTER = 0.25, 1.0
_STOP_FLAGS = {"train": "stop_training", "test": "stop_evaluating", "predict": "stop_predicting"}


class Pace(NamedTuple):
    """What all workers have agreed to do next."""

    stop: bool
    steps: int  # In the next call. That changes no result, so it may rest on a timing.
    every_step: bool  # Whether callbacks run after every `period` of steps, or else after any call.
    period: int  # The model's `steps_per_execution` if they do, or else 1.
    live_logs: bool
    wishes: Sequence[float]  # The sums of a `PauseHook`'s.


class Pacer:
    """Drives an `EpochRunner`, and runs the batch callbacks between its calls."""

    def __init__(
        self, runner: EpochRunner, callbacks: keras.callbacks.CallbackList, workers: Workers
    ) -> None:
        self.runner, self._callbacks, self._workers = runner, callbacks, workers
        self._model, self._mode = callbacks.model, runner.mode
        self.sharing: WeightSharing | None = None
        runner.beware_of(users_own(callbacks))

    @property
    def every_step(self) -> bool:
        """Whether calls must be short. A call joins its steps' outputs into one tensor."""
        wanted = (needs_every_step(each, self._mode) for each in self._callbacks.callbacks)
        return self.runner.outputs_vary or any(wanted)

    def evaluate(self, epoch: int, hook: PauseHook | None = None) -> Logs:
        self._model.stop_evaluating = False
        self._callbacks.on_test_begin()
        self.runner.reset_metrics()
        logs = self.run_epoch(Progress(epoch), hook)
        if logs is None:
            raise ValueError(
                f"validation_data is used up in epoch {epoch + 1}, since a generator runs only "
                "once. Pass data that can be read again, such as a tf.data.Dataset or a PyDataset."
            )
        self._callbacks.on_test_end(logs)
        return logs

    def run_epoch(
        self,
        progress: Progress,
        hook: PauseHook | None = None,
        adjuster: AdjustsOptimizer | None = None,
    ) -> Logs | None:
        """Runs the rest of `progress.epoch`. Returns its logs, or None if no batch was left."""
        for _ in self.batches(progress, hook, adjuster):
            pass
        has_logs = progress.step and self._mode != "predict"
        return self.runner.logs(of_epoch=True) if has_logs else None

    def batches(
        self,
        progress: Progress,
        hook: PauseHook | None = None,
        adjuster: AdjustsOptimizer | None = None,
    ) -> Generator[None, None, None]:
        """Runs the rest of `progress.epoch`, and yields each time that batch hooks have run."""
        runner, sharing, every_step = self.runner, self.sharing, self.every_step
        shown = any(map(shows_progress, self._callbacks.callbacks))
        begin = getattr(self._callbacks, f"on_{self._mode}_batch_begin")
        has_shared = is_marked = False
        pace = None
        with contextlib.closing(runner.run(progress.epoch, progress, every_step)) as pauses:
            for ready in pauses:
                # Waiting for the input is no sign of life.
                with contextlib.nullcontext() if ready else heartbeat.unreported():
                    pace = self.agree(every_step, shown, hook.wishes() if hook else ())
                    done = progress.step % pace.period
                    if pace.stop and progress.step and not done:  # As in Keras, never at step 0.
                        break
                    most = hook.pause(pace.wishes) if hook else None
                steps = min(ready, 1 if pace.stop else pace.steps, most or ready)
                if not (steps := min(steps, pace.period - done) if pace.every_step else steps):
                    continue
                if not done:
                    begin(progress.step)
                if sharing and (pace.every_step or not has_shared):
                    sharing.share()
                runner.advance(progress, steps, adjuster.advance(steps) if adjuster else None)
                has_shared, is_marked = True, pace.every_step
                if sharing and is_marked:
                    sharing.mark()
                if not progress.step % pace.period:
                    self._end_batch(progress, pace)
                    yield
                    if self._workers.count == 1 and self._is_told_to_stop():
                        break
        if pace and progress.step % pace.period:
            self._end_batch(progress, pace)
            yield
        if sharing and has_shared and not is_marked:
            sharing.mark()

    def agree(
        self, every_step: bool = False, shown: bool = False, more: Sequence[float] = ()
    ) -> Pace:
        """Makes any worker's callbacks' wishes hold for all, and the chief's learning rate too."""
        model, workers = self._model, self._workers
        rate = None
        if workers.count > 1 and self._mode == "train" and model.optimizer is not None:
            rate = optimizer_api.learning_rate_source(model.optimizer)
        own_rate = float(rate.numpy()) if isinstance(rate, keras.Variable) else 0.0
        seconds = _SECONDS_PER_CALL if workers.count == 1 else _SECONDS_PER_CALL_ON_A_CLUSTER
        own_steps = max(int(seconds / self.runner.seconds_per_step), 1)
        own_steps = min(own_steps, self.runner.predictions.most_steps)
        own_steps = 1 if self.runner.outputs_vary else own_steps
        wishes = [self._is_told_to_stop(), every_step, shown]
        chiefs = [own_steps, model.steps_per_execution, own_rate] if workers.is_chief else [0, 0, 0]
        sums = workers.sum([*wishes, *chiefs, *more])
        stop, every_step, shown, steps, period, chiefs_rate, *more = sums
        if isinstance(rate, keras.Variable) and chiefs_rate != own_rate:
            rate.assign(chiefs_rate)
        if stop:
            setattr(model, _STOP_FLAGS[self._mode], True)
        period = int(period) if every_step else 1
        return Pace(
            bool(stop), int(steps), bool(every_step), period, bool(every_step or shown), more
        )

    def _end_batch(self, progress: Progress, pace: Pace) -> None:
        if self._mode == "predict":
            logs = {"outputs": self.runner.predictions.newest()}
        else:
            logs = self.runner.logs(of_epoch=False) if pace.live_logs else {}
        # Keras gives an epoch's last period the number that a full one would have.
        last = progress.step - 1 + -progress.step % pace.period
        getattr(self._callbacks, f"on_{self._mode}_batch_end")(last, logs)

    def _is_told_to_stop(self) -> bool:
        return bool(getattr(self._model, _STOP_FLAGS[self._mode]))
