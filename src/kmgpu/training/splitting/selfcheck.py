"""Finds a plan under which the split step equals the one-device step, or says why none does."""

import itertools
from collections.abc import Callable
from dataclasses import replace

import keras
import numpy as np

from kmgpu.engines.protocol import Collectives, Engine, Mode, ReplicaFunction, Tensor, Tree
from kmgpu.keras_hooks import call_model, is_seed_state
from kmgpu.training.errors import SplitError
from kmgpu.training.feeding.batches import HostBatch
from kmgpu.training.splitting import comparison
from kmgpu.training.splitting.known import is_stock, overrides
from kmgpu.training.splitting.plan import Plan
from kmgpu.training.splitting.rows import Rows, is_tensor
from kmgpu.training.splitting.step import SplitStep
from kmgpu.training.splitting.survey import survey

_FEW_ROWS = 5


def plan_for(
    model: keras.Model, mode: Mode, engine: Engine, sample: HostBatch, self_check: bool
) -> Plan:
    """Changes no variable."""
    try:
        trial = _Trial(model, mode, engine, sample.resized(_few_rows(sample, len(engine.devices))))
    except Exception:  # the model may be tied to its batch size, as a stateful RNN is
        trial = _Trial(model, mode, engine, sample)
    plan = trial.first_plan
    if not self_check or not plan.suspects:
        return plan

    culprit = None
    while not trial.passes(plan):
        found = trial.find_culprit(plan)
        culprit = found or culprit
        # Its twins will have the same fault, and each round costs two compilations.
        twins = [
            layer for layer in plan.suspects if type(layer) is type(found) and not is_stock(layer)
        ]
        wider = plan.with_whole([found, *twins] if found else [])
        if wider.whole == plan.whole:
            wider = plan.with_whole([model, *plan.suspects])
        if wider.whole == plan.whole:
            raise SplitError(_explain(model, culprit, len(engine.devices))) from trial.error
        plan = wider
    return plan


def _few_rows(sample: HostBatch, replicas: int) -> int:
    """A prime, so that the shards are uneven, and no other axis is mistaken for the rows."""
    axes = [n for a in keras.tree.flatten(sample.arrays) if a is not None for n in a.shape[1:]]
    least = max(replicas + 1, min(_FEW_ROWS, sample.rows))
    primes = (n for n in itertools.count(least) if all(n % d for d in range(2, n)))
    return next(n for n in primes if n not in axes)


def _explain(model: keras.Model, culprit: keras.Layer | None, replicas: int) -> str:
    if culprit is not None:
        subject = f"Layer {culprit.name!r} ({type(culprit).__name__})"
    else:
        method = "compute_loss" if overrides(model, "compute_loss") else "call"
        subject = f"{type(model).__name__}.{method}"
    return (
        f"{subject} gives another result on {replicas} devices than on one, even when it is given "
        "the whole batch. No weight has changed. Let tensors pass between layers only as "
        "arguments and results, with the rows on the first axis, or train with devices=1. "
        "Trainer(self_check=False) accepts the difference."
    )


class _Trial:
    """A few rows through the model on one device, to hold plans against."""

    def __init__(self, model: keras.Model, mode: Mode, engine: Engine, batch: HostBatch) -> None:
        self._engine, self._one = engine, engine.first_device()
        self._batch = batch
        self._whole_step = SplitStep(
            model=model, mode=mode, plan=None, stateful=engine.stateful, fixed_randomness=True
        )
        self._variables = self._whole_step.variables
        self._values = [np.asarray(variable.numpy()) for variable in self._variables]
        self._rounding = comparison.rounding_of(model, engine.devices[0].startswith("gpu"))
        self._references: dict[Callable, tuple[Tree, Tree]] = {}
        self._layers: dict[tuple, tuple[int, keras.Layer | None]] = {}
        self._raised_in: keras.Layer | None = None
        self.error: Exception | None = None
        self.first_plan = survey(self._whole_step, self._one, self._values, batch.place(self._one))

    def passes(self, plan: Plan) -> bool:
        references = self._reference(self._results)
        step = replace(self._whole_step, plan=plan)
        try:
            actual = self._run(self._engine, self._results(step))(self._shaken)
        except Exception as error:
            if self._engine.is_out_of_memory(error):
                raise
            stack = step.last_replica.stack if step.last_replica else []
            suspects = [layer for layer in stack if id(layer) not in plan.whole]
            custom = [layer for layer in suspects if layer in plan.suspects]
            self.error, self._raised_in = error, (custom or suspects or [None])[-1]
            return False
        self.error = self._raised_in = None
        return not any(self._differs(actual, references, part) for part in actual)

    def find_culprit(self, plan: Plan) -> keras.Layer | None:
        """The layer whose code made the first tensor that differs."""
        if self.error is not None:
            return self._raised_in
        references = self._reference(self._crossings)
        actual = self._run(self._engine, self._crossings(replace(self._whole_step, plan=plan)))(
            self._shaken
        )
        for key in sorted(actual.keys() & references[0].keys(), key=lambda k: self._layers[k][0]):
            if self._differs(actual, references, key):
                return self._layers[key][1]
        return None

    def _differs(self, actual: Tree, references: tuple[Tree, Tree], key: object) -> bool:
        expected, moved = references
        return comparison.differs(actual[key], expected[key], moved[key], self._rounding)

    @property
    def _shaken(self) -> list[np.ndarray]:
        """The weights, with values for those that are zero: they would hide what precedes them."""
        generator = np.random.default_rng(0)
        return [
            generator.normal(0, 0.1, value.shape).astype(value.dtype)
            if self._is_weight(variable) and not value.any()
            else value
            for variable, value in zip(self._variables, self._values, strict=True)
        ]

    @staticmethod
    def _is_weight(variable: keras.Variable) -> bool:
        return variable.trainable and keras.backend.is_float_dtype(variable.dtype)

    def _reference(self, make: Callable[[SplitStep], ReplicaFunction]) -> tuple[Tree, Tree]:
        """The one-device result, and how it moves when the weights are rounded differently."""
        if make not in self._references:
            run, values = self._run(self._one, make(self._whole_step)), self._shaken
            chosen = list(map(self._is_weight, self._variables))
            moved = comparison.jittered(values, chosen, self._rounding)
            self._references[make] = run(values), run(moved)
        return self._references[make]

    def _run(self, engine: Engine, function: ReplicaFunction) -> Callable[[list], Tree]:
        compiled, batch = engine.replicate(function), self._batch.place(engine)
        return lambda values: compiled(values, batch)

    def _results(self, step: SplitStep) -> ReplicaFunction:
        def results(collectives: Collectives, values: list[Tensor], shard: Tree, rows: int) -> Tree:
            outcome, own_rows = step.on_replica(collectives, values, shard, rows)
            state = [
                outcome.written[id(variable)]
                for variable in step.model.variables
                if id(variable) in outcome.written and not is_seed_state(variable)
            ]
            if outcome.sums is not None:
                sums = outcome.sums
                return {"loss": sums.loss, "gradients": sums.gradients, "state": state}
            outputs = outcome.whole
            if outputs is None:
                outputs = keras.tree.map_structure(Rows(collectives, rows).whole, own_rows)
            return {"outputs": outputs, "state": state}

        return results

    def _crossings(self, step: SplitStep) -> ReplicaFunction:
        def tensors(collectives: Collectives, values: list[Tensor], shard: Tree, rows: int) -> Tree:
            x, _, _ = keras.utils.unpack_x_y_sample_weight(shard)
            with step.running(collectives, values, rows) as (replica, _):
                call_model(step.model, x, training=step.mode == "train")
            found = {}
            for position, crossing in enumerate(replica.crossings):
                surveyed = self.first_plan.row_entries.get(crossing.key, ())
                pairs = zip(crossing.tensors, surveyed, strict=False)
                found[crossing.key] = [
                    replica.rows.whole(tensor) if crossing.split and entries else tensor
                    for tensor, entries in pairs
                    if is_tensor(tensor)
                ]
                self._layers[crossing.key] = (position, crossing.maker)
            return found

        return tensors
