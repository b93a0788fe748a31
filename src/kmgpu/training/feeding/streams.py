"""Inputs that give their batches in an order of their own: tf.data, generators, DataLoaders."""

import contextlib
import itertools
from collections.abc import Iterator
from types import GeneratorType
from typing import Any

import keras
import numpy as np

from kmgpu.keras_hooks import get_data_adapter
from kmgpu.training.feeding.arrays import as_array, weights_of_classes
from kmgpu.training.feeding.batches import HostBatch, Order, count_rows, map_present


class StreamSource:
    can_seek = False
    is_static = False
    identity = "stream"

    def __init__(self, stream: Any, *, steps: int | None, class_weight: dict | None) -> None:
        if "RaggedTensorSpec" in repr(getattr(stream, "element_spec", "")):
            raise TypeError("Ragged tensors are not supported. Pad them, and mask the padding.")
        if isinstance(stream, GeneratorType):
            stream = _with_first_batches_copied(stream)
        self._adapter = get_data_adapter(stream)
        self._class_weight = class_weight
        self._steps_asked = steps
        self._current: Iterator[HostBatch] | None = None
        self._taken = 0
        self._sample: HostBatch | None = None
        self.steps: int | None = steps or self._adapter.num_batches

    def sample(self) -> HostBatch:
        if self._sample is None:
            batches = self._open()
            self._sample = next(batches, None)
            if self._sample is None:
                raise ValueError("The input has no rows.")
            self._current = itertools.chain([self._sample], batches)
        return self._sample

    def start_at(self, order: Order, epoch: int) -> None:
        if self._taken:
            self._current = None

    @contextlib.contextmanager
    def epoch(self, epoch: int, skip: int = 0) -> Iterator[Iterator[HostBatch]]:
        yield self._take()

    def _take(self) -> Iterator[HostBatch]:
        """With `steps`, an epoch carries on where the last one stopped, as in Keras."""
        batches = self._current or self._open()
        self._current, before = None, self._taken
        for batch in itertools.islice(batches, self._steps_asked):
            self._taken += 1
            yield batch
        whole_epoch = self._taken - before == self._steps_asked
        if whole_epoch and self._taken != self._adapter.num_batches:
            self._current = batches
        else:
            self._taken = 0

    def _open(self) -> Iterator[HostBatch]:
        self._taken = 0
        return host_batches(self._adapter.get_numpy_iterator(), self._class_weight)


def _with_first_batches_copied(generator: Iterator[Any]) -> Iterator[Any]:
    """Keras's adapter keeps two batches, and a generator may fill one buffer again and again."""
    for batch in itertools.islice(generator, 2):
        yield map_present(lambda x: x.copy() if isinstance(x, np.ndarray) else x, batch)
    # Not `yield from`, which would close the user's generator along with this one.
    for batch in generator:
        yield batch


def host_batches(batches: Iterator[Any], class_weight: dict | None) -> Iterator[HostBatch]:
    """Check each streamed batch, and pass over those with no rows."""
    for batch in batches:
        data = map_present(as_array, tuple(batch) if isinstance(batch, list) else batch)
        rows = count_rows(data)
        if rows and class_weight is not None:
            x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
            data = (x, y, weights_of_classes(y, sample_weight, class_weight))
        if rows:
            yield HostBatch(data, np.arange(rows))
