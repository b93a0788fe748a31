"""Runs the steps of one pass over the data, in any mode."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import keras

from kmgpu.engines.protocol import Batch, Engine, Mode, Result
from kmgpu.keras_hooks import final_logs, pythonify_logs
from kmgpu.training.dispatch import Dispatch
from kmgpu.training.feeding.batches import map_present
from kmgpu.training.layout import Layout
from kmgpu.training.programs import Runner
from kmgpu.training.splitting.known import overrides
from kmgpu.tuning import current_tuning

STOP_FLAGS = {"train": "stop_training", "test": "stop_evaluating", "predict": "stop_predicting"}


class Pass:
    """Steps are dispatched ahead of their logs, unless a callback needs each step finished."""

    def __init__(self, model: keras.Model, mode: Mode, runner: Runner, dispatch: Dispatch) -> None:
        self._model = model
        self._mode = mode
        self._engine, self._program = runner
        self._begin_hooks = dispatch.batch_hooks(mode, "begin")
        self._end_hooks = dispatch.batch_hooks(mode, "end")
        self._in_flight = current_tuning().steps_in_flight if dispatch.logs_may_lag(mode) else 0
        self._last: Result | None = None
        self.steps = 0
        self.outputs: list[Any] = []

    def run(
        self,
        batches: Iterator[Batch],
        first_step: int = 0,
        after_step: Callable[[int], None] | None = None,
    ) -> None:
        """`after_step` gets the number of steps done, once the callbacks have seen the last."""
        pending: deque[tuple[int, int, Result]] = deque()
        in_flight = 0 if after_step else self._in_flight
        fetches = bool(self._end_hooks) or self._mode == "predict"
        self.steps = first_step
        for batch in batches:
            for hook in self._begin_hooks:
                hook(self.steps, {})
            result = self._program(batch)
            if fetches:
                self._engine.start_fetch(result)
            pending.append((self.steps, batch.rows, result))
            self.steps += 1
            if len(pending) > in_flight:
                self._finish(*pending.popleft())
            if after_step:
                after_step(self.steps)
            if getattr(self._model, STOP_FLAGS[self._mode]):
                break
        while pending:
            self._finish(*pending.popleft())

    def logs(self) -> dict[str, Any]:
        """The metrics over the whole pass."""
        if self._last is None:
            return pythonify_logs(self._model.get_metrics_result())
        logs = self._engine.fetch(self._last).shared
        if overrides(self._model, f"{self._mode}_step") or not self._in_flight:
            logs = final_logs(self._model, logs)
        return pythonify_logs(logs)

    def _finish(self, step: int, rows: int, result: Result) -> None:
        self._last = result
        if self._mode == "predict":
            self.outputs.append(_predictions(self._engine, result, rows))
            logs = {"outputs": self.outputs[-1]}
        elif self._end_hooks:
            logs = pythonify_logs(self._engine.fetch(result).shared)
        else:
            self._engine.wait(result)
        for hook in self._end_hooks:
            hook(step, logs)


def _predictions(engine: Engine, result: Result, rows: int) -> Any:
    whole, shards = engine.fetch(result)
    if shards is None:
        return whole
    layout = Layout(rows, len(engine.devices))
    return map_present(lambda array: array[layout.real_slots], shards) if layout.padded else shards
