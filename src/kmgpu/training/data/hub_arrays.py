"""The `Source` for a KerasHub task with no preprocessor: the arrays behind its pipeline."""

from collections.abc import Iterator
from dataclasses import replace

import keras
import numpy as np

from kmgpu.keras_compat.hub_input import BatchedArrays
from kmgpu.training.data.arrays import ArraySource
from kmgpu.training.data.batches import HostBatch
from kmgpu.training.data.protocol import InputOptions
from kmgpu.training.data.streams import BatchReader


class HubArraySource(ArraySource):
    """Like the pipeline, it does not shuffle, cast floats, or repeat weights for each output."""

    def __init__(self, found: BatchedArrays, options: InputOptions) -> None:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(found.data)
        in_order = replace(options, batch_size=found.batch_size, shuffle=False)
        super().__init__(x, y, sample_weight, in_order)
        self._found, self._reader = found, BatchReader(None, options.keeps_sparse)

    def has_preprocessor(self) -> bool:
        """A callback may give the task one at any time."""
        return self._found.task.preprocessor is not None

    def preprocessed(self, batches: Iterator[HostBatch]) -> Iterator[HostBatch]:
        """What KerasHub's pipeline makes of these batches."""
        return self._reader.read(self._found.preprocess(batch.to_numpy()) for batch in batches)

    def _batch(self, indices: np.ndarray) -> HostBatch:
        return HostBatch(self._found.data, indices)
