"""Steps as the pure functions that JAX compiles."""

import itertools

import jax
import keras
from jax.sharding import Mesh, PartitionSpec

from kmgpu.engines.jax.collectives import AXIS, JaxCollectives
from kmgpu.engines.jax.program import PureStep
from kmgpu.engines.protocol import Mode, Result, Step, Tensor, Tree

REPLICATED = PartitionSpec()
BY_ROWS = PartitionSpec(AXIS)


def split_step(model: keras.Model, step: Step, mesh: Mesh) -> PureStep:
    def apply_gradients(gradients: list[Tensor]) -> None:
        optimizer, weights = model.optimizer, model.trainable_variables
        new_weights, new_slots = optimizer.stateless_apply(
            [slot.value for slot in optimizer.variables],
            gradients,
            [weight.value for weight in weights],
        )
        for variable, value in zip(
            [*weights, *optimizer.variables], [*new_weights, *new_slots], strict=True
        ):
            variable.assign(value)

    def pure(rows: int, values: list[Tensor], data: Tree) -> tuple[list[Tensor], Result]:
        def replica(values: list[Tensor], shard: Tree) -> tuple[list[Tensor], Result]:
            outcome, shards = step.on_replica(JaxCollectives(mesh.size), values, shard, rows)
            with keras.StatelessScope(list(zip(step.variables, values, strict=True))) as scope:
                shared = step.commit(outcome, rows, apply_gradients)
            return [scope.get_current_value(v) for v in step.variables], Result(shared, shards)

        # With check_vma, `grad` would add an all-reduce of its own to the step's exchange.
        return jax.shard_map(
            replica,
            mesh=mesh,
            in_specs=(REPLICATED, BY_ROWS),
            out_specs=(REPLICATED, Result(REPLICATED, BY_ROWS)),
            check_vma=False,
        )(values, data)

    return pure


def own_step(model: keras.Model, mode: Mode) -> tuple[PureStep, list[keras.Variable]]:
    """The model's own stateless step, and the variables whose values it takes."""
    groups = [model.trainable_variables, model.non_trainable_variables]
    if mode == "train":
        groups.append(model.optimizer.variables)
    if mode != "predict":
        groups.append(model.metrics_variables)

    def pure(rows: int, values: list[Tensor], data: Tree) -> tuple[list[Tensor], Result]:
        remaining = iter(values)
        state = tuple(list(itertools.islice(remaining, len(group))) for group in groups)
        shared, new_state = getattr(model, f"{mode}_step")(state, data)
        if mode == "predict":
            new_state = (state[0], new_state)
        return list(itertools.chain(*new_state)), Result(shared)

    return pure, list(itertools.chain(*groups))
