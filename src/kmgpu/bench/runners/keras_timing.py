"""Times anything that has the `fit` of a Keras model."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras

from kmgpu.bench.case import Case, Outcome
from kmgpu.bench.timing import EpochClock


class EpochTimer(keras.callbacks.Callback):
    """Has no batch hook: one would make stock `fit` wait for the logs of every step."""

    # Tells `Trainer` that this callback leaves the data alone.
    kmgpu_passive = True

    def __init__(self) -> None:
        super().__init__()
        self.clock = EpochClock()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.clock.end_epoch(logs["loss"])


def time_fit(
    case: Case,
    fit: Callable[..., object],
    callbacks: Sequence[keras.callbacks.Callback] = (),
) -> list[float]:
    """The epoch times of `fit`, which has its data bound, with the progress bar on."""
    timer = EpochTimer()
    fit(epochs=case.schedule.epochs, callbacks=[timer, *callbacks], verbose=1)
    return timer.clock.epoch_secs


def measured(model: keras.Model, epoch_secs: list[float]) -> Outcome:
    parameters = sum(math.prod(weight.shape) for weight in model.trainable_weights)
    return Outcome(epoch_secs=epoch_secs, parameters=parameters)
