"""Lets threads read a stream in turn, so that one batch travels while the next is being read.

A stream may fill one buffer again and again, so a turn lasts until its batch has been copied on the
host. Only the transfer to the devices overlaps with the next turn.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from kmgpu.engines.protocol import Batch, Engine
from kmgpu.training.data.batches import HostBatch, LazySamples, place_together

T = TypeVar("T")


class Turn:
    def __init__(self) -> None:
        self.ended = threading.Event()
        self._arrays_left = 0

    def place(self, batch: HostBatch, engine: Engine) -> list[Batch]:
        """Ends the turn as soon as the batch's own memory is no longer needed."""
        if batch.unsharded:  # those arrays are sent from where they are
            return [batch.place(engine)]
        return place_together([batch], engine, self._counted)

    def _counted(self, samples: LazySamples) -> LazySamples:
        self._arrays_left += 1
        return _ReportingSamples(samples.array, samples.indices, samples.dtype, self._count_copy)

    def _count_copy(self) -> None:
        self._arrays_left -= 1
        if not self._arrays_left:
            self.ended.set()


def in_turns(work: Callable[[Turn], T]) -> Iterator[Callable[[], T]]:
    """Jobs without end, each of which waits for the turn of the one before it to end."""

    def job(before: Turn | None, turn: Turn) -> T:
        try:
            if before:
                before.ended.wait()
            return work(turn)
        finally:
            turn.ended.set()

    before = None
    while True:
        turn = Turn()
        yield functools.partial(job, before, turn)
        before = turn


@dataclass(frozen=True, slots=True)
class _ReportingSamples(LazySamples):
    report: Callable[[], None]

    def copy(self, out: np.ndarray | None = None) -> np.ndarray:
        copied = LazySamples.copy(self, out)
        self.report()
        return copied
