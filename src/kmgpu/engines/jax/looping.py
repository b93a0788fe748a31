"""Runs several steps as one loop, which costs the host one dispatch and one CUDA graph update."""

import functools
import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxpr_as_fun

from kmgpu import cluster
from kmgpu.cluster import gpus
from kmgpu.engines.jax.compilation import compiling_loops, is_convolutional
from kmgpu.engines.jax.compiled_step import JaxCompiledStep, PureStep, StepState
from kmgpu.engines.jax.devices import JaxDevices, free_bytes, on_gpus, on_hopper
from kmgpu.engines.jax.kernels.substitution import with_gpu_kernels
from kmgpu.engines.jax.snapshots import JaxSnapshots
from kmgpu.engines.protocol import Batch, CompiledStep, Result, Tensor, Tree
from kmgpu.tuning import current_tuning

# Updating a larger variable takes longer than launching its kernel, so packing it gains nothing.
_MOST_PACKED_ELEMENTS = 4096
# The rest is for the batches that are prefetched later, and for gaps between allocations.
_SHARE_OF_FREE_MEMORY = 0.5


def with_fastest_kernels(
    step: PureStep,
    sharding: jax.sharding.Sharding,
    by_samples: jax.sharding.NamedSharding | None = None,
) -> PureStep:
    """`by_samples` is the batch's sharding, if XLA partitions the step over several devices."""
    tuning = current_tuning()
    if not (on_gpus(sharding) and tuning.gpu_kernels):  # they gain nothing on a CPU
        return step
    return with_gpu_kernels(step, on_hopper(sharding), by_samples, tuning.without_form)


def with_loops(single: JaxCompiledStep) -> CompiledStep:
    # On a CPU, a convolution in a loop is many times slower.
    wanted = on_gpus(single.sharding) or current_tuning().steps_per_call
    return LoopingStep(single) if single.jit and single.donates and wanted else single


class LoopingStep:
    """Runs several batches as a loop. Only the longest call so far gets one compiled."""

    def __init__(self, single: JaxCompiledStep) -> None:
        self._single = single
        self._has_collectives = single.sharding.num_devices > 1
        self._convolves = is_convolutional(single.variables)
        self._loops: dict[Hashable, JaxCompiledStep] = {}
        self._lengths: dict[Hashable, float] = {}
        self.launches_graphs = current_tuning().cuda_graphs
        self.snapshots = JaxSnapshots(single)

    def __call__(self, batch: Batch) -> Result:
        return self._single(batch)

    def run_several(self, batches: list[Batch]) -> list[Result]:
        signature, length = batches[0].signature, len(batches)
        longest = self._lengths.get(signature, 0)
        if length < longest or signature not in self._single.traces:
            return list(map(self._single, batches))
        together = Batch([batch.data for batch in batches], batches[0].batch_size, signature)
        stacked = self._loops[signature](together) if length == longest else self._start(together)
        if signature not in self._loops:
            return list(map(self._single, batches))
        leaves, structure = jax.tree.flatten(stacked)
        return [structure.unflatten(_OfStep(leaf, i) for leaf in leaves) for i in range(length)]

    def _start(self, batches: Batch) -> Result:
        """Compiles and runs a new loop. It needs more memory than a step, and may not fit."""
        signature, single = batches.signature, self._single
        self._loops.pop(signature, None)
        # Small updates overlap with small convolutions. Otherwise packed updates are faster.
        side_by_side = self._convolves and not self._has_collectives
        step = functools.partial(
            _looped, single.traces[signature], single.sharding, single.shardings, not side_by_side
        )
        loop, stacked = replace(single, step=step), None
        try:
            if self._compiles_and_fits(loop, batches):
                stacked = loop(batches)
                self._loops[signature] = loop
        except Exception as error:
            if self._has_collectives or not JaxDevices.is_out_of_memory(error):
                raise
        self._lengths[signature] = len(batches.data) if signature in self._loops else math.inf
        return stacked

    def _compiles_and_fits(self, loop: JaxCompiledStep, batches: Batch) -> bool:
        across_machines = self._has_collectives and on_gpus(loop.sharding) and gpus.span_machines()
        try:
            with compiling_loops(self._convolves, self._has_collectives, across_machines):
                needed = loop.compile(batches).memory_analysis().temp_size_in_bytes
        except RuntimeError as error:
            # The step has read another model's weights as constants, which that has since donated.
            if "has been deleted" not in str(error):
                raise
            needed = math.inf
        if not self._has_collectives:
            return needed < math.inf
        # A device that ran out of memory would leave the others waiting in a collective.
        fits = needed < _SHARE_OF_FREE_MEMORY * free_bytes(self._single.sharding)
        return all(cluster.all_gather(fits))


@dataclass(frozen=True, slots=True)
class _OfStep:
    """One step's part of a loop's result. All parts reach the host in one copy."""

    stacked: jax.Array
    index: int

    def copy_to_host_async(self) -> None:
        self.stacked.copy_to_host_async()

    def block_until_ready(self) -> None:
        self.stacked.block_until_ready()

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        return np.asarray(self.stacked)[self.index, ...]


def _looped(
    step: jax.stages.Traced,
    replicated: jax.sharding.Sharding,
    shardings: list[jax.sharding.Sharding],
    packed: bool,
    batch_size: int,
    state: StepState,
    batches: list[Tree],
) -> tuple[StepState, Result]:
    """Repeats the single step as it was traced: a callback may have changed the model since."""
    packs = [packed and sharding.is_fully_replicated for sharding in shardings]
    packing, outputs = _Packing(state.variables, packs), jax.tree.structure(step.out_info)

    def one(carried: tuple[_Packed, list[Tensor]], data: Tree) -> tuple[Tree, Result]:
        variables, of_replicas = carried
        if replicated.num_devices > 1:  # or XLA may choose to shard what the loop carries
            large = {index: shardings[index] for index in variables.large}
            small = None if variables.small is None else replicated
            variables = lax.with_sharding_constraint(variables, _Packed(large, small))
        inputs = jax.tree.leaves((StepState(packing.unpack(variables), of_replicas), data))
        new, result = outputs.unflatten(jaxpr_as_fun(step.jaxpr)(*inputs))
        return (packing.pack(new.variables), new.of_replicas), result

    stacked = jax.tree.map(lambda *arrays: jnp.stack(arrays), *batches)
    first = packing.pack(state.variables), state.of_replicas
    (variables, of_replicas), results = lax.scan(one, first, stacked)
    if replicated.num_devices > 1:
        results = lax.with_sharding_constraint(results, replicated)
    return StepState(packing.unpack(variables), of_replicas), results


class _Packed(NamedTuple):
    large: dict[int, Tensor]  # keyed by the variable's index
    small: Tensor | None


class _Packing:
    """Keeps small variables in one array between the steps of a loop, for one kernel to update."""

    def __init__(self, values: list[Tensor], enabled: list[bool]) -> None:
        self._shapes = {
            index: value.shape
            for index, value in enumerate(values)
            if enabled[index]
            and value.dtype == jnp.float32
            and 1 < value.size <= _MOST_PACKED_ELEMENTS
        }
        self._sizes = [values[index].size for index in self._shapes]

    def pack(self, values: list[Tensor]) -> _Packed:
        large = dict(enumerate(values))
        small = [large.pop(index).ravel() for index in self._shapes]
        return _Packed(large, jnp.concatenate(small) if small else None)

    def unpack(self, packed: _Packed) -> list[Tensor]:
        values = dict(packed.large)
        if packed.small is not None:
            parts = zip(self._shapes.items(), lax.split(packed.small, self._sizes), strict=True)
            values |= {index: part.reshape(shape) for (index, shape), part in parts}
        return [values[index] for index in range(len(values))]
