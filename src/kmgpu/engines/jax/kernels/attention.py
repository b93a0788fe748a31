"""Attention whose mask goes to cuDNN as a causal flag and as lengths, where that is the same.

Given a mask as an array, cuDNN reads it and computes every score. Given the flag and the lengths,
it skips the masked scores. The mask's values exist only when the step runs, so it chooses then.
"""

import functools
from collections import deque
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from kmgpu.engines.jax.kernels import branches
from kmgpu.engines.jax.kernels.operations import is_16_bit
from kmgpu.engines.jax.private_api import attention_without_bias
from kmgpu.engines.protocol import Tensor

# With fewer scores for each head, checking the mask takes longer than skipping scores saves.
FEWEST_SCORES = 256**2
IMPLEMENTATION = "cudnn"


class RepeatedHeads:
    """Grouped-query attention repeats the heads of its keys and values. cuDNN needs no copies."""

    def __init__(self) -> None:
        self._latest: deque[tuple[jax.Array, jax.Array]] = deque(maxlen=2)  # copies and originals

    def repeat(self, stock: Callable, x: Tensor, repeats: Any, axis: int | None = None) -> Tensor:
        copies = stock(x, repeats, axis=axis)
        if is_16_bit(x) and x.ndim == 4 and axis in (2, -2) and isinstance(repeats, int):
            self._latest.append((copies, x))
        return copies

    def originals(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """The two before they were repeated, if both just were, and alike."""
        found = [x for given in (key, value) for copies, x in self._latest if copies is given]
        self._latest.clear()
        if len(found) == 2 and found[0].shape == found[1].shape:
            return found[0], found[1]
        return key, value


def dot_product_attention(
    shard: Callable[[jax.Array], jax.Array],
    stock: Callable,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor = None,
    mask: Tensor = None,
    scale: float | None = None,
    is_causal: bool = False,
    flash_attention: bool | None = None,
    attn_logits_soft_cap: float | None = None,
) -> Tensor:
    """`shard` shards the first axis, since JAX assumes that cuDNN's arguments are sharded alike."""

    def with_stock(mask: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        options = scale, is_causal, flash_attention, attn_logits_soft_cap
        return stock(query, key, value, bias, mask, *options)

    inputs = query, key, value
    is_plain = bias is None and attn_logits_soft_cap is None and flash_attention is not False
    if not (is_plain and all(is_16_bit(x) and x.ndim == 4 for x in inputs)):
        return with_stock(mask, *inputs)
    batch_size, queries, keys = len(query), query.shape[1], key.shape[1]
    if min(queries, keys) == 1:  # so few scores gain nothing, and cuDNN may refuse their gradient
        flash_attention = False
        return with_stock(mask, *inputs)
    fused = functools.partial(_fused, shard, scale)
    try:
        jax.eval_shape(functools.partial(fused, is_causal, None), *inputs)
    except (NotImplementedError, RuntimeError, TypeError, ValueError):  # cuDNN is absent or refuses
        return with_stock(mask, *inputs)
    if mask is None:
        return fused(is_causal, None, *inputs)
    is_shared_by_heads = getattr(mask, "ndim", 0) == 4 and mask.shape[1] == 1
    if not is_shared_by_heads or mask.dtype != bool or queries * keys < FEWEST_SCORES:
        return with_stock(mask, *inputs)

    allowed = jnp.broadcast_to(mask[:, 0], (batch_size, queries, keys))
    lengths = allowed[:, -1].sum(-1, dtype="int32")
    padding = jnp.arange(keys) < lengths[:, None, None]
    causal = jnp.arange(keys) <= jnp.arange(queries)[:, None]
    # A query that may see no key gets the mean of all values from Keras, and zeros from cuDNN.
    sees_a_key = lengths[:, None, None] > 0
    is_padding = ((allowed == padding) & sees_a_key).all()
    is_causal_padding = ((allowed == (padding & causal)) & sees_a_key).all()
    if queries % 2 or keys % 2:  # in a branch, Keras would find out too late that cuDNN refuses
        flash_attention = False
    lengths = jnp.where(is_padding | is_causal_padding, lengths, keys)
    inputs = query, _no_gradient_beyond(key, lengths), _no_gradient_beyond(value, lengths)
    forms = (
        lambda masks, *inputs: with_stock(masks[0], *inputs),
        lambda masks, *inputs: fused(is_causal, masks[1], *inputs),
        lambda masks, *inputs: fused(True, masks[1], *inputs),
        lambda masks, *inputs: fused(True, None, *inputs),
    )
    index = jnp.where(is_causal_padding, 2 + (lengths == keys).all(), is_padding)
    return branches.switch(forms, index, (mask, lengths), *map(shard, inputs))


def _fused(
    shard: Callable, scale: float | None, is_causal: bool, lengths: Tensor, *inputs: jax.Array
) -> jax.Array:
    """`lengths` counts each sample's keys."""
    (batch_size, queries), keys = inputs[0].shape[:2], inputs[1].shape[1]
    counts = {}
    if lengths is not None:
        counts["key_value_seq_lengths"] = shard(lengths)
        counts["query_seq_lengths"] = shard(jnp.full(batch_size, queries, "int32"))
    options = {"scale": scale, "is_causal": is_causal, "implementation": IMPLEMENTATION}
    attend = functools.partial(jax.nn.dot_product_attention, **options)
    if queries % 2 or keys % 2:
        return _at_odd_lengths(attend, counts, *map(shard, inputs))
    return attend(*map(shard, inputs), **counts)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _at_odd_lengths(attend: Callable, counts: dict, *inputs: jax.Array) -> jax.Array:
    return attend(*inputs, **counts)


def _forward_at_odd_lengths(attend: Callable, counts: dict, *inputs: jax.Array) -> tuple:
    with attention_without_bias():
        return jax.vjp(functools.partial(attend, **counts), *inputs)


_at_odd_lengths.defvjp(_forward_at_odd_lengths, lambda _, pull_back, dy: (None, *pull_back(dy)))


@jax.custom_jvp
def _no_gradient_beyond(x: jax.Array, lengths: jax.Array) -> jax.Array:
    """cuDNN does not promise to write the gradients of padding."""
    return x


@_no_gradient_beyond.defjvp
def _no_gradient_beyond_jvp(primals: tuple, tangents: tuple) -> tuple:
    (x, lengths), (dx, _) = primals, tangents
    is_real = jnp.arange(x.shape[1]) < lengths[:, None]
    return x, jnp.where(is_real[:, :, None, None], dx, 0)
