"""Makes a model's first plan, from a trace on one device."""

import keras
import numpy as np

from kmgpu.engines.protocol import Batch, Collectives, Engine, Tensor, Tree
from kmgpu.keras_hooks import all_layers, call_model, is_seed_state
from kmgpu.training.splitting import known
from kmgpu.training.splitting.plan import Plan
from kmgpu.training.splitting.rows import entries_per_row, is_tensor
from kmgpu.training.splitting.step import SplitStep


def survey(step: SplitStep, engine: Engine, values: list[np.ndarray], batch: Batch) -> Plan:
    """`step` has no plan, and `engine` one device."""

    def forward(collectives: Collectives, values: list[Tensor], data: Tree, rows: int) -> None:
        x, _, _ = keras.utils.unpack_x_y_sample_weight(data)
        with step.running(collectives, values, rows):
            call_model(step.model, x, training=step.mode == "train")

    engine.trace(forward, values, batch)
    replica = step.last_replica
    assert replica is not None

    # A loss or a state can be any function of the batch, so its layer gets the whole batch.
    harmless = known.batch_independent_state(step.model)
    whole = replica.loss_makers + [
        layer
        for layer, variable in step.writers
        if id(variable) not in harmless and not is_seed_state(variable)
    ]
    if known.overrides(step.model, "compute_metrics"):  # it runs once, after the replicas
        whole += filter(_keeps_tensors, all_layers(step.model))
    suspects = {}
    for crossing in replica.crossings:
        layer = crossing.layer
        if crossing.key[2] == "in":
            if known.needs_whole_batch(layer):
                whole.append(layer)
            if known.has_unknown_code(layer) or known.may_act_along_rows(layer, crossing.tensors):
                suspects[id(layer)] = layer
    row_entries = {
        crossing.key: [entries_per_row(tensor, batch.rows) for tensor in crossing.tensors]
        for crossing in replica.crossings
    }
    return Plan(
        row_entries=row_entries,
        shared_draws=frozenset(replica.shared_draws),
        suspects=tuple(suspects.values()),
    ).with_whole(whole)


def _keeps_tensors(layer: keras.Layer) -> bool:
    return not known.is_stock(layer) and any(map(_holds_tensor, vars(layer).values()))


def _holds_tensor(value: object) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(is_tensor, value.values() if isinstance(value, dict) else value))
    return is_tensor(value)
