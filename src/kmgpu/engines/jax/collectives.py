"""Collectives over the replica axis of a `shard_map`."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np

from kmgpu.engines.protocol import Tensor, Tree

AXIS = "replicas"


class JaxCollectives:
    def __init__(self, size: int) -> None:
        self.size = size

    def pick(self, table: np.ndarray) -> Tensor:
        return jnp.asarray(table)[jax.lax.axis_index(AXIS)]

    def sum(self, tensors: Tree) -> Tree:
        return jax.lax.psum(tensors, AXIS)

    def gather(self, tensor: Tensor) -> Tensor:
        return jax.lax.all_gather(tensor, AXIS, tiled=True)

    def take(self, tensor: Tensor, indices: Tensor) -> Tensor:
        return jnp.take(tensor, indices, axis=0, mode="clip")

    def trace(self) -> object:
        return jax.extend.core.get_opaque_trace_state()

    def scratch(self, value: Tensor, trace: Any) -> Any:
        raise TypeError("JAX cannot assign to a variable inside a loop or a branch.")

    def fixed_draws(self) -> contextlib.AbstractContextManager:
        return contextlib.nullcontext()  # every draw of JAX's depends on a key alone

    def differentiate(self, function: Callable, values: list[Tensor]) -> tuple[list[Tensor], Tree]:
        return jax.grad(function, has_aux=True)(values)

    def fuse(self, function: Callable, *args: Tree) -> Tree:
        return function(self, *args)  # XLA compiles the whole step, collectives included
