"""Cross-entropy over many classes, which never stores their log-probabilities."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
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
    return _logsumexp(logits) - _at(logits, labels)


@_loss.defjvp
def _loss_jvp(primals: tuple, tangents: tuple) -> tuple:
    """The softmax is computed again from the logits, in the kernel that needs it."""
    (logits, labels), (d_logits, _) = primals, tangents
    total = _logsumexp(logits)
    # Not a gather, whose gradient would be a scatter into an array of the logits' size.
    is_label = lax.broadcasted_iota("int32", logits.shape, logits.ndim - 1) == labels[..., None]
    slopes = jnp.exp(logits - total[..., None]) - is_label
    return total - _at(logits, labels), (slopes * d_logits).sum(-1)


def _at(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return jnp.take_along_axis(logits, labels[..., None], -1, mode="clip")[..., 0]


@jax.custom_jvp
def _logsumexp(x: jax.Array) -> jax.Array:
    """It reads `x` once, where finding the maximum first would read it twice."""
    nothing = np.float32(-np.inf), np.float32(0)
    largest, total = lax.reduce((x, jnp.ones_like(x)), nothing, _merged, (x.ndim - 1,))
    return largest + jnp.log(total)


@_logsumexp.defjvp
def _logsumexp_jvp(primals: tuple, tangents: tuple) -> tuple:
    (x,), (dx,) = primals, tangents
    total = _logsumexp(x)
    return total, (jnp.exp(x - total[..., None]) * dx).sum(-1)


def _merged(first: tuple, second: tuple) -> tuple[jax.Array, jax.Array]:
    """Each part is its maximum, and the sum of its exponentials once that is subtracted."""
    (a, sum_a), (b, sum_b) = first, second
    ratio = jnp.exp(jnp.where(a == b, 0, -abs(a - b)))  # both may be -inf
    return jnp.maximum(a, b), jnp.where(a > b, sum_a + ratio * sum_b, sum_b + ratio * sum_a)
