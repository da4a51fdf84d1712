"""One call of `fit`, epoch by epoch."""

from __future__ import annotations

import contextlib
import math
import warnings

import keras

from tfdist.common.log import log
from tfdist.engine.analysis.probe import Probe
from tfdist.feeds.base import Feed
from tfdist.internals import keras_api
from tfdist.platforms import vertex
from tfdist.training import hooks, hub, overrides
from tfdist.training.agreement import follow_chief
from tfdist.training.context import CallContext
from tfdist.training.epoch_logs import end_epoch
from tfdist.training.events import only_one
from tfdist.training.experience import Experience
from tfdist.training.pacing import Pacer


class Trainer:
    """Drives the epochs of one `fit`, with their callbacks, validation and checkpoints."""

    def __init__(
        self,
        call: CallContext,
        feed: Feed,
        validation_feed: Feed | None,
        callbacks: keras.callbacks.CallbackList,
        options: hooks.FitOptions,
    ) -> None:
        self._call, self.model, self.workers = call, call.model, call.workers
        self.callbacks, self.options = callbacks, options
        self.feed, self.validation_feed = feed, validation_feed
        self._experience = Experience.of(self.model)
        earlier = self._experience.epochs_so_far(self.model, feed.steps_per_epoch)
        # With `initial_epoch`, the user has said how far the model has come.
        earlier = call.workers.meet("the model's progress", 0 if options.epochs.start else earlier)[
            0
        ]
        self.progress = hooks.Progress(options.epochs.start, earlier_epochs=earlier)
        feed.start_after(earlier)
        hooks.RunFacts.of(callbacks).validates = validation_feed is not None
        self._keeps = only_one(callbacks, hooks.KeepsRun, "Checkpoint")
        self.adjuster = only_one(callbacks, hooks.AdjustsOptimizer, "Warmup")
        self._adjustment = self.adjuster and self.adjuster.plan(
            feed.batch_size, feed.steps_per_epoch, options.epochs.start
        )
        call.check_agreement(
            epochs=(options.epochs.start, options.epochs.stop),
            validation_freq=options.validated_epochs,
            class_weight=options.arguments["class_weight"],
            Warmup=self._adjustment,
            Checkpoint=self._keeps is not None,
        )
        self._make_pacers()
        self.loose_variables = call.loose_variables(self._training, *self._validation)
        self.probe = Probe(self.model, call.variables, feed.element_spec, feed.batch_size)

    def train(self) -> None:
        model, callbacks, call = self.model, self.callbacks, self._call
        with self._keeps.keep(self) if self._keeps else contextlib.nullcontext() as checkpointer:
            if checkpointer and checkpointer.resume_point:
                self._move_to(checkpointer.resume_point)
            progress = self.progress
            model.stop_training = False
            call.keep_in_step(callbacks, self._training, *self._validation)
            callbacks.on_train_begin()
            self._restore(checkpointer)
            self._make_workers_equal()
            backed_up = call.workers.meet("the first epoch", keras_api.restored_epoch(model))[0]
            if backed_up:
                progress.epoch, progress.earlier_epochs = backed_up, 0
                self.feed.start_after(0)
            if self._has_more():
                call.compile_ahead(self._training, *self._validation)
            try:
                while self._has_more():
                    self._epoch(checkpointer)
            finally:
                if progress.total_steps:
                    begun = progress.earlier_epochs + progress.epoch + progress.begun
                    self._experience.record(model, begun)
            if checkpointer:
                checkpointer.finish()
        if model.optimizer is not None and progress.last_logs is not None:
            model.optimizer.finalize_variable_values(model.trainable_weights)
        self._training.runner.remove_drift()
        callbacks.on_train_end(progress.last_logs)
        self._make_workers_equal()

    def tables_checksum(self) -> int:
        return self._training.runner.tables_checksum()

    def resume_point(self) -> hooks.ResumePoint | None:
        progress, runner = self.progress, self._training.runner
        metrics = runner.metrics if progress.step and progress.training_logs is None else None
        running = metrics.values() if metrics else []
        if not self.workers.is_chief:
            return None
        places = metrics.place_of_loss() if metrics else []
        return hooks.ResumePoint(
            progress,
            self._call.seed,
            self.feed.batch_size,
            runner.micro_batch_size,
            self.feed.place(progress.epoch, progress),
            self.validation_feed.history() if self.validation_feed else None,
            running,
            [float(values[place]) for values in running for place in places],
            bool(self.model.stop_training),
            self._experience.follows_format_1,
        )

    def _make_pacers(self, stored_micro_batch_size: int | None = None) -> None:
        call, held_out = self._call, self.validation_feed
        runners = [call.runner(self.feed, "train", self._adjustment, stored_micro_batch_size)]
        runners += [call.runner(held_out, "test")] if held_out else []
        self._training, *self._validation = (
            Pacer(r, self.callbacks, self.workers) for r in runners
        )

    def _move_to(self, point: hooks.ResumePoint) -> None:
        """Sets the position and the seeds. It comes before any callback has begun."""
        self.progress = progress = point.progress
        self._call.seed, self._experience.follows_format_1 = point.seed, point.follows_format_1
        done = min(progress.step / (self.feed.steps_per_epoch or math.inf), 1)
        hooks.RunFacts.of(self.callbacks).resumed_at = progress.epoch + done
        self.feed.start_after(progress.earlier_epochs)
        self.feed.resume(progress.epoch, progress.step, point.data)
        if self.validation_feed and point.validation_data:
            self.validation_feed.resume(0, 0, point.validation_data)
        self._make_pacers(self._micro_batch_size(point))

    def _micro_batch_size(self, point: hooks.ResumePoint) -> int | None:
        """The stored one, where other devices would cut the same batches differently."""
        runner, stored = self._training.runner, point.micro_batch_size
        same_batches = point.batch_size == self.feed.batch_size
        if self._call.micro_batch_size or not same_batches or not runner.cuts_freely:
            return None
        if stored > runner.micro_batch_size:
            log.warning(
                "Keeping micro_batch_size=%d, so that the result is unchanged. That leaves "
                "replicas idle: pass micro_batch_size=%d to use all of them.",
                *(stored, runner.micro_batch_size),
            )
        return None if stored == runner.micro_batch_size else stored

    def _restore(self, checkpointer: hooks.Checkpointer | None) -> None:
        if checkpointer and (point := checkpointer.resume_point):
            checkpointer.restore()
            self.model.stop_training = point.stop_training
            self._training.runner.reset_metrics()
            if point.metrics and (metrics := self._training.runner.metrics):
                metrics.assign(point.metrics)

    def _make_workers_equal(self) -> None:
        if self._call.sharing:
            self._call.sharing.share()
        follow_chief(self.model, self.workers)

    def _has_more(self) -> bool:
        progress = self.progress
        return progress.epoch < self.options.epochs.stop and (
            progress.begun or not progress.stopping
        )

    def _epoch(self, checkpointer: hooks.Checkpointer | None) -> None:
        progress, callbacks, epoch = self.progress, self.callbacks, self.progress.epoch
        callbacks.on_epoch_begin(epoch)
        if progress.begun:
            self._restore(checkpointer)  # The stored state has had that hook's effects already.
        else:
            self._training.runner.reset_metrics()
        progress.begun = True
        if progress.training_logs is None:
            logs = self._training.run_epoch(progress, checkpointer, self.adjuster)
            if logs is None:
                warnings.warn(
                    f"Training stopped before epoch {epoch + 1}, because x is used up. "
                    "Pass data that can be read again, such as a tf.data.Dataset or a PyDataset.",
                    stacklevel=4,
                )
                progress.begun, progress.stopping = False, True
                return
            progress.training_logs = logs
        logs = dict(progress.training_logs)
        if self._validation and epoch + 1 in self.options.validated_epochs:
            results = self._validate(epoch, checkpointer)
            logs.update({f"val_{name}": value for name, value in results.items()})
        speed = progress.rows / progress.seconds if progress.seconds else 0.0
        factor = self.adjuster and self.adjuster.rate_factor()
        progress.last_logs = end_epoch(self.model, callbacks, epoch, logs, speed, factor)
        if self.workers.is_chief:
            vertex.report_to_tuning(epoch, progress.last_logs)
        progress.epoch, progress.step, progress.rows, progress.seconds = epoch + 1, 0, 0, 0
        progress.begun, progress.training_logs = False, None
        progress.stopping = self._training.agree().stop

    def _validate(self, epoch: int, checkpointer: hooks.Checkpointer | None) -> hooks.Logs:
        """As in Keras, a model's own `evaluate` can change the logs, but not the data."""

        def evaluate(*_: object, **__: object) -> hooks.Logs:
            return self._validation[0].evaluate(epoch, checkpointer)

        if not overrides.is_waiting(self.model, "evaluate"):
            return evaluate()
        options = {**self.options.evaluation, "callbacks": self.callbacks, "return_dict": True}
        parent = hub.task_class(self.model) or keras.Model  # A task's would preprocess it again.
        logs: hooks.Logs = overrides.run_own(self.model, "evaluate", evaluate, (), options, parent)
        return logs
