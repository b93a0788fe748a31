"""Chooses the faster form of a 16-bit convolution over images with few channels, if it has one."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import keras

from kmgpu.engines.jax.kernels import folding, patches
from kmgpu.engines.jax.kernels.operations import is_16_bit
from kmgpu.engines.protocol import Tensor


def conv(
    stock: Callable,
    inputs: Tensor,
    kernel: Tensor,
    strides: Any = 1,
    padding: str = "valid",
    data_format: str | None = None,
    dilation_rate: Any = 1,
) -> Tensor:
    if is_16_bit(inputs) and inputs.ndim == 4 and {*keras.tree.flatten(dilation_rate)} == {1}:
        first = (data_format or keras.config.image_data_format()) == "channels_first"
        x = jnp.moveaxis(inputs, 1, -1) if first else inputs  # XLA only changes its layout
        y = _faster(x, keras.ops.convert_to_tensor(kernel), strides, padding)
        if y is not None:
            return jnp.moveaxis(y, -1, 1) if first else y
    return stock(inputs, kernel, strides, padding, data_format, dilation_rate)


def _faster(x: jax.Array, kernel: jax.Array, strides: Any, padding: str) -> jax.Array | None:
    if kernel.dtype != x.dtype:
        return None
    steps = (strides, strides) if isinstance(strides, int) else tuple(keras.tree.flatten(strides))
    if set(steps) == {1}:
        return folding.conv(x, kernel, padding)
    return patches.conv(x, kernel, steps, padding)
