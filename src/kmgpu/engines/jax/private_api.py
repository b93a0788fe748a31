"""Everything that kmgpu uses of JAX beyond its public API. Any release may change these."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.extend
from jax._src import compilation_cache, distributed, xla_bridge
from jax._src.array import ArrayImpl
from jax._src.cudnn import fused_attention_stablehlo
from jax._src.lib import _jax
from jax.interpreters.batching import fancy_primitive_batchers as batching_rules

from kmgpu.keras_compat.patching import replace_attribute

__all__ = [
    "attention_without_bias",
    "batching_rules",
    "bind_gloo",
    "has_compilation_cache",
    "uncommitted",
    "wrap_compilation_cache",
]


def uncommitted(array: jax.Array) -> jax.Array:
    """The same buffer of one device, as an array that JAX may combine with those of any other."""
    return ArrayImpl(array.aval, array.sharding, [array], committed=False)


@contextlib.contextmanager
def attention_without_bias() -> Iterator[None]:
    """Inside, JAX differentiates cuDNN's attention at odd lengths.

    Only a bias needs even lengths, but JAX takes its own placeholder for a bias.
    """
    check = fused_attention_stablehlo.check_is_flash_attention

    @functools.wraps(check)
    def without_bias(*args: Any, **kwargs: Any) -> None:
        check(**inspect.signature(check).bind(*args, **kwargs).arguments | {"has_bias": False})

    with contextlib.ExitStack() as undo:
        replace_attribute(undo, fused_attention_stablehlo, check.__name__, without_bias)
        yield


def bind_gloo(host: str) -> None:
    """JAX has no option for Gloo's address, and takes whatever the machine's name resolves to."""

    def make_client() -> object:
        try:
            gloo = _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname=host)
        except RuntimeError:  # the address leads here through a proxy, and is not this machine's
            gloo = None
        return xla_bridge.make_cpu_client(gloo)

    if jax.config.jax_cpu_collectives_implementation == "gloo":
        jax.extend.backend.register_backend_factory("cpu", make_client, fail_quietly=False)


def has_compilation_cache() -> bool:
    """Whether compiling a program starts with a look into the persistent cache."""
    backend = xla_bridge.get_backend()
    try:
        return compilation_cache.is_cache_used(backend) and bool(
            compilation_cache._get_cache(backend)
        )
    except (OSError, RuntimeError):  # its folder cannot be made, and JAX goes on without it
        return False


def wrap_compilation_cache(wrap: Callable[[Any], Any]) -> None:
    """Has JAX `get` and `put` compiled programs through `wrap(cache)`, and cache nothing else."""
    open_cache = compilation_cache.get_file_cache

    def open_wrapped(path: str) -> tuple[Any, str] | None:
        opened = open_cache(path)
        return opened and (wrap(opened[0]), opened[1])

    compilation_cache.get_file_cache = open_wrapped
    # JAX asks this before it lets XLA keep tuned kernels in the same folder.
    compilation_cache.is_persistent_cache_enabled = lambda: False
    compilation_cache.reset_cache()
