"""Lets threads read a stream in turn, so that one batch travels while the next is being read.

A stream may fill one buffer again and again, so a turn lasts until its batch has been copied on the
host. Only the transfer to the devices overlaps with the next turn.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

import keras

from kmgpu.engines.protocol import Batch, Engine
from kmgpu.training.data.batches import HostBatch, place_together

T = TypeVar("T")


class Turn:
    def __init__(self) -> None:
        self.ended = threading.Event()

    def place(self, batch: HostBatch, engine: Engine) -> list[Batch]:
        """Ends the turn as soon as the batch's own memory is no longer needed."""
        if batch.unsharded:  # those arrays are sent from where they are
            return [batch.place(engine)]
        left = sum(array is not None for array in keras.tree.flatten(batch.arrays))

        def count_copy(*_: object) -> None:
            nonlocal left
            left -= 1
            if not left:
                self.ended.set()

        return place_together([batch], engine, count_copy)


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
