"""Batches on the host, and how they are copied to the devices."""

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np

from kmgpu import cluster
from kmgpu.engines.batch_sharding import BatchSharding
from kmgpu.engines.protocol import Batch, Engine, PartlySharded, Tree
from kmgpu.keras_compat.data import convert_to_sliceable, for_backend

# One thread copies a few GB a second, so a batch for many GPUs is gathered by several.
BYTES_PER_THREAD = 64 * 2**20
_MOST_THREADS = 16

# Is called with the samples of one array and their copy, once that is complete.
OnCopy = Callable[["LazySamples", np.ndarray], None]


@dataclass(frozen=True, slots=True)
class LazySamples:
    """Samples of an array, read only when copied, so that a memory map is never loaded in full."""

    array: Any
    indices: np.ndarray
    dtype: np.dtype
    on_copy: OnCopy | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.indices.shape, *self.array.shape[1:])

    def copy(self, out: np.ndarray | None = None) -> np.ndarray:
        copied = self._copy_on_threads(out)
        if self.on_copy:
            self.on_copy(self, copied)
        return copied

    def _copy_on_threads(self, out: np.ndarray | None) -> np.ndarray:
        size = math.prod(self.shape) * self.dtype.itemsize
        if size < 2 * BYTES_PER_THREAD or not isinstance(self.array, np.ndarray):
            return self._copy(out)
        threads = min(size // BYTES_PER_THREAD, _MOST_THREADS, os.cpu_count() or 1)
        out = np.empty(self.shape, self.dtype) if out is None else out
        parts = np.array_split(self.indices.ravel(), threads)
        targets = np.array_split(out.reshape(self.indices.size, *self.array.shape[1:]), threads)
        with ThreadPoolExecutor(threads, thread_name_prefix="kmgpu-gather") as pool:
            list(pool.map(lambda part, to: replace(self, indices=part)._copy(to), parts, targets))
        return out

    def _copy(self, out: np.ndarray | None) -> np.ndarray:
        array = self.array
        if isinstance(array, np.ndarray) and array.flags.c_contiguous and array.dtype == self.dtype:
            # The default mode copies through a second buffer; other layouts would be copied first.
            return np.take(array, self.indices, axis=0, out=out, mode="clip")
        samples = array[self.indices.ravel()]
        if hasattr(samples, "toarray"):  # SciPy's sparse matrices
            samples = samples.toarray()
        samples = samples.reshape(self.shape)
        if out is None:
            return np.ascontiguousarray(samples, self.dtype)
        out[...] = samples
        return out


@dataclass(frozen=True, slots=True)
class Unsharded:
    """An array of a batch that cannot be sharded. Every device gets all of it."""

    array: Any
    reason: str | None  # for a warning; None if sharding it would gain nothing

    def of_samples(self, indices: np.ndarray) -> Any:
        return self.array


@dataclass(frozen=True, slots=True)
class UnshardedSamples(Unsharded):
    """A sparse or ragged input, from which each batch takes its samples."""

    shape: tuple

    def of_samples(self, indices: np.ndarray) -> Any:
        return self.array[indices]

    __getitem__ = of_samples

    @classmethod
    def of(cls, array: Any, reason: str) -> "UnshardedSamples":
        return cls(convert_to_sliceable(array), reason, tuple(array.shape))


@dataclass(frozen=True, slots=True)
class HostBatch:
    """Some samples of a tree of arrays, in Keras's form: `x`, `(x, y)` or `(x, y, weights)`."""

    arrays: Tree
    indices: np.ndarray
    float_dtype: np.dtype | None = None  # Keras casts arrays to floatx, but not streamed batches

    @property
    def batch_size(self) -> int:
        return len(self.indices)

    @property
    def unsharded(self) -> dict[int, Unsharded]:
        """The arrays that cannot be sharded, keyed by their indices in the flattened tree."""
        leaves = enumerate(keras.tree.flatten(self.arrays))
        return {position: leaf for position, leaf in leaves if isinstance(leaf, Unsharded)}

    def resized(self, batch_size: int) -> "HostBatch":
        """The first samples, repeated if there are too few."""
        return HostBatch(self.arrays, np.resize(self.indices, batch_size), self.float_dtype)

    def select(self, indices: np.ndarray, on_copy: OnCopy | None = None) -> Tree:
        """The tree with `LazySamples` for each array, and None for the unsharded ones."""

        def lazy(array: Any) -> LazySamples | None:
            if isinstance(array, Unsharded):
                return None
            floating = array.dtype.kind == "f" or array.dtype.name == "bfloat16"
            if floating and self.float_dtype is not None:
                return LazySamples(array, indices, self.float_dtype, on_copy)
            return LazySamples(array, indices, array.dtype, on_copy)

        return map_present(lazy, self.arrays)

    def to_numpy(self) -> Tree:
        """Copies the samples. The unsharded arrays become None."""
        return map_present(LazySamples.copy, self.select(self.indices))

    @property
    def nbytes(self) -> int:
        leaves = [leaf for leaf in keras.tree.flatten(self.select(self.indices)) if leaf]
        return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves)

    def place(self, engine: Engine) -> Batch:
        return place_together([self], engine)[0]


def place_together(
    batches: Sequence[HostBatch], engine: Engine, on_copy: OnCopy | None = None
) -> list[Batch]:
    """Copies equally large batches of the same arrays to the devices, in one transfer."""
    first, unsharded = batches[0], batches[0].unsharded
    if unsharded and len(batches) > 1:
        return [batch.place(engine) for batch in batches]
    indices = np.stack([batch.indices for batch in batches])
    sharding = BatchSharding(first.batch_size, len(engine.devices))
    if sharding.padded or cluster.worker_count() > 1:  # the other workers' samples are never read
        indices = indices[:, sharding.indices()[engine.local_replicas].ravel()]
    data = first.select(indices, on_copy)
    shapes = _shapes(data)
    if unsharded:
        arrays = {i: for_backend(leaf.of_samples(first.indices)) for i, leaf in unsharded.items()}
        shapes += [(position, _signature(array)) for position, array in arrays.items()]
        data = PartlySharded(data, arrays)
    signature = (first.batch_size, tuple(shapes))
    return [Batch(placed, first.batch_size, signature) for placed in engine.place(data)]


def place_shard(shard: HostBatch, engine: Engine) -> Batch:
    """Copies this worker's part of a global batch, of which all workers have equal parts."""
    data, batch_size = shard.select(shard.indices[None]), shard.batch_size * engine.workers.count
    return Batch(engine.place(data)[0], batch_size, (batch_size, tuple(_shapes(data))))


def _shapes(data: Tree) -> list[tuple]:
    leaves = keras.tree.flatten_with_path(data)
    return [(path, leaf and (leaf.shape[1:], leaf.dtype)) for path, leaf in leaves]


def _signature(array: Any) -> tuple:
    """On JAX, the number of a sparse array's entries is part of its shape."""
    return type(array), tuple(array.shape), array.dtype, getattr(array, "nse", None)


def map_present(function: Callable, *trees: Tree) -> Tree:
    """Maps over the leaves that are not None."""
    return keras.tree.map_structure(function, *trees, none_is_leaf=False)


def x_y_and_weights(data: Tree) -> tuple[Tree, Tree, Tree]:
    """Unpacks a batch. One of more than three parts, for a custom step, counts as `x`."""
    is_long = isinstance(data, tuple | list) and len(data) > 3
    return (data, None, None) if is_long else keras.utils.unpack_x_y_sample_weight(data)


def count_samples(data: Tree) -> int:
    """Returns the length that all arrays in `(x, y, sample_weight)` must share."""
    parts = zip(
        ("x", "y", "sample_weight"), keras.utils.unpack_x_y_sample_weight(data), strict=True
    )
    lengths = []
    for name, part in parts:
        for array in keras.tree.flatten(part):
            if array is not None and not array.shape:
                raise ValueError(f"{name} holds a scalar where an array of samples is needed.")
            if array is not None:
                lengths.append((name, array.shape[0]))
    if len({length for _, length in lengths}) > 1:
        found = ", ".join(f"{name} has {length}" for name, length in lengths)
        raise ValueError(f"All arrays must have the same number of samples, but {found}.")
    return lengths[0][1] if lengths else 0
