"""A convolution whose windows do not overlap, as in a vision transformer, as a matrix product.

cuDNN has only slow kernels for the three channels of an image.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import keras

from kmgpu.engines.jax.kernels.operations import is_16_bit
from kmgpu.engines.protocol import Tensor

# Tensor cores take channels in multiples of 8.
_MOST_CHANNELS = 7


def conv(
    stock: Callable,
    inputs: Tensor,
    kernel: Tensor,
    strides: Any = 1,
    padding: str = "valid",
    data_format: str | None = None,
    dilation_rate: Any = 1,
) -> Tensor:
    is_plain = (
        is_16_bit(inputs) and inputs.ndim == 4 and {*keras.tree.flatten(dilation_rate)} == {1}
    )
    if is_plain and padding in ("valid", "same"):
        first = (data_format or keras.config.image_data_format()) == "channels_first"
        x = jnp.moveaxis(inputs, 1, -1) if first else inputs
        weights = keras.ops.convert_to_tensor(kernel)
        steps = (strides, strides) if isinstance(strides, int) else tuple(strides)
        if weights.dtype == x.dtype and _cuts_patches(x.shape, weights.shape, steps):
            y = _patches(x, *steps) @ weights.reshape(-1, weights.shape[-1])
            y = y.reshape(len(x), x.shape[1] // steps[0], x.shape[2] // steps[1], -1)
            return jnp.moveaxis(y, -1, 1) if first else y
    return stock(inputs, kernel, strides, padding, data_format, dilation_rate)


def _cuts_patches(images: tuple[int, ...], kernel: tuple[int, ...], steps: tuple[int, ...]) -> bool:
    _, height, width, channels = images
    if kernel[:-1] != (*steps, channels) or min(steps) == 1 or channels > _MOST_CHANNELS:
        return False
    return height % steps[0] == width % steps[1] == 0


def _patches(x: Tensor, rows: int, columns: int) -> Tensor:
    """A matrix with the values of one patch in each row."""
    batch, height, width, channels = x.shape
    grid = x.reshape(batch, height // rows, rows, width // columns, columns * channels)
    return grid.swapaxes(2, 3).reshape(-1, rows * columns * channels)
