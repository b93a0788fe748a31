"""Cross-entropy over many classes, which never stores their log-probabilities."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from kmgpu.engines.protocol import Tensor

# With fewer, the loss is too small a part of a step to matter.
FEWEST_CLASSES = 2048


def sparse_categorical_crossentropy(
    stock: Callable, target: Tensor, output: Tensor, from_logits: bool = False, axis: int = -1
) -> Tensor:
    is_plain = isinstance(output, jax.Array) and output.dtype == jnp.float32 and from_logits
    if not is_plain or axis not in (-1, output.ndim - 1) or output.shape[-1] < FEWEST_CLASSES:
        return stock(target, output, from_logits, axis)
    labels, classes = jnp.asarray(target, "int32"), output.shape[-1]
    if labels.shape != output.shape[:-1]:
        return stock(target, output, from_logits, axis)
    return jnp.where((labels >= 0) & (labels < classes), _loss(output, labels), 0)  # as in Keras


@jax.custom_jvp
def _loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return jax.nn.logsumexp(logits, -1) - _at(logits, labels)


@_loss.defjvp
def _loss_jvp(primals: tuple, tangents: tuple) -> tuple:
    """The softmax is computed again from the logits, in the kernel that needs it."""
    (logits, labels), (d_logits, _) = primals, tangents
    total = jax.nn.logsumexp(logits, -1)
    # Not a gather, whose gradient would be a scatter into an array of the logits' size.
    is_label = lax.broadcasted_iota("int32", logits.shape, logits.ndim - 1) == labels[..., None]
    slopes = jnp.exp(logits - total[..., None]) - is_label
    return total - _at(logits, labels), (slopes * d_logits).sum(-1)


def _at(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return jnp.take_along_axis(logits, labels[..., None], -1, mode="clip")[..., 0]
