"""Which rows of a batch go to which device."""

import functools
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Layout:
    """Shards of equal shape, since one program runs on every device.

    Rows are dealt as evenly as possible, in order. A short shard is filled with one copy of a
    real row, which cannot overflow as invented values could. So only a shard's last row can be
    padding, and an empty shard is that row alone.
    """

    rows: int
    replicas: int

    @property
    def width(self) -> int:
        """Rows in a shard, padding included."""
        return -(-self.rows // self.replicas)

    @property
    def padded(self) -> bool:
        return self.rows % self.replicas != 0

    @functools.cached_property
    def real(self) -> np.ndarray:
        """[replica, slot]: whether the slot holds a row of its own."""
        counts = self.rows // self.replicas + (np.arange(self.replicas) < self.rows % self.replicas)
        return np.arange(self.width) < counts[:, None]

    @functools.cached_property
    def sources(self) -> np.ndarray:
        """[replica, slot]: the row of the batch in that slot."""
        return self.real.cumsum().reshape(self.real.shape) - 1

    @functools.cached_property
    def real_slots(self) -> np.ndarray:
        """Where the batch's rows are when the shards are joined."""
        return np.flatnonzero(self.real)
