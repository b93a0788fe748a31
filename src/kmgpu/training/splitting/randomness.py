"""Random draws on a replica, and their stand-ins for the self-check."""

import inspect
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from kmgpu.engines.protocol import Collectives, Tensor
from kmgpu.training.splitting.rows import Rows, entries_per_row

# Far apart, so that no replica's stream is that of a layer with a neighbouring seed.
_SEED_STRIDE = 0x3C6EF35F
_GOLDEN_RATIO = (5**0.5 - 1) / 2
_QUANTILE = 0.7


def seed_for_replica(seed: Tensor, collectives: Collectives) -> Tensor:
    offsets = np.arange(collectives.size)[:, None] * [_SEED_STRIDE, 0] % 2**32
    return seed + collectives.pick(offsets.astype(keras.backend.standardize_dtype(seed.dtype)))


def quantile_of_each_row(drawn: Tensor, rows: Rows, split: bool) -> Tensor:
    """Unlike for each row of the batch, so that a random reordering of the rows shows."""
    layout = rows.layout
    if entries_per_row(drawn, layout.width if split else layout.rows) != 1 or not drawn.shape[0]:
        return _QUANTILE
    table = ((_QUANTILE + _GOLDEN_RATIO * np.arange(layout.rows)) % 1).astype("float32")
    quantiles = rows.collectives.pick(table[layout.sources]) if split else table
    return ops.reshape(quantiles, (-1,) + (1,) * (len(drawn.shape) - 1))


class Draw:
    """A call to one of Keras's random functions."""

    def __init__(self, function: Callable, args: tuple, kwargs: dict) -> None:
        bound = inspect.signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        self._name, self._arguments = function.__name__, bound.arguments
        self.seed = self._arguments["seed"]

    @property
    def is_random(self) -> bool:
        """A constant seed gives the same numbers at every step."""
        return not isinstance(self.seed, int | np.integer) and self._arguments.get("rate") != 0

    def may_span(self, rows: int) -> bool:
        """Whether the shape of the random numbers could have an axis of rows."""
        lengths = self._lengths()
        return any(not isinstance(n, int | np.integer) or n % rows == 0 for n in lengths)

    def _lengths(self) -> list[Any]:
        given = self._arguments
        if self._name == "shuffle":
            return [np.shape(given["x"])[given["axis"]]]
        if self._name == "categorical":
            return list(given["logits"].shape[:-1])
        shape = given.get("shape", given.get("noise_shape"))
        if shape is None:
            return list(given["inputs"].shape)
        if ops.is_tensor(shape) or isinstance(shape, int):
            return [shape]
        if self._name == "dropout":  # None stands for the input's own length
            pairs = zip(shape, given["inputs"].shape, strict=False)
            return [own if length is None else length for length, own in pairs]
        return list(shape)

    def stand_in(self, drawn: Tensor, quantile: Tensor = _QUANTILE) -> Tensor:
        """A possible outcome that does not depend on the seed."""
        name, given = self._name, self._arguments
        if name == "dropout":
            return given["inputs"]
        if name == "shuffle":
            return ops.flip(given["x"], given["axis"])
        if name == "categorical":
            value = ops.argmax(given["logits"], axis=-1, keepdims=True)
        elif name in ("uniform", "randint"):
            low, high = (ops.cast(given[end], "float32") for end in ("minval", "maxval"))
            value = low + (high - low) * quantile
        elif name in ("normal", "truncated_normal"):
            mean, stddev = (ops.cast(given[part], "float32") for part in ("mean", "stddev"))
            value = mean + stddev * (2 * quantile - 1)
        else:
            value = given.get("counts", quantile)
        return ops.zeros_like(drawn) + ops.cast(value, drawn.dtype)
