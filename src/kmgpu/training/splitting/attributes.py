"""Keeps each replica's tensors on a layer's attributes apart from the other replicas'."""

from collections.abc import Callable
from typing import Any

import keras

from kmgpu.engines.protocol import Collectives, Tensor, Tree


class KeepingAttributes:
    """Collectives after which `layers` have the attributes they had before.

    TensorFlow traces the other replicas during a collective, on these very layer objects.
    """

    def __init__(self, collectives: Collectives, layers: list[keras.Layer]) -> None:
        self._collectives = collectives
        self._layers = layers

    def __getattr__(self, name: str) -> Any:
        return getattr(self._collectives, name)

    def sum(self, tensors: Tree) -> Tree:
        return self._keeping(self._collectives.sum, tensors)

    def gather(self, tensor: Tensor) -> Tensor:
        return self._keeping(self._collectives.gather, tensor)

    def _keeping(self, collective: Callable, value: Tree) -> Tree:
        kept = [(layer, dict(vars(layer))) for layer in self._layers]
        result = collective(value)
        for layer, attributes in kept:
            vars(layer).update(attributes)
        return result
