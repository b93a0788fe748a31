"""A convolution with few channels as a wider one, over groups of neighbouring pixels.

With channels last, a row of pixels is also a shorter row of groups, so nothing is copied. The wide
kernel is mostly zeros, but cuDNN's tiles would have been as empty. A card with less arithmetic for
each byte than Hopper would pay for the zeros.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

_TAPS = 3
# Channels times filters of the wide kernel, up to which its zeros were measured to cost nothing.
_MOST_PAIRS = 24 * 256
# Tensor cores take channels in multiples of this.
_ALIGNMENT = 8


def conv(x: jax.Array, kernel: jax.Array, padding: str) -> jax.Array | None:
    """Takes images with channels last, at a stride of 1. None if folding would gain nothing."""
    group = _group(x.shape, kernel.shape, padding)
    return _folded(x, kernel, padding, group) if group else None


def _group(images: tuple[int, ...], kernel: tuple[int, ...], padding: str) -> int | None:
    """How many pixels to take as one, if any."""
    _, height, width, channels = images
    if kernel[:-1] != (_TAPS, _TAPS, channels) or min(height, width) < _TAPS:
        return None
    out_width = {"same": width, "valid": width - _TAPS + 1}.get(padding, 1)
    for group in (8, 4, 2):
        whole = width % group == out_width % group == group * channels % _ALIGNMENT == 0
        if whole and group**2 * channels * kernel[-1] <= _MOST_PAIRS:
            return group
    return None


@functools.partial(jax.jit, static_argnums=(2, 3))  # layers of one shape are traced once
def _folded(x: jax.Array, kernel: jax.Array, padding: str, group: int) -> jax.Array:
    batch, height, width, channels = x.shape
    rows, taps, _, filters = kernel.shape
    vertical, (left, right) = lax.padtype_to_pads((height, width), (rows, taps), (1, 1), padding)
    out_width = width + left + right - taps + 1
    # A group of outputs reads this many groups on either side of its own.
    before, after = -(-left // group), -(-(taps - 1 - left) // group)
    span = before + 1 + after

    def for_output(place: int) -> jax.Array:
        start = before * group + place - left
        return jnp.pad(kernel, [(0, 0), (start, span * group - start - taps), (0, 0), (0, 0)])

    wide = jnp.stack([for_output(place) for place in range(group)], axis=3)
    y = lax.conv_general_dilated(
        x.reshape(batch, height, width // group, group * channels),
        wide.reshape(rows, span, group * channels, group * filters),
        window_strides=(1, 1),
        padding=[vertical, (before, after - (width - out_width) // group)],
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )
    return y.reshape(batch, y.shape[1], out_width, filters)
