"""The step, written once, for one replica: forward, loss, local gradient, exchange, update.

Each replica differentiates its *share* of the loss, and the shares add up to the loss of the
whole batch. A term that every replica computes in full counts 1/N on each.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import keras
from keras import ops

from kmgpu import keras_hooks as hooks
from kmgpu.engines.protocol import Collectives, Mode, Tensor, Tree
from kmgpu.training.feeding.batches import map_present
from kmgpu.training.splitting import metrics
from kmgpu.training.splitting.known import overrides
from kmgpu.training.splitting.losses import loss_stays_split
from kmgpu.training.splitting.overflow import with_float16_overflow
from kmgpu.training.splitting.plan import Plan
from kmgpu.training.splitting.replica import Replica
from kmgpu.training.splitting.rows import Rows
from kmgpu.training.splitting.scope import ReplicaScope


class Sums(NamedTuple):
    """What the replicas add up."""

    gradients: list[Tensor]
    loss: Tensor
    output_losses: list[Tensor]
    metric_increments: list[Tensor]
    local_state: dict[int, Tensor]  # weighted by each replica's rows


class Outcome(NamedTuple):
    sums: Sums | None
    written: dict[int, Tensor]  # new values, by the variable's id
    # Gathered: (x, y, y_pred, sample_weight) for metrics that need the whole batch, or predictions.
    whole: Tree = None


@dataclass(kw_only=True)
class SplitStep:
    model: keras.Model
    mode: Mode
    plan: Plan | None  # None computes as stock Keras does, for a single replica
    stateful: bool
    local_batch_norm: bool = False
    fixed_randomness: bool = False

    def __post_init__(self) -> None:
        model = self.model
        # Only TensorFlow lets a layer draw without a generator of its own.
        self._global_generator = hooks.global_seed_generator() if self.stateful else None
        self._weights = model.trainable_variables if self.mode == "train" else []
        others = [*model.variables, *model.metrics_variables]
        if self.mode == "train":
            others += model.optimizer.variables
        if self._global_generator:
            others.append(self._global_generator.state)
        self._by_id = {id(variable): variable for variable in [*self._weights, *others]}
        self.variables = list(self._by_id.values())
        self.last_replica: Replica | None = None  # for those who study the trace
        self.writers: list[tuple[keras.Layer, keras.Variable]] = []

    def on_replica(
        self, collectives: Collectives, values: list[Tensor], shard: Tree, rows: int
    ) -> tuple[Outcome, Tree]:
        if self.mode == "predict":
            return collectives.fuse(self._predict, values, shard, rows)
        outcome = collectives.fuse(self._local_outcome, values, shard, rows)
        # The exchange. Unscaling, clipping and the overflow decision come after it, in `commit`.
        return outcome._replace(sums=collectives.sum(outcome.sums)), None

    def commit(self, outcome: Outcome, rows: int, apply_gradients: Callable) -> Tree:
        self.last_replica, self.writers = None, []
        model, sums = self.model, outcome.sums
        for key, value in {**outcome.written, **(sums.local_state if sums else {})}.items():
            self._by_id[key].assign(value)
        if sums is None:
            return outcome.whole
        if sums.gradients:
            apply_gradients(with_float16_overflow(model, sums.gradients))
        hooks.loss_tracker(model).update_state(sums.loss, sample_weight=rows)
        for tracker, loss in zip(self._output_trackers(), sums.output_losses, strict=False):
            tracker.update_state(loss, sample_weight=rows)
        if outcome.whole is not None:
            return model.compute_metrics(*outcome.whole)
        for variable, increment in zip(
            metrics.summed_variables(model), sums.metric_increments, strict=True
        ):
            variable.assign_add(increment)
        return model.get_metrics_result()

    @contextlib.contextmanager
    def running(
        self, collectives: Collectives, values: list[Tensor], rows: int
    ) -> Iterator[tuple[Replica, ReplicaScope]]:
        """Inside, Keras reads `values` for the variables and computes as one replica."""
        replica = self.last_replica = Replica(
            Rows(collectives, rows),
            self.plan,
            local_batch_norm=self.local_batch_norm,
            fixed_randomness=self.fixed_randomness,
            global_generator=self._global_generator,
        )

        def on_write(variable: keras.Variable) -> None:
            self._by_id.setdefault(id(variable), variable)
            self.writers += [(layer, variable) for layer in replica.stack[-1:]]

        mapping = list(zip(self.variables, values, strict=True))
        with ReplicaScope(mapping, self.stateful, on_write) as scope, hooks.intercepted(replica):
            yield replica, scope

    def _predict(
        self, collectives: Collectives, values: list[Tensor], shard: Tree, rows: int
    ) -> tuple[Outcome, Tree]:
        x, _, _ = keras.utils.unpack_x_y_sample_weight(shard)
        with self.running(collectives, values, rows) as (replica, scope):
            outputs = hooks.call_model(self.model, x, training=False)
            if replica.outputs_are_rows(self.model, outputs):
                return Outcome(None, scope.written), outputs
            return Outcome(None, scope.written, replica.gather_outputs(self.model, outputs)), None

    def _local_outcome(
        self, collectives: Collectives, values: list[Tensor], shard: Tree, rows: int
    ) -> Outcome:
        count = len(self._weights)

        def objective(weights: list[Tensor]) -> tuple[Tensor, tuple[Outcome, Tree]]:
            with self.running(collectives, [*weights, *values[count:]], rows) as (replica, scope):
                outcome, for_metrics = self._forward(replica, scope, shard)
                assert outcome.sums is not None
                share = ops.sum(outcome.sums.loss)
                scaled = self.model.optimizer.scale_loss(share) if count else share
            return scaled, (outcome, for_metrics)

        if count:
            gradients, (outcome, for_metrics) = collectives.differentiate(objective, values[:count])
        else:
            gradients, (outcome, for_metrics) = [], objective([])[1]
        assert outcome.sums is not None
        increments = []
        if for_metrics is not None:
            increments = metrics.increments(self.model, Rows(collectives, rows), for_metrics)
        sums = outcome.sums._replace(gradients=gradients, metric_increments=increments)
        return outcome._replace(sums=sums)

    def _forward(self, replica: Replica, scope: ReplicaScope, shard: Tree) -> tuple[Outcome, Tree]:
        """The outcome without gradients, and the shard for the metrics if they stay split."""
        model, rows = self.model, replica.rows
        x, y, weights = keras.utils.unpack_x_y_sample_weight(shard)
        y_pred = hooks.call_model(model, x, training=self.mode == "train")
        # Keras's losses and metrics reduce the last axis, which must not be the rows.
        by_rows = (
            self.plan is not None
            and replica.outputs_are_rows(model, y_pred)
            and all(len(output.shape) > 1 for output in keras.tree.flatten(y_pred))
        )
        split_loss = by_rows and loss_stays_split(model)
        split_metrics = by_rows and metrics.metrics_stay_split(model)

        whole = None
        if not (split_loss and split_metrics):
            reads_x = overrides(model, "compute_loss") or overrides(model, "compute_metrics")
            whole_x, whole_y, whole_weights = map_present(
                rows.whole, (x if reads_x else None, y, weights)
            )
            whole = (whole_x, whole_y, replica.gather_outputs(model, y_pred), whole_weights)

        output_losses = []
        if split_loss:
            share = hooks.compiled_loss(model)(y, y_pred, weights)
            # Keras has just logged the shares; `commit` logs their sums instead.
            logged = [
                scope.written.pop(id(variable), None) is not None
                for tracker in self._output_trackers()
                for variable in tracker.variables
            ]
            output_losses = replica.shard_loss.shares if any(logged) else []
            self._restore_added_losses(replica, scope)
            for term in model.losses:
                share += ops.sum(ops.cast(term, share.dtype)) / rows.layout.replicas
        else:
            assert whole is not None
            self._restore_added_losses(replica, scope)
            with replica.whole_batch():
                loss = hooks.compute_loss(model, *whole, training=self.mode == "train")
            share = loss / rows.layout.replicas

        fraction = rows.collectives.pick(rows.layout.real.mean(1, dtype="float32"))
        fraction *= rows.layout.width / rows.layout.rows
        local_state = {
            key: value * ops.cast(fraction, value.dtype)
            for key, value in scope.written.items()
            if key in replica.local_state
        }
        written = {key: value for key, value in scope.written.items() if key not in local_state}
        sums = Sums([], share, output_losses, [], local_state)
        if split_metrics:
            return Outcome(sums, written), (y, y_pred, weights)
        return Outcome(sums, written, whole), None

    def _output_trackers(self) -> list[keras.Metric]:
        compiled = hooks.compiled_loss(self.model)
        return [] if compiled is None else compiled.metrics

    @staticmethod
    def _restore_added_losses(replica: Replica, scope: ReplicaScope) -> None:
        """On TensorFlow, another replica's call has made the layers forget their losses."""
        added, replica.losses = replica.losses, []
        scope.losses.clear()
        for layer, loss in added:
            layer.add_loss(loss)
