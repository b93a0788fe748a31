"""A convolution whose windows do not overlap, as in a vision transformer, as a matrix product.

cuDNN has only slow kernels for the three channels of an image.
"""

import jax

# Tensor cores take channels in multiples of 8.
_MOST_CHANNELS = 7


def conv(x: jax.Array, kernel: jax.Array, steps: tuple[int, ...], padding: str) -> jax.Array | None:
    """Takes images with channels last. None unless the windows cut them into whole patches."""
    if padding not in ("valid", "same") or not _cuts_patches(x.shape, kernel.shape, steps):
        return None
    y = _patches(x, *steps) @ kernel.reshape(-1, kernel.shape[-1])
    return y.reshape(len(x), x.shape[1] // steps[0], x.shape[2] // steps[1], -1)


def _cuts_patches(images: tuple[int, ...], kernel: tuple[int, ...], steps: tuple[int, ...]) -> bool:
    _, height, width, channels = images
    if kernel[:-1] != (*steps, channels) or min(steps) == 1 or channels > _MOST_CHANNELS:
        return False
    return height % steps[0] == width % steps[1] == 0


def _patches(x: jax.Array, rows: int, columns: int) -> jax.Array:
    """A matrix with the values of one patch in each row."""
    batch, height, width, channels = x.shape
    grid = x.reshape(batch, height // rows, rows, width // columns, columns * channels)
    return grid.swapaxes(2, 3).reshape(-1, rows * columns * channels)
