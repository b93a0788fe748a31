"""How XLA compiles a step for GPUs, and where the result is kept."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import jax
import keras
from jax.sharding import Sharding

from kmgpu.engines.jax.devices import JaxDevices

CACHE_BYTES = 2**32
# A program's text spells out its constants, and takes several times their size.
_MOST_COMPARED_BYTES = 2**24

# By default XLA leaves convolutions and short runs of kernels out of its CUDA graphs, and a small
# step then takes longer to launch than to run. Only loops get these options, because single steps
# come before them: cuDNN fails if its first convolution is captured, and a step from the
# compilation cache has run none for tuning.
_KERNELS = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONVOLUTION,CONDITIONAL,DYNAMIC_SLICE_FUSION"
_CUDA_GRAPHS = {"xla_gpu_enable_command_buffer": _KERNELS, "xla_gpu_graph_min_graph_size": 1}
# Otherwise every batch normalization cuts the graph. Long steps, which are never looped, have been
# found slower with it (openxla/xla#35360). It is unsafe across machines: when NCCL 2.28 frees its
# last graph, a network transfer can overtake the one before it, and all GPUs then wait for ever.
_WITH_COLLECTIVES = {"xla_gpu_enable_command_buffer": f"{_KERNELS},COLLECTIVES"}
# Small convolutions leave much of a GPU free. A transformer's products fill it, and are slower so.
# CONCURRENT_REGIONS would suit it, but JAX 0.11.2 fails to compile some models in that mode.
# This mode orders kernels by their buffers alone, so ranks could start collectives in any order.
_SIDE_BY_SIDE = {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"}
# cuBLAS adds a bias inside its product, unless XLA has merged that product with its neighbours.
_PLAIN_PRODUCTS = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_dot_merger_threshold_mb": 0}
_LARGEST_MERGED_BYTES = 2**20
# By default XLA merges messages up to tens of megabytes, and so sends them when all are ready.
_GPU_OPTIONS = {
    "xla_gpu_all_reduce_combine_threshold_bytes": _LARGEST_MERGED_BYTES,
    "xla_gpu_all_gather_combine_threshold_bytes": _LARGEST_MERGED_BYTES,
    "xla_gpu_enable_latency_hiding_scheduler": True,
}
_loop_options: ContextVar[dict[str, Any]] = ContextVar("loop_options")


@contextlib.contextmanager
def compiling_loops(
    convolves: bool, has_collectives: bool = False, across_machines: bool = False
) -> Iterator[None]:
    """Inside, steps are compiled with the options for loops, unless XLA_FLAGS sets them."""
    graphs = _CUDA_GRAPHS | (_WITH_COLLECTIVES if has_collectives and not across_machines else {})
    side_by_side = _SIDE_BY_SIDE if convolves and not has_collectives else {}
    token = _loop_options.set(_unless_in_flags(graphs) | _unless_in_flags(side_by_side))
    try:
        yield
    finally:
        _loop_options.reset(token)


class Executables:
    """Keeps a step that was compiled to judge its memory, until the same step is about to run.

    That is traced anew, since a callback may have changed the model in between.
    """

    def __init__(self) -> None:
        self._kept: tuple[Any, Callable] | None = None
        self.keeps_next = False

    def compile(
        self, lowered: jax.stages.Lowered, cuda_graphs: bool, constant_bytes: int
    ) -> Callable:
        kept, self._kept = self._kept, None
        keeps, self.keeps_next = self.keeps_next, False
        if constant_bytes > _MOST_COMPARED_BYTES:
            return compile_step(lowered, cuda_graphs)
        program = (lowered.as_text(), lowered.out_tree) if kept or keeps else None
        compiled = kept[1] if kept and kept[0] == program else compile_step(lowered, cuda_graphs)
        if keeps:
            self._kept = program, compiled
        return compiled


def compile_step(lowered: jax.stages.Lowered, cuda_graphs: bool) -> Callable:
    """Options that this XLA does not know, or fails on, are left out."""
    if cuda_graphs and (options := _loop_options.get({})):
        try:
            return lowered.compile(options)
        except jax.errors.JaxRuntimeError as error:
            if JaxDevices.is_out_of_memory(error):
                raise
            cause = str(error).partition("\n")[0]
            warnings.warn(f"Compiling without CUDA graphs: {cause}", stacklevel=2)
    return lowered.compile()


def use_compilation_cache() -> None:
    """Turns on JAX's persistent cache, unless the user has set it up or turned it off."""
    if jax.config.jax_compilation_cache_dir or not jax.config.jax_enable_compilation_cache:
        return
    with contextlib.suppress(OSError, RuntimeError):  # no home to write to: compile every time
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kmgpu" / "xla"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # JAX runs what it finds there
        if os.access(folder, os.W_OK):
            jax.config.update("jax_compilation_cache_dir", str(folder))
            if jax.config.jax_compilation_cache_max_size == -1:
                jax.config.update("jax_compilation_cache_max_size", CACHE_BYTES)


def is_convolutional(variables: list[keras.Variable]) -> bool:
    """A vision transformer is not, although it cuts its patches with one convolution."""
    return len({tuple(variable.shape) for variable in variables if variable.ndim >= 4}) > 1


def product_options(variables: list[keras.Variable]) -> dict[str, Any]:
    """XLA's options for the matrix products of a step on GPUs. XLA_FLAGS wins."""
    return {} if is_convolutional(variables) else _unless_in_flags(_PLAIN_PRODUCTS)


def _unless_in_flags(options: dict[str, Any]) -> dict[str, Any]:
    """These options belong together, so all are left out if XLA_FLAGS sets one."""
    flags = os.environ.get("XLA_FLAGS", "")
    return {} if any(name in flags for name in options) else options


def overlap_options(sharding: Sharding) -> dict[str, Any]:
    """XLA's options that let the first bucket travel during the backward pass. XLA_FLAGS wins.

    On CPUs a collective holds up the kernels behind it, so there one merged message is best.
    """
    if sharding.num_devices == 1 or any(d.platform != "gpu" for d in sharding.device_set):
        return {}
    flags = os.environ.get("XLA_FLAGS", "")
    return {name: value for name, value in _GPU_OPTIONS.items() if name not in flags}
