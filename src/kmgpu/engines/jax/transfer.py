"""Copies rows from the host to the devices."""

import threading

import jax
import numpy as np

from kmgpu.engines.protocol import HostRows, Tree


class Transfer:
    def __init__(self, sharding: jax.sharding.Sharding, on_cpu: bool) -> None:
        self._sharding = sharding
        self._on_cpu = on_cpu
        self._thread = threading.local()

    def __call__(self, data: Tree) -> Tree:
        if self._on_cpu:  # a CPU device adopts the host's buffer, which cannot be used again
            return jax.device_put(jax.tree.map(_copy, data), self._sharding)
        leaves, structure = jax.tree.flatten(data)
        staged = [_copy(rows, self._buffer(index, rows)) for index, rows in enumerate(leaves)]
        return structure.unflatten(jax.block_until_ready(jax.device_put(staged, self._sharding)))

    def _buffer(self, index: int, rows: HostRows) -> np.ndarray:
        """This thread's buffer for one input: fresh memory would fault on every page."""
        buffers = vars(self._thread)
        buffer = buffers.get(str(index))
        if buffer is None or (buffer.shape, buffer.dtype) != (rows.shape, rows.dtype):
            buffer = buffers[str(index)] = np.empty(rows.shape, rows.dtype)
        return buffer


def _copy(rows: HostRows, out: np.ndarray | None = None) -> np.ndarray:
    if rows.dtype.kind in "OSU":
        raise TypeError(
            f"JAX cannot take an input of type {rows.dtype}. Turn strings into numbers in the "
            "input pipeline, or use KERAS_BACKEND=tensorflow."
        )
    return rows.copy(out)
