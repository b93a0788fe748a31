"""One replica's forward pass, and its share of the loss.

The shares add up to the loss of the whole batch. A term that every replica computes in full
counts 1/N on each.
"""

import keras
from keras import ops

from kmgpu import keras_hooks as hooks
from kmgpu.engines.protocol import Tensor, Tree
from kmgpu.training.feeding.batches import map_present
from kmgpu.training.splitting.known import overrides
from kmgpu.training.splitting.losses import loss_stays_split, output_trackers
from kmgpu.training.splitting.metrics import metrics_stay_split
from kmgpu.training.splitting.outcome import Outcome, Sums
from kmgpu.training.splitting.replica import Replica
from kmgpu.training.splitting.scope import ReplicaScope


def forward(
    model: keras.Model, replica: Replica, scope: ReplicaScope, shard: Tree, training: bool
) -> tuple[Outcome, Tree]:
    """The outcome without gradients, and the shard for the metrics if they stay split."""
    rows = replica.rows
    x, y, weights = keras.utils.unpack_x_y_sample_weight(shard)
    y_pred = hooks.call_model(model, x, training=training)
    # Keras's losses and metrics reduce the last axis, which must not be the rows.
    by_rows = (
        replica.split
        and replica.outputs_are_rows(y_pred)
        and all(len(output.shape) > 1 for output in keras.tree.flatten(y_pred))
    )
    split_loss = by_rows and loss_stays_split(model)
    split_metrics = by_rows and metrics_stay_split(model)

    whole = None
    if not (split_loss and split_metrics):
        reads_x = overrides(model, "compute_loss") or overrides(model, "compute_metrics")
        whole_x, whole_y, whole_weights = map_present(
            rows.whole, (x if reads_x else None, y, weights)
        )
        whole = (whole_x, whole_y, replica.gather_outputs(y_pred), whole_weights)

    if split_loss:
        share = hooks.compiled_loss(model)(y, y_pred, weights)
        _restore_added_losses(replica, scope)
        for term in model.losses:
            share += ops.sum(ops.cast(term, share.dtype)) / rows.layout.replicas
    else:
        assert whole is not None
        _restore_added_losses(replica, scope)
        with replica.whole_batch():
            share = hooks.compute_loss(model, *whole, training=training) / rows.layout.replicas

    written = scope.written()
    # Keras has just logged the shares of the outputs' losses; the update logs their sums instead.
    logs_shares = split_loss and _drop_output_logs(model, written)
    output_losses = replica.shard_loss.shares if logs_shares else []
    sums = Sums([], share, output_losses, [], _take_local_state(replica, written))
    if split_metrics:
        return Outcome(sums, written), (y, y_pred, weights)
    return Outcome(sums, written, whole), None


def _restore_added_losses(replica: Replica, scope: ReplicaScope) -> None:
    """On TensorFlow, another replica's call has made the layers forget their losses."""
    added, replica.losses = replica.losses, []
    scope.losses.clear()
    for layer, loss in added:
        layer.add_loss(loss)


def _drop_output_logs(model: keras.Model, written: dict[int, Tensor]) -> bool:
    """Whether there were any."""
    keys = {id(variable) for tracker in output_trackers(model) for variable in tracker.variables}
    return bool([written.pop(key) for key in keys & written.keys()])


def _take_local_state(replica: Replica, written: dict[int, Tensor]) -> dict[int, Tensor]:
    layout = replica.rows.layout
    fractions = (layout.real.sum(1) / layout.rows).astype("float32")
    taken = {key: written.pop(key) for key in list(written) if key in replica.local_state}
    return {
        key: value * ops.cast(replica.rows.collectives.pick(fractions), value.dtype)
        for key, value in taken.items()
    }
