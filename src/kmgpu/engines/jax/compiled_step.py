"""Compiles a pure step, and runs it on the model's variables, whose buffers it donates."""

import functools
import gc
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import keras

from kmgpu import cluster
from kmgpu.engines.interrupts import interrupts_held
from kmgpu.engines.jax.allocation import LARGE_SHARE_OF_FREE_MEMORY, allocation_lock
from kmgpu.engines.jax.compilation import Executables, overlap_options, product_options
from kmgpu.engines.jax.devices import free_bytes, on_gpus
from kmgpu.engines.jax.placement import HostCopy
from kmgpu.engines.jax.replica_state import JaxReplicaState
from kmgpu.engines.jax.sharded_storage import stored_type
from kmgpu.engines.jax.startup import gc_paused
from kmgpu.engines.jax.variable_store import VariableStore
from kmgpu.engines.jax.worker_cache import compiling_on
from kmgpu.engines.memory import format_bytes
from kmgpu.engines.protocol import Batch, Result, Tensor, Tree
from kmgpu.tuning import current_tuning, tuned


class StepState(NamedTuple):
    """The arrays that a step consumes and replaces."""

    variables: list[Tensor]
    of_replicas: list[Tensor]  # the `JaxReplicaState`'s arrays, if the step has one


# Takes the batch size, the state and the batch. Returns the new state and the result.
PureStep = Callable[[int, StepState, Tree], tuple[StepState, Result]]


@dataclass(eq=False)
class JaxCompiledStep:
    step: PureStep
    variables: list[keras.Variable]
    store: VariableStore
    sharding: jax.sharding.Sharding
    jit: bool = True
    replica_state: JaxReplicaState | None = None
    # One for each variable, if any is sharded. Otherwise all are replicated, by `sharding`.
    variable_shardings: list[jax.sharding.Sharding] | None = None
    # If False, the step keeps its inputs, and a failed one loses nothing.
    donates: bool = True
    executables: Executables = field(default_factory=Executables)

    def __post_init__(self) -> None:
        self.shardings = self.variable_shardings or [self.sharding] * len(self.variables)
        # All three go by the batch's signature.
        self.traces: dict[Hashable, jax.stages.Traced] = {}
        self._compiled: dict[Hashable, Any] = {}
        self._launches: dict[Hashable, Callable] = {}  # of the steps that have run

    def __call__(self, batch: Batch) -> Result:
        if batch.signature not in self._launches:
            return self._run_first(batch)
        state = self.read()
        # The step consumes the old arrays, so the variables must get the new ones.
        with interrupts_held():
            state, result = self._launches[batch.signature](state, batch.data)
            self.write(state)
        return result

    def read(self) -> StepState:
        values = self.store.read(self.variables, self.shardings)
        return StepState(values, self.replica_state.arrays if self.replica_state else [])

    def write(self, state: StepState) -> None:
        if self.replica_state:
            self.replica_state.arrays = state.of_replicas
        arrays = state.variables
        if not self.donates:
            pairs = zip(arrays, self.read().variables, strict=True)
            arrays = [old if new is None else new for new, old in pairs]
        self.store.write(self.variables, arrays, self.shardings)

    def _run_first(self, batch: Batch) -> Result:
        """Memory may run out on a new shape, so its first step keeps a copy on the host.

        Sharded state is too large for that, so there the free memory is checked first.
        """
        if batch.signature not in self._compiled:
            self.compile(batch)
        step, state = self._compiled.pop(batch.signature), self.read()
        temporary = step.memory_analysis().temp_size_in_bytes if self.jit else 0
        if self.variable_shardings:
            self._require_memory(temporary)
        launch = step
        if temporary > LARGE_SHARE_OF_FREE_MEMORY * free_bytes(self.sharding):
            launch = allocation_lock.for_step()(step)
        saved = None if self.variable_shardings else jax.tree.map(HostCopy, state)
        with interrupts_held():
            try:
                state, result = jax.block_until_ready(launch(state, batch.data))
            except Exception:
                state = jax.tree.map(HostCopy.restored, saved) if saved else state
                raise
            finally:
                self.write(state)
        self._compiled[batch.signature] = step
        self._launches[batch.signature] = launch
        return result

    def _require_memory(self, needed: int) -> None:
        if needed > free_bytes(self.sharding):
            gc.collect()  # an earlier model may still hold memory
        if needed > (free := min(cluster.all_gather(free_bytes(self.sharding)))):
            raise ValueError(
                f"Out of memory: the step needs {format_bytes(needed)} beside its variables, and "
                f"{format_bytes(free)} are free."
            )

    def compile(self, batch: Batch) -> Any:
        """It moves no variable, so it can tell how much memory the step would need."""
        if not self.jit:
            step = functools.partial(self.step, batch.batch_size)
            self._compiled[batch.signature] = functools.partial(_run_eagerly, step, self.sharding)
            return self._compiled[batch.signature]
        with gc_paused():
            traced = self._trace(batch)
            try:
                lowered = traced.lower()
            except TypeError:  # only now does JAX miss a faster form's forward-mode derivative
                with tuned(replace(current_tuning(), gpu_kernels=False)):
                    traced = self._trace(batch)
                lowered = traced.lower()
        self.traces[batch.signature] = traced
        graphs = on_gpus(self.sharding) and current_tuning().cuda_graphs
        with compiling_on(self.sharding):
            compiled = self.executables.compile(lowered, graphs, constant_bytes(traced))
        self._compiled[batch.signature] = compiled
        return compiled

    def _trace(self, batch: Batch) -> jax.stages.Traced:
        step = functools.partial(self.step, batch.batch_size)
        variables = list(map(stored_type, self.variables, self.shardings))
        state = StepState(variables, self.replica_state.arrays if self.replica_state else [])
        options = product_options(self.variables) if on_gpus(self.sharding) else {}
        jitted = jax.jit(
            step if self.donates else functools.partial(_without_unchanged, step),
            donate_argnums=0 if self.donates else (),
            out_shardings=(jax.tree.map(lambda array: array.sharding, state), None),
            compiler_options=options | overlap_options(self.sharding) or None,
        )
        return jitted.trace(state, batch.data)


def constant_bytes(traced: jax.stages.Traced) -> int:
    """Of the arrays that the step reads from elsewhere, such as another model's weights."""
    return sum(getattr(constant, "nbytes", 0) for constant in traced.jaxpr.consts)


def _without_unchanged(step: Callable, state: StepState, data: Tree) -> tuple[StepState, Result]:
    """Returns None for a variable that the step leaves alone, which XLA would copy."""
    new, result = step(state, data)
    pairs = zip(new.variables, state.variables, strict=True)
    return new._replace(variables=[None if a is b else a for a, b in pairs]), result


def _run_eagerly(
    step: Callable, sharding: jax.sharding.Sharding, state: StepState, data: Tree
) -> tuple[StepState, Result]:
    """JAX shards each operation as its inputs are, which can leave a new value sharded."""
    state, result = step(state, data)
    return jax.device_put(state, sharding), result
