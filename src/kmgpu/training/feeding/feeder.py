"""Keeps the next batches on their way to the devices while a step runs."""

import contextlib
import functools
import itertools
import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import keras

from kmgpu.engines.protocol import Batch, Engine
from kmgpu.training.feeding.batches import Source
from kmgpu.training.feeding.prefetch import Prefetch

# One thread gathers and copies a few GB/s; a fast GPU takes more.
MAX_THREADS = 8
# Batches ahead sit in device memory, so large ones are fewer.
MAX_BYTES_AHEAD_PER_DEVICE = 2**30
MIN_DEPTH = 2

Job = Callable[[], Batch | None]  # None ends an epoch


class Feeder:
    """Gives the epochs of a source in order.

    With `last_epoch`, the next epoch of a static source starts to load while this one ends.
    """

    def __init__(self, source: Source, engine: Engine, last_epoch: int | None = None) -> None:
        self._source = source
        self._engine = engine
        self._last_epoch = last_epoch if source.is_static else None
        self._running: Prefetch[Batch | None] | None = None
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @contextlib.contextmanager
    def epoch(self, epoch: int, skip: int = 0) -> Iterator[Iterator[Batch]]:
        if self._last_epoch is not None:
            if self._running is None:
                jobs = self._static_jobs(range(epoch, self._last_epoch + 1), skip)
                self._running = self._cleanup.enter_context(self._prefetch(jobs))
            yield _until_end(self._running)
        elif self._source.is_static:
            with self._prefetch(self._static_jobs(range(epoch, epoch + 1), skip)) as batches:
                yield _until_end(batches)
        else:
            with self._source.epoch(epoch, skip) as stream:

                def read() -> Batch | None:
                    batch = next(stream, None)
                    return batch and batch.place(self._engine)

                with self._prefetch(itertools.repeat(read)) as batches:
                    yield _until_end(batches)

    def _static_jobs(self, epochs: range, skip: int) -> Iterator[Job]:
        for epoch in epochs:
            with self._source.epoch(epoch, skip) as batches:
                for batch in batches:
                    yield functools.partial(batch.place, self._engine)
            yield lambda: None
            skip = 0

    def _prefetch(self, jobs: Iterator[Job]) -> Prefetch[Batch | None]:
        sample = self._source.sample()
        leaves = [leaf for leaf in keras.tree.flatten(sample.select(sample.indices)) if leaf]
        size = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves)
        budget = MAX_BYTES_AHEAD_PER_DEVICE * len(self._engine.devices)
        # CPU devices need the cores themselves, and a stream is read in order.
        parallel = self._source.is_static and self._engine.devices[0].startswith("gpu")
        threads = min(MAX_THREADS, os.cpu_count() or 1) if parallel else 1
        depth = max(MIN_DEPTH, min(threads + MIN_DEPTH, budget // max(size, 1)))
        executor = ThreadPoolExecutor(min(threads, depth), thread_name_prefix="kmgpu-feeder")
        return Prefetch(jobs, executor, depth)


def _until_end(batches: Iterator[Batch | None]) -> Iterator[Batch]:
    while (batch := next(batches)) is not None:
        yield batch
