"""Copies the next batches to the devices while a step runs.

A chunk is a list of batches of one shape that are copied in one transfer.
"""

import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, Self

from kmgpu.engines.batch_sharding import BatchSharding
from kmgpu.engines.protocol import Batch, Engine
from kmgpu.training.data.batches import HostBatch, place_together
from kmgpu.training.data.early_chunks import EarlyChunk
from kmgpu.training.data.hub_arrays import HubArraySource
from kmgpu.training.data.protocol import Source
from kmgpu.training.data.read_ahead import ReadAhead
from kmgpu.training.data.recorder import current_recorder
from kmgpu.training.data.turns import Turn, in_turns
from kmgpu.training.data.worker_sources import StagedBatch, WorkerSource
from kmgpu.tuning import current_tuning

MAX_BATCHES_PER_CHUNK = 32
# Prefetched chunks sit in device memory, so large ones are fewer.
MAX_BYTES_AHEAD_PER_DEVICE = 2**30
MIN_CHUNKS_AHEAD = 2
# Chunks are smaller on a CPU, where size gains nothing.
SMALL_CHUNK_DIVISOR = 8

# Returns a chunk, an `EarlyChunk` or a `StagedBatch`. An empty chunk ends an epoch.
Job = Callable[[], Any]


def batches_per_chunk(batch_bytes: int, chunk_bytes: int) -> int:
    return max(1, min(MAX_BATCHES_PER_CHUNK, chunk_bytes // batch_bytes))


def chunks_ahead(chunk_bytes: int, devices: int, threads: int) -> int:
    room = MAX_BYTES_AHEAD_PER_DEVICE * devices // chunk_bytes
    return max(MIN_CHUNKS_AHEAD, min(threads + MIN_CHUNKS_AHEAD, room))


class Prefetcher:
    """Yields the epochs of a source in order, as chunks that are already on the devices.

    With `last_epoch`, the next epoch of a static source starts to load while this one ends. If
    `data_may_change` in between, what was loaded early is checked before it is used. Once
    `is_ending()`, an error in the input only ends the epoch: a scheduler's SIGTERM also kills the
    processes that read the input.
    """

    def __init__(
        self,
        source: Source,
        engine: Engine,
        last_epoch: int | None = None,
        is_ending: Callable[[], bool] = bool,
        data_may_change: bool = False,
    ) -> None:
        tuning = current_tuning()
        self._source, self._is_ending = source, is_ending
        self._unrecorded_engine = engine
        recorder = current_recorder()
        self._recorder = recorder if recorder and recorder.source is source else None
        self._engine = self._recorder.timed_engine(engine) if self._recorder else engine
        example = source.peek()
        is_safe = source.is_static and (not data_may_change or EarlyChunk.suits(example))
        self._last_epoch = last_epoch if is_safe and tuning.across_epochs else None
        self._data_may_change, self._epoch = data_may_change, 0
        self._across_epochs: Iterator[list[Batch] | EarlyChunk] | None = None
        self._is_within_epoch = False  # of `_across_epochs`
        self._cleanup = contextlib.ExitStack()
        self._read_ahead: ReadAhead | None = None

        sharding = BatchSharding(example.batch_size, len(engine.devices))
        padded_size = sharding.per_replica_batch_size * sharding.replicas
        batch_bytes = max(example.nbytes * padded_size // example.batch_size, 1)
        on_gpu = engine.devices[0].startswith("gpu")
        size = tuning.parcel_bytes
        chunk_bytes = size * len(engine.devices) if on_gpu else size // SMALL_CHUNK_DIVISOR
        # Unsharded batches differ in shape.
        per_chunk = 1 if example.unsharded else batches_per_chunk(batch_bytes, chunk_bytes)
        self._batches_per_chunk = per_chunk
        # CPU devices need the cores themselves.
        threads = min(tuning.feeder_threads, (os.cpu_count() or 1) if on_gpu else 1)
        readers = threads if source.is_static else min(threads, 1)  # a stream is read in order
        self._depth = chunks_ahead(per_chunk * batch_bytes, len(engine.devices), readers)
        self._threads = min(threads, self._depth)
        # The feeder's own threads are busy with later chunks when one is due.
        self._checkers = max(threads, 1)
        self._checking = ThreadPoolExecutor(self._checkers, thread_name_prefix="kmgpu-check")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._read_ahead = None
        with self._checking:
            self._cleanup.close()

    def may_block(self) -> bool:
        """Whether the next chunk is still up to the user's code, which may wait for a callback."""
        is_ready = self._read_ahead is not None and self._read_ahead.is_ready()
        return not (self._source.is_static or is_ready)

    @contextlib.contextmanager
    def epoch(self, epoch: int, skip: int = 0) -> Iterator[Iterator[list[Batch]]]:
        self._epoch = epoch
        if self._is_within_epoch:  # a callback has ended the last one early
            self._drop_prefetched()
        with contextlib.ExitStack() as stack:
            if self._last_epoch is not None:
                if self._across_epochs is None:
                    jobs = self._static_jobs(range(epoch, self._last_epoch + 1), skip)
                    self._across_epochs = self._cleanup.enter_context(self._prefetch(jobs))
                self._is_within_epoch = True
                chunks = self._checked(self._across_epochs, skip, stack)
            elif self._source.is_static:
                jobs = self._static_jobs(range(epoch, epoch + 1), skip)
                chunks = stack.enter_context(self._prefetch(jobs))
            else:
                stream = stack.enter_context(self._source.epoch(epoch, skip))
                chunks = self._streamed(stream, stack)
            if isinstance(self._source, HubArraySource):
                chunks = self._preprocessed_if_needed(self._source, chunks, skip, stack)
            chunks = itertools.takewhile(bool, chunks)
            yield self._recorder.timed_waits(chunks) if self._recorder else chunks

    def _checked(
        self, chunks: Iterator[list[Batch] | EarlyChunk], step: int, stack: contextlib.ExitStack
    ) -> Iterator[list[Batch]]:
        for chunk in chunks:
            if isinstance(chunk, EarlyChunk):
                if not chunk.is_unchanged(self._checking, self._checkers):
                    break
                chunk = chunk.batches
            step, self._is_within_epoch = step + len(chunk), bool(chunk)
            yield chunk
        else:
            return
        # A callback that has changed the arrays will do so again, so nothing more is loaded early.
        del chunk
        self._last_epoch = None
        self._drop_prefetched()
        jobs = self._static_jobs(range(self._epoch, self._epoch + 1), step)
        yield from stack.enter_context(self._prefetch(jobs))

    def _preprocessed_if_needed(
        self,
        source: HubArraySource,
        chunks: Iterator[list[Batch]],
        step: int,
        stack: contextlib.ExitStack,
    ) -> Iterator[list[Batch]]:
        while not source.has_preprocessor():
            chunk = next(chunks)
            step += len(chunk)
            yield chunk
        self._last_epoch = None
        self._drop_prefetched()
        stack.close()
        batches = stack.enter_context(source.epoch(self._epoch, step))
        yield from self._streamed(source.preprocessed(batches), stack)

    def _drop_prefetched(self) -> None:
        self._across_epochs, self._is_within_epoch = None, False
        self._cleanup.close()

    def _streamed(
        self, stream: Iterator[HostBatch], stack: contextlib.ExitStack
    ) -> Iterator[list[Batch]]:
        source, engine, closed = self._source, self._engine, threading.Event()

        def results(prepare: Callable[[Turn, HostBatch], Any], at_end: Any) -> Iterator[Any]:
            def read(turn: Turn) -> Any:
                batch = None if closed.is_set() else next(stream, None)
                return at_end if batch is None else prepare(turn, batch)

            jobs = in_turns(lambda turn: self._timed(functools.partial(read, turn))())
            prefetched = stack.enter_context(self._prefetch(jobs))
            stack.callback(closed.set)  # jobs that wait for their turn must not hold up the end
            return itertools.chain(self._until_ending(prefetched), itertools.repeat(at_end))

        if not isinstance(source, WorkerSource):
            return results(lambda turn, batch: turn.place(batch, engine), [])
        staged = results(lambda _, batch: source.stage(batch, engine), StagedBatch())
        return (source.agree(own, self._unrecorded_engine) for own in staged)

    def _until_ending(self, results: Iterator[Any]) -> Iterator[Any]:
        try:
            yield from results
        except Exception:
            if not self._is_ending():
                raise

    def _static_jobs(self, epochs: range, skip: int) -> Iterator[Job]:
        for epoch in epochs:
            with self._source.epoch(epoch, skip) as batches:
                for _, group in itertools.groupby(batches, lambda batch: batch.batch_size):
                    while chunk := list(itertools.islice(group, self._batches_per_chunk)):
                        is_early = self._data_may_change and epoch > self._epoch
                        place = EarlyChunk.place if is_early else place_together
                        yield self._timed(functools.partial(place, chunk, self._engine))
            yield list  # returns the empty chunk
            skip = 0

    def _timed(self, job: Job) -> Job:
        return self._recorder.timed_job(job) if self._recorder else job

    def _prefetch(self, jobs: Iterator[Job]) -> AbstractContextManager[Iterator[list[Batch]]]:
        if not self._threads:
            return contextlib.nullcontext(job() for job in jobs)
        # The threads' names are the lanes of timeline.csv.
        executor = ThreadPoolExecutor(self._threads, thread_name_prefix="kmgpu-feeder")
        self._read_ahead = ReadAhead(jobs, executor, self._depth)
        return self._read_ahead
