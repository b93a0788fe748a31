"""Substitutes the faster forms for stock layers and operations while a step is traced."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import keras
from jax.sharding import NamedSharding

from kmgpu.engines.jax.kernels import (
    attention,
    attention_dropout,
    convolution,
    cross_entropy,
    operations,
    recurrent,
)
from kmgpu.engines.jax.kernels.layer_norm import standardized
from kmgpu.engines.jax.kernels.max_pool import MAX_WINDOW_PLACES, Axis, max_pool
from kmgpu.engines.jax.kernels.moments import moments_over_shards, one_pass_moments
from kmgpu.engines.protocol import Tensor
from kmgpu.keras_compat.attention import AttentionCall
from kmgpu.keras_compat.interception import Interceptor, intercepted
from kmgpu.keras_compat.models import reduction_axes
from kmgpu.keras_compat.variables import AutocastScope
from kmgpu.tuning import current_tuning

_MAX_POOLS = (keras.layers.MaxPooling1D, keras.layers.MaxPooling2D, keras.layers.MaxPooling3D)
_CONVOLUTIONS = (keras.layers.Conv1D, keras.layers.Conv2D, keras.layers.Conv3D)
_PROJECTIONS = (keras.layers.Dense, keras.layers.EinsumDense)
_ACTIVATIONS = (keras.layers.Activation, keras.layers.ReLU)
# The layers and operations that each of `tuning.FORMS` replaces.
_REPLACED: dict[str, tuple[type | str, ...]] = {
    "attention": ("dot_product_attention",),
    "projections": (*_PROJECTIONS, "einsum", "matmul"),
    "cross_entropy": ("sparse_categorical_crossentropy",),
    "layer_norm": (keras.layers.LayerNormalization,),
    "embedding": (keras.layers.Embedding,),
    "gelu": ("gelu",),
    "folding": ("conv",),
    "max_pool": _MAX_POOLS,
    "relu": ("relu",),
    "batch_norm": ("moments",),
}


def with_gpu_kernels(
    step: Callable,
    on_hopper: bool = False,
    by_samples: NamedSharding | None = None,
    without: str = "",
) -> Callable:
    """`by_samples` is the batch's sharding, if XLA partitions the step over several devices.

    Some forms have been measured only on Hopper GPUs, and are kept to those. `without` names a kind
    of form to leave out, so that a benchmark can measure its gain.
    """

    def substituted(*args: Any) -> Any:
        if not current_tuning().gpu_kernels:  # as when a step is traced again without them
            return step(*args)
        try:
            with intercepted(GpuKernels(on_hopper, by_samples, without)):
                return step(*args)
        except (NotImplementedError, TypeError):  # the step takes a derivative that a form lacks
            return step(*args)

    return substituted


class GpuKernels(Interceptor):
    def __init__(self, on_hopper: bool, by_samples: NamedSharding | None, without: str) -> None:
        self._left_stock = _REPLACED[without] if without else ()
        self._by_samples = by_samples
        logits = cross_entropy.Logits(on_hopper, by_samples)
        self._operations: dict[str, Callable] = {
            "convert_to_tensor": logits.convert_to_tensor,
            "einsum": operations.einsum,
            "gelu": operations.gelu,
            "matmul": functools.partial(operations.matmul, logits.note),
            "sparse_categorical_crossentropy": logits.sparse_categorical_crossentropy,
        }
        if on_hopper:
            self._operations["conv"] = convolution.conv
        if by_samples:
            lstm = functools.partial(recurrent.lstm, by_samples)
            self._operations |= dict.fromkeys(["lstm", "bidirectional_lstm"], lstm)
        self._fuses_dropout = on_hopper and without != "attention"
        self._after_convolution = False
        self._repeated_heads = attention.RepeatedHeads()

    def call_layer(self, proceed: Callable, layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(layer, _ACTIVATIONS):
            self._after_convolution = isinstance(layer, _CONVOLUTIONS)
        if type(layer) in self._left_stock:
            return proceed(layer, *args, **kwargs)
        # A subclass may compute something else.
        if type(layer) in _PROJECTIONS:
            with intercepted(_Projecting()):
                return proceed(layer, *args, **kwargs)
        if type(layer) in _MAX_POOLS and len(args) == 1 and (axes := _pool_axes(layer, *args)):
            return max_pool(jnp.asarray(args[0]), axes, layer.padding)
        if type(layer) is keras.layers.LayerNormalization and _is_plain_norm(layer, *args):
            return _layer_norm(layer, *args)
        if type(layer) is keras.layers.Embedding:
            # It casts the rows that it takes. Their gradients add up far faster in float32.
            with AutocastScope(None):
                return proceed(layer, *args, **kwargs)
        return proceed(layer, *args, **kwargs)

    def operate(self, proceed: Callable, *args: Any, **kwargs: Any) -> Tensor:
        if proceed.__name__ in self._left_stock:
            return proceed(*args, **kwargs)
        # After BatchNormalization, Keras's own ReLU is no slower.
        if proceed.__name__ == "relu" and self._after_convolution:
            return operations.relu(proceed, *args, **kwargs)
        if proceed.__name__ == "repeat":
            return self._repeated_heads.repeat(proceed, *args, **kwargs)
        if proceed.__name__ == "dot_product_attention":
            return self._attention(proceed, *args, **kwargs)
        if form := self._operations.get(proceed.__name__):
            return form(proceed, *args, **kwargs)
        return proceed(*args, **kwargs)

    def moments(self, proceed: Callable, layer: keras.Layer, inputs: Tensor, mask: Tensor) -> Any:
        is_16_bit = layer.compute_dtype in ("bfloat16", "float16")
        if mask is None and is_16_bit and "moments" not in self._left_stock:
            axes = tuple(reduction_axes(layer))
            if self._by_samples and 0 in axes and len(inputs) % self._by_samples.num_devices == 0:
                return moments_over_shards(inputs, axes, self._by_samples)
            return one_pass_moments(inputs, axes)
        return proceed(layer, inputs, mask)

    def attend(self, proceed: Callable, layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        stock = functools.partial(proceed, layer, *args, **kwargs)
        if self._fuses_dropout and (call := AttentionCall.with_dropout(layer, *args, **kwargs)):
            return attention_dropout.attend(stock, call, self._by_samples)
        return stock()

    def _attention(
        self, stock: Callable, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        args = (*self._repeated_heads.originals(key, value), *args)
        if self._by_samples is None:
            return attention.dot_product_attention(lambda x: x, stock, query, *args, **kwargs)
        if query.shape[0] % self._by_samples.num_devices:
            return stock(query, *args, **kwargs)
        shard = functools.partial(jax.lax.with_sharding_constraint, shardings=self._by_samples)
        return attention.dot_product_attention(shard, stock, query, *args, **kwargs)


class _Projecting(Interceptor):
    def operate(self, proceed: Callable, *args: Any, **kwargs: Any) -> Tensor:
        if proceed.__name__ == "add":
            return operations.add_bias(proceed, *args, **kwargs)
        return proceed(*args, **kwargs)


def _pool_axes(layer: keras.Layer, x: Tensor) -> tuple[Axis, ...]:
    """Empty where Keras should pool, or explain why it cannot."""
    spatial = list(map(Axis, layer.pool_size, layer.strides))
    last = layer.data_format == "channels_last"
    axes = (Axis(), *spatial, Axis()) if last else (Axis(), Axis(), *spatial)
    fits = all(axis.window <= n for axis, n in zip(axes, x.shape, strict=True))
    small = math.prod(layer.pool_size) <= MAX_WINDOW_PLACES
    return axes if fits and small and jnp.issubdtype(x.dtype, jnp.floating) else ()


def _is_plain_norm(layer: keras.Layer, x: Tensor = None) -> bool:
    last_axis = operations.is_16_bit(x) and keras.tree.flatten(layer.axis) in ([-1], [x.ndim - 1])
    return last_axis and not layer.rms_scaling


def _layer_norm(layer: keras.Layer, x: jax.Array) -> jax.Array:
    y = standardized(jax.lax.collapse(x, 0, x.ndim - 1), layer.epsilon)
    if layer.gamma is not None:
        y = y * layer.gamma.value
    if layer.beta is not None:
        y = y + layer.beta.value
    return y.astype(x.dtype).astype(layer.compute_dtype).reshape(x.shape)
