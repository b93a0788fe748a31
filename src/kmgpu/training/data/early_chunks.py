"""Chunks that are copied before their epoch begins, while a callback may still change the arrays.

Each keeps hashes of what was copied. Comparing those with the arrays takes far less time than
starting to prefetch only once the callbacks have run.
"""

import math
import mmap
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import NamedTuple, Self

import keras
import numpy as np
import xxhash

from kmgpu.engines.protocol import Batch, Engine
from kmgpu.training.data.batches import HostBatch, LazySamples, place_together

# Small enough to give every thread a piece of one chunk, and to stay in a core's cache.
PIECE_BYTES = 2**21


class _Piece(NamedTuple):
    samples: LazySamples
    hash: bytes


@dataclass(frozen=True)
class EarlyChunk:
    batches: list[Batch]
    pieces: list[_Piece]

    @staticmethod
    def suits(batch: HostBatch) -> bool:
        arrays = (array for array in keras.tree.flatten(batch.arrays) if array is not None)
        return all(
            isinstance(array, np.ndarray) and not array.dtype.hasobject and not _is_mapped(array)
            for array in arrays
        )

    @classmethod
    def place(cls, batches: list[HostBatch], engine: Engine) -> Self:
        pieces: list[_Piece] = []
        placed = place_together(batches, engine, lambda *copy: pieces.extend(_pieces_of(*copy)))
        return cls(placed, pieces)

    def is_unchanged(self, executor: Executor, threads: int) -> bool:
        """Whether the arrays still hold what is on the devices."""
        shares = (self.pieces[first::threads] for first in range(threads))
        return all(executor.map(_are_unchanged, shares))


def _pieces_of(samples: LazySamples, copied: np.ndarray) -> Iterator[_Piece]:
    """It hashes the copy, since a callback may be changing the array at that moment."""
    indices = samples.indices.ravel()
    rows = copied.reshape(len(indices), math.prod(samples.array.shape[1:]))
    count = max(1, PIECE_BYTES // max(rows[0].nbytes, 1))
    for start in range(0, len(rows), count):
        part = LazySamples(samples.array, indices[start : start + count], samples.dtype)
        yield _Piece(part, _hash(rows[start : start + count]))


def _is_mapped(owner: object) -> bool:
    """Reading such an array kills the process if a callback is writing its file anew."""
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return isinstance(owner, mmap.mmap)


def _are_unchanged(pieces: list[_Piece]) -> bool:
    sizes = [math.prod(samples.shape) * samples.dtype.itemsize for samples, _ in pieces]
    buffer = np.empty(max(sizes, default=0), "uint8")  # fresh memory would fault on every page
    return all(
        _hash(samples.copy(buffer[:size].view(samples.dtype).reshape(samples.shape))) == expected
        for (samples, expected), size in zip(pieces, sizes, strict=True)
    )


def _hash(array: np.ndarray) -> bytes:
    hasher = xxhash.xxh3_128()
    hasher.update(array.reshape(-1).view("uint8").data)  # the one-call form may hold Python's lock
    return hasher.digest()
