"""Which layers of a model need the whole batch."""

from dataclasses import dataclass, field, replace
from typing import Literal

import keras

# (the layer's id, how often it was called before, which side of the call)
CallKey = tuple[int, int, Literal["in", "out"]]
# (the layer's id, how often it has drawn before)
DrawKey = tuple[int, int]


@dataclass(frozen=True)
class Plan:
    # Ids of layers whose own code every replica runs on the whole batch. The layers that they
    # call are split again.
    whole: frozenset[int] = frozenset()
    # For each tensor in each call, `entries_per_row`. A shape alone can match by chance.
    row_entries: dict[CallKey, list[int]] = field(default_factory=dict)
    # Random draws that all rows share, so that the replicas must share them too.
    shared_draws: frozenset[DrawKey] = frozenset()
    # Positions of the trainable weights in which every replica makes the same look-ups.
    shared_lookups: frozenset[int] = frozenset()
    # Layers not known to treat rows independently.
    suspects: tuple[keras.Layer, ...] = ()

    def with_whole(self, layers: list[keras.Layer]) -> "Plan":
        return replace(self, whole=self.whole | set(map(id, layers)))
