"""Chooses among forms of attention while the step runs, and stores little for the backward pass.

When JAX differentiates `lax.switch`, each branch writes whatever any branch stores. The fast forms
would then fill a mask, or all the attention weights, with zeros in every layer.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from kmgpu.engines.protocol import Tree


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def switch(forms: Sequence[Callable], index: jax.Array, masks: Tree, *inputs: jax.Array) -> Tree:
    """`forms[index](masks, query, key, value)`."""
    return lax.switch(index, forms, masks, *inputs)


def _forward(forms: Sequence[Callable], index: jax.Array, masks: Tree, *inputs: jax.Array) -> tuple:
    def run(form: Callable) -> tuple[jax.Array, jax.Array]:
        outputs, pull_back = jax.vjp(functools.partial(form, masks), *inputs)
        stored = jax.tree.leaves(pull_back)
        if (at := _place_of_totals(stored, outputs)) is not None:
            return outputs, stored[at]
        return outputs, jnp.zeros(_shape_of_totals(outputs), "float32")

    outputs, totals = lax.switch(index, [functools.partial(run, form) for form in forms])
    return outputs, (index, masks, inputs, outputs, totals)


def _backward(forms: Sequence[Callable], saved: tuple, d_outputs: jax.Array) -> tuple:
    index, masks, inputs, outputs, totals = saved

    def run(form: Callable) -> tuple[jax.Array, ...]:
        # cuDNN needs only the outputs and the totals, so XLA drops this second forward pass.
        again, pull_back = jax.vjp(functools.partial(form, masks), *inputs)
        stored, structure = jax.tree.flatten(pull_back)
        if (at := _place_of_totals(stored, outputs)) is not None:
            stored[at] = totals
        return structure.unflatten(outputs if it is again else it for it in stored)(d_outputs)

    return None, None, *lax.switch(index, [functools.partial(run, form) for form in forms])


switch.defvjp(_forward, _backward)


def _shape_of_totals(outputs: jax.Array) -> tuple[int, int, int]:
    """cuDNN stores the logarithm of each softmax's denominator."""
    samples, queries, heads, _ = outputs.shape
    return samples, heads, queries


def _place_of_totals(stored: list, outputs: jax.Array) -> int | None:
    wanted = _shape_of_totals(outputs), jnp.float32
    return next((i for i, it in enumerate(stored) if (it.shape, it.dtype) == wanted), None)
