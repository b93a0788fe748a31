"""The gradient of cross-entropy, as a Pallas kernel that writes it over the logits.

XLA's own kernel gives the gradient a second array of that size, at the peak of a step's memory.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from kmgpu.engines.jax.kernels.pallas_call import triton_call

_BLOCK = 4096  # columns


def over_logits(
    logits: jax.Array, labels: jax.Array, totals: jax.Array, d_losses: jax.Array, classes: int
) -> tuple[jax.Array]:
    """`totals` has each row's log-sum-exp. Columns beyond `classes` are padding."""
    rows, width = logits.shape

    def cross_entropy_gradient(row: Any, label: Any, total: Any, d_loss: Any, d_row: Any) -> None:
        own_label, own_total, factor = label[0], total[0], d_loss[0]

        def write(start: Any, size: int) -> None:
            columns = start + lax.iota("int32", size)
            shifted = row[pl.ds(start, size)].astype("float32") - own_total
            softmax = jnp.where(columns < classes, jnp.exp(shifted), 0)
            slopes = jnp.where(columns == own_label, softmax - 1, softmax)
            d_row[pl.ds(start, size)] = (slopes * factor).astype(d_row.dtype)

        blocks, rest = divmod(width, _BLOCK)
        if blocks:
            lax.fori_loop(0, blocks, lambda index, _: write(index * _BLOCK, _BLOCK), None)
        while rest:  # Triton reads only powers of two
            size = 1 << (rest.bit_length() - 1)
            write(width - rest, size)
            rest -= size

    whole_row = pl.BlockSpec((None, width), lambda row: (row, 0))
    number = pl.BlockSpec((1,), lambda row: (row,))
    call = triton_call(
        cross_entropy_gradient,
        warps=8,
        stages=1,
        grid=(rows,),
        in_specs=[whole_row, number, number, number],
        out_specs=whole_row,
        out_shape=jax.ShapeDtypeStruct(logits.shape, logits.dtype),
        input_output_aliases={0: 0},
    )
    return (call(logits, labels, totals, d_losses),)
