"""Cross-entropy over many classes, which never stores their log-probabilities."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding

from kmgpu.engines.jax.kernels import logits_gradient
from kmgpu.engines.jax.kernels.operations import is_16_bit
from kmgpu.engines.jax.kernels.pallas_call import per_sample
from kmgpu.engines.protocol import Tensor

# With fewer, the loss is too small a part of a step to matter.
FEWEST_CLASSES = 2048
# Fewer take too little memory to be worth a kernel that has no second derivative.
FEWEST_OVERWRITTEN_LOGITS = 2**25
# A billion exponentials of a little more than this still add up in float32.
_HUGE_LOSS = 64


class Logits:
    """Follows the latest 16-bit product until a loss casts it to float32.

    The loss then reads the product as it is stored, with its padding. Cutting the padding off,
    and adding it again to the gradient, would slow the passes over a step's largest array.
    """

    def __init__(self, on_hopper: bool = False, by_samples: NamedSharding | None = None) -> None:
        self._on_hopper, self._by_samples = on_hopper, by_samples
        self._stored: Tensor = None
        self._product: Tensor = None  # as the model sees it
        self._cast: Tensor = None

    def note(self, product: jax.Array, stored: jax.Array) -> None:
        if is_16_bit(stored):
            self._stored, self._product, self._cast = stored, product, None

    def convert_to_tensor(self, stock: Callable, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        converted = stock(x, *args, **kwargs)
        if x is self._product and x is not None and converted.dtype == jnp.float32:
            self._cast = converted
        return converted

    def sparse_categorical_crossentropy(
        self,
        stock: Callable,
        target: Tensor,
        output: Tensor,
        from_logits: bool = False,
        axis: int = -1,
    ) -> Tensor:
        is_plain = isinstance(output, jax.Array) and output.dtype == jnp.float32 and from_logits
        if not is_plain or axis not in (-1, output.ndim - 1) or output.shape[-1] < FEWEST_CLASSES:
            return stock(target, output, from_logits, axis)
        labels, classes = jnp.asarray(target, "int32"), output.shape[-1]
        if labels.shape != output.shape[:-1]:
            return stock(target, output, from_logits, axis)
        # Without the barrier, XLA may round the product for some of its readers and not for others.
        logits = lax.optimization_barrier(self._stored) if output is self._cast else output
        nearest = labels.clip(0, classes - 1).reshape(logits.shape[:-1])
        if self._can_overwrite(logits):
            losses = _overwriting_loss(logits, nearest, classes, self._by_samples)
        else:
            losses = _loss(logits, nearest, classes)
        is_class = (labels >= 0) & (labels < classes)
        return jnp.where(is_class, losses.reshape(labels.shape), 0)  # as in Keras

    def _can_overwrite(self, logits: jax.Array) -> bool:
        devices = self._by_samples.num_devices if self._by_samples else 1
        is_large = is_16_bit(logits) and logits.size >= FEWEST_OVERWRITTEN_LOGITS
        return self._on_hopper and is_large and len(logits) % devices == 0


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _loss(logits: jax.Array, labels: jax.Array, classes: int) -> jax.Array:
    """Columns beyond `classes` are padding."""
    return _with_logsumexp(logits, labels, classes)[0]


@_loss.defjvp
def _loss_jvp(classes: int, primals: tuple, tangents: tuple) -> tuple:
    """The softmax is computed again from the logits, in the kernel that needs it."""
    (logits, labels), (d_logits, _) = primals, tangents
    losses, total = _with_logsumexp(logits, labels, classes)
    # Not a gather, whose gradient would be a scatter into an array of the logits' size.
    is_label = _columns(logits) == labels[..., None]
    slopes = jnp.exp(_widened(logits, classes) - total[..., None]) - is_label
    return losses, (slopes * d_logits.astype("float32")).sum(-1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _overwriting_loss(
    logits: jax.Array, labels: jax.Array, classes: int, by_samples: NamedSharding | None
) -> jax.Array:
    """As `_loss` for a matrix, whose gradient then takes its place in memory."""
    return _with_logsumexp(logits, labels, classes)[0]


def _forward(logits: jax.Array, labels: jax.Array, classes: int, _: Any) -> tuple:
    losses, total = _with_logsumexp(logits, labels, classes)
    return losses, (logits, labels, total)


def _backward(
    classes: int, by_samples: NamedSharding | None, saved: tuple, d_losses: jax.Array
) -> tuple:
    kernel = logits_gradient.over_logits
    return *per_sample(kernel, by_samples, *saved, d_losses, classes=classes), None


_overwriting_loss.defvjp(_forward, _backward)


def _with_logsumexp(logits: jax.Array, labels: jax.Array, classes: int) -> tuple:
    at_label = jnp.take_along_axis(logits, labels[..., None], -1, mode="clip").astype("float32")

    def from_the_maximum() -> jax.Array:
        return jax.nn.logsumexp(_widened(logits, classes), -1)

    if is_16_bit(logits):
        # Shifting by the label's logit saves the pass that finds the maximum. The sum cannot
        # underflow, since one term is 1. A huge loss, or a NaN, takes the other branch.
        shifted = jnp.minimum(_widened(logits, classes) - at_label, _HUGE_LOSS + 1)
        losses = jnp.log(jnp.exp(shifted).sum(-1))
        is_usual = (losses < _HUGE_LOSS).all()
        total = lax.cond(is_usual, lambda: at_label[..., 0] + losses, from_the_maximum)
    else:  # a branch would make XLA store all logits in float32
        total = from_the_maximum()
    return total - at_label[..., 0], total


def _widened(logits: jax.Array, classes: int) -> jax.Array:
    return jnp.where(_columns(logits) < classes, logits.astype("float32"), -jnp.inf)


def _columns(logits: jax.Array) -> jax.Array:
    return lax.broadcasted_iota("int32", logits.shape, logits.ndim - 1)
