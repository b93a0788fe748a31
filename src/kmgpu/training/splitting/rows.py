"""Moves tensors between one replica's shard and the whole batch."""

from typing import Any

import keras
import numpy as np
from keras import ops

from kmgpu.engines.protocol import Collectives, Tensor
from kmgpu.keras_hooks import carry_annotations
from kmgpu.training.layout import Layout


def is_tensor(value: Any) -> bool:
    return ops.is_tensor(value) and not isinstance(value, keras.Variable)


def entries_per_row(value: Any, rows: int) -> int:
    """1 for a tensor with a first axis of `rows`, k if that was folded with k steps, else 0."""
    if not is_tensor(value) or len(value.shape) == 0:
        return 0
    length = value.shape[0]
    if length is None:
        return 1
    return length // rows if length % rows == 0 else 0


class Rows:
    def __init__(self, collectives: Collectives, rows: int) -> None:
        self.collectives = collectives
        self.layout = Layout(rows, collectives.size)
        self._trace = collectives.trace()
        # A tensor moved one way and back needs no collective. Entries keep their keys alive.
        self._shards: dict[int, tuple[Tensor, Tensor]] = {}
        self._wholes: dict[int, tuple[Tensor, Tensor]] = {}

    def reachable(self) -> bool:
        """False inside a loop or a branch."""
        return self.collectives.trace() == self._trace

    def real(self, like: Tensor) -> Tensor:
        """Whether each row of a shard is real, shaped to broadcast against it."""
        repeats = max(entries_per_row(like, self.layout.width), 1)
        real = self.collectives.pick(np.repeat(self.layout.real, repeats, axis=1))
        return ops.reshape(real, (-1,) + (1,) * (len(like.shape) - 1))

    def without_padding(self, shard: Tensor) -> Tensor:
        """The shard with zeros for padding."""
        if not self.layout.padded:
            return shard
        return ops.where(self.real(shard), shard, ops.zeros_like(shard))

    def whole(self, shard: Tensor) -> Tensor:
        """The real rows of all replicas, in the order of the batch."""
        if self.layout.replicas == 1 or not entries_per_row(shard, self.layout.width):
            return shard
        if id(shard) not in self._wholes:
            whole = self.collectives.gather(shard)
            if self.layout.padded:
                slots = _unfold(self.layout.real_slots, entries_per_row(shard, self.layout.width))
                whole = self.collectives.take(whole, slots)
            self._pair(shard, whole)
        return carry_annotations(shard, self._wholes[id(shard)][1], self.whole)

    def shard(self, whole: Tensor) -> Tensor:
        """This replica's rows of a tensor that every replica has."""
        if self.layout.replicas == 1 or not entries_per_row(whole, self.layout.rows):
            return whole
        if id(whole) not in self._shards:
            sources = _unfold(self.layout.sources, entries_per_row(whole, self.layout.rows))
            self._pair(self.collectives.take(whole, self.collectives.pick(sources)), whole)
        return carry_annotations(whole, self._shards[id(whole)][1], self.shard)

    def _pair(self, shard: Tensor, whole: Tensor) -> None:
        self._wholes[id(shard)] = (shard, whole)
        self._shards[id(whole)] = (whole, shard)


def _unfold(rows: np.ndarray, entries: int) -> np.ndarray:
    indices = rows[..., None] * entries + np.arange(entries)
    return indices.reshape(*rows.shape[:-1], -1).astype("int32")
