"""Random draws on a replica, and their stand-ins for the self-check."""

import inspect
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from kmgpu.engines.protocol import Collectives, Tensor

# Far apart, so that no replica's stream is that of a layer with a neighbouring seed.
_SEED_STRIDE = 0x3C6EF35F


def seed_for_replica(seed: Tensor, collectives: Collectives) -> Tensor:
    offsets = np.arange(collectives.size)[:, None] * [_SEED_STRIDE, 0] % 2**32
    return seed + collectives.pick(offsets.astype(keras.backend.standardize_dtype(seed.dtype)))


def draw_arguments(function: Callable, args: tuple, kwargs: dict) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def draws_for_each_row(arguments: dict[str, Any], rows: int) -> bool:
    """False for a draw that the rows of a batch share, which the replicas must share too."""
    shape = arguments.get("shape", arguments.get("noise_shape"))
    if not isinstance(shape, list | tuple) and type(shape).__name__ != "TensorShape":
        return True
    first = shape[0] if len(shape) else 1  # type: ignore[arg-type,index]
    return not isinstance(first, int) or first % rows == 0


def fixed_draw(name: str, arguments: dict[str, Any], drawn: Tensor) -> Tensor:
    """A possible outcome of a draw that is the same for every row, wherever the row is."""
    if name == "dropout":
        return arguments["inputs"]
    if name == "categorical":
        value = ops.argmax(arguments["logits"], axis=-1, keepdims=True)
    elif name == "uniform":
        low, high = (ops.cast(arguments[end], drawn.dtype) for end in ("minval", "maxval"))
        value = low + (high - low) * 0.7
    elif name in ("normal", "truncated_normal"):
        mean, stddev = (ops.cast(arguments[part], drawn.dtype) for part in ("mean", "stddev"))
        value = mean + stddev * 0.5
    else:
        value = {"randint": arguments.get("minval"), "binomial": arguments.get("counts")}.get(
            name, 0.7
        )
    return ops.zeros_like(drawn) + ops.cast(value, drawn.dtype)
