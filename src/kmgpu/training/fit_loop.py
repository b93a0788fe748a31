"""Runs the epochs of `fit`, with their validation, backups and callbacks."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import keras

from kmgpu import cluster
from kmgpu.keras_compat.callbacks import is_about_to_save, take_restored_epoch
from kmgpu.training import coordination
from kmgpu.training.callback_runner import CallbackRunner
from kmgpu.training.checkpoint.backup import Backup, Position
from kmgpu.training.checkpoint.termination import Termination
from kmgpu.training.data.prefetcher import Prefetcher
from kmgpu.training.data.protocol import DataOrder, Source
from kmgpu.training.data.worker_sources import require_same_arrays
from kmgpu.training.step.batch_loop import BatchLoop
from kmgpu.training.step.cache import PreparedStep, StepCache
from kmgpu.training.step.rewinding import HookHabits
from kmgpu.training.step.run_ahead import RunAheadLoop
from kmgpu.training.sync.strategy import SyncStrategy
from kmgpu.training.sync.variables import assign_values, read_values, sync_from_chief
from kmgpu.training.validation import Validation


@dataclass(kw_only=True)
class FitLoop:
    model: keras.Model
    step_cache: StepCache
    source: Source
    runner: CallbackRunner
    backup: Backup | None
    validation: Validation | None
    validate: Callable[[Validation], dict[str, Any]]  # runs it, and returns the logs
    epochs: int
    _termination: Termination = field(default_factory=Termination)
    _habits: HookHabits = field(default_factory=HookHabits)

    def run(self, order: DataOrder) -> None:
        with contextlib.ExitStack() as stack:
            if self.backup:
                stack.enter_context(self._termination.deferred())
                stack.enter_context(self.backup.locking_folder(order.first_epoch, self.epochs))
            self._run(self._begin(order))

    def _begin(self, order: DataOrder) -> Position:
        """Calls `on_train_begin`, restores any backup, and returns where to start."""
        model, backup = self.model, self.backup
        self.runner.clear_stop(model, "train")
        with backup.around_train_begin() if backup else contextlib.nullcontext():
            self.runner.call("on_train_begin", {})
        epoch = coordination.broadcast(take_restored_epoch(model) or int(order.first_epoch))
        sync_from_chief(self.step_cache.engine.workers, model)
        strategy = self.step_cache.current("train", self.source).strategy
        strategy.begin_fit()
        if backup and (restored := backup.restore(strategy)):
            model.stop_training = model.stop_training or restored.stopped
            return restored
        self.source.start_at(order, epoch, {} if backup else None)
        return Position(order, epoch)

    def _run(self, start: Position) -> None:
        model, runner, backup = self.model, self.runner, self.backup
        engine = self.step_cache.current("train", self.source).engine
        logs: dict[str, Any] = {}
        data_may_change = coordination.any_worker(runner.may_change_data())
        with Prefetcher(
            self.source,
            engine,
            last_epoch=self.epochs - 1,
            is_ending=lambda: self._termination.signalled,
            data_may_change=data_may_change,
        ) as prefetcher:
            for epoch in range(start.epoch, self.epochs):
                if start.stopped:
                    break
                resumed = start if epoch == start.epoch else Position(start.order, epoch)
                logs = self._epoch(prefetcher, resumed, data_may_change)
                if runner.is_stopped(model, "train"):
                    break
        if isinstance(model.optimizer, keras.Optimizer) and self.epochs > 0:
            model.optimizer.finalize_variable_values(model.trainable_weights)
        self.step_cache.engine.release()
        with backup.around_train_end() if backup else contextlib.nullcontext():
            runner.call("on_train_end", logs)

    def _epoch(
        self, prefetcher: Prefetcher, start: Position, data_may_change: bool
    ) -> dict[str, Any]:
        model, backup, epoch = self.model, self.backup, start.epoch
        self.step_cache.engine.reset_metrics(model)
        if backup:
            backup.capture_random_state()
        self.runner.call("on_epoch_begin", epoch, {})
        if backup:
            backup.restore_within_epoch()
        if data_may_change and cluster.worker_count() > 1:
            require_same_arrays(self.source)
            if self.validation:
                require_same_arrays(self.validation.source)
        strategy, loop = self._train(prefetcher, start)
        stopped = self.runner.is_stopped(model, "train")
        # A callback's stop is saved at the end of its epoch, so SIGTERM must wait for that.
        interrupt = self._must_exit if backup and not stopped else None
        if interrupt and interrupt():
            self._save_and_exit(strategy, replace(start, step=loop.steps))
        if not stopped and loop.steps < (self.source.steps or 1):
            warnings.warn(
                f"The input ran out of data after {loop.steps} steps of epoch {epoch + 1}. It "
                "should give steps_per_epoch * epochs batches.",
                stacklevel=2,
            )
        logs = loop.logs()
        self._resync_workers(epoch)
        if self.validation and epoch + 1 in self.validation.epochs:
            metrics = model.metrics_variables if backup else []
            after_training = read_values(metrics)
            validated = self.validate(replace(self.validation, interrupt=interrupt))
            if self._termination.agreed:  # the resumed run validates again
                assign_values(metrics, after_training)
                self._save_and_exit(strategy, replace(start, step=loop.steps))
            logs.update({f"val_{name}": value for name, value in validated.items()})
        self.runner.call("on_epoch_end", epoch, logs)
        if backup:
            backup.capture_random_state()
            stopped = self.runner.is_stopped(model, "train")
            backup.save(strategy, Position(start.order, epoch + 1, stopped=stopped))
            if self._must_exit():
                backup.wait()
                self._termination.exit()
        return logs

    def _train(self, prefetcher: Prefetcher, start: Position) -> tuple[SyncStrategy, BatchLoop]:
        model, backup = self.model, self.backup
        prepared = self.step_cache.current("train", self.source)
        weights_are_read = coordination.any_worker(self.runner.may_read_weights())
        prepared.strategy.begin_epoch(weights_are_read)

        def current_step() -> PreparedStep:
            nonlocal prepared
            if not self.step_cache.is_current("train"):
                prepared.strategy.flush()
                prepared = self.step_cache.current("train", self.source)
                prepared.strategy.begin_epoch(weights_are_read)
            return prepared

        def flush() -> None:
            prepared.strategy.flush()

        def after_step(steps_done: int) -> None:
            assert backup is not None
            if not self.runner.is_stopped(model, "train"):  # the epoch ends, and is saved then
                backup.after_step(prepared.strategy, start, steps_done)

        runner, saves = self._flushing_for_checkpoints(flush), backup and backup.every_steps
        interrupt = self._must_exit if backup else None
        loop: BatchLoop
        if not saves and RunAheadLoop.suits(prepared, runner):
            is_current = functools.partial(self.step_cache.is_current, "train")
            loop = RunAheadLoop(
                model,
                prepared,
                runner,
                self._habits,
                is_current,
                current_step,
                interrupt,
                prefetcher.may_block,
            )
        else:
            after = after_step if saves else None
            loop = BatchLoop(model, "train", prepared, runner, after, current_step, interrupt)
        with _flushed_afterwards(flush), prefetcher.epoch(start.epoch, start.step) as chunks:
            loop.run(chunks, start.step)
        return prepared.strategy, loop

    def _resync_workers(self, epoch: int) -> None:
        if self.step_cache.options.exchange == "independent":
            return
        worker = sync_from_chief(self.step_cache.engine.workers, self.model)
        if worker is None:
            return
        # Where each worker runs the step on one device, without the others, rounding may differ.
        if self.step_cache.current("train", self.source).engine.workers.count > 1:
            warnings.warn(
                f"After epoch {epoch + 1}, worker {worker} had other weights or optimizer state "
                "than worker 0, and has been given those of worker 0. Different hardware or "
                "library versions can cause that, or assigning variables outside a callback.",
                stacklevel=2,
            )

    def _must_exit(self) -> bool:
        """Whether a worker has had SIGTERM. Raises if a backup could not be written."""
        assert self.backup is not None
        self.backup.check()
        return self._termination.is_due()

    def _save_and_exit(self, strategy: SyncStrategy, position: Position) -> NoReturn:
        assert self.backup is not None
        self.backup.save(strategy, position)
        self.backup.wait()
        self._termination.exit()

    def _flushing_for_checkpoints(self, flush: Callable[[], None]) -> CallbackRunner:
        """Adds a hook that brings the variables up to date before a `ModelCheckpoint` saves."""
        checkpoints = self.runner.checkpoints_by_step()
        if not coordination.any_worker(bool(checkpoints)):
            return self.runner

        def flush_if_due(step: int, logs: Any) -> None:
            if coordination.any_worker(any(is_about_to_save(c, step) for c in checkpoints)):
                flush()

        first = keras.callbacks.Callback()
        first.on_train_batch_end = flush_if_due
        return self.runner.preceded_by(first)


@contextlib.contextmanager
def _flushed_afterwards(flush: Callable[[], None]) -> Iterator[None]:
    try:
        yield
    except BaseException:
        if cluster.worker_count() == 1:  # other workers would not join in
            with contextlib.suppress(Exception):  # the first error is the one to see
                flush()
        raise
    flush()
