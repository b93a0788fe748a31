"""Finds a plan under which the split step equals the one-device step, or says why none does."""

from dataclasses import replace

import keras

from kmgpu.engines.protocol import Engine, Mode
from kmgpu.training.errors import SplitError
from kmgpu.training.feeding.batches import HostBatch
from kmgpu.training.splitting.known import is_stock, overrides
from kmgpu.training.splitting.plan import Plan
from kmgpu.training.splitting.trial import Trial, Verdict


def plan_for(
    model: keras.Model, mode: Mode, engine: Engine, sample: HostBatch, self_check: bool
) -> Plan:
    """Changes no variable."""
    trial = Trial.on_few_rows(model, mode, engine, sample)
    return checked_plan(trial) if self_check and trial.first_plan.suspects else trial.first_plan


def checked_plan(trial: Trial) -> Plan:
    """Gives ever more layers the whole batch, until the step is exact."""
    plan = trial.first_plan
    while True:
        verdict = trial.judge(plan)
        wider = _widened(plan, verdict, trial.model)
        if wider.whole != plan.whole:
            plan = wider
        elif verdict.exact:
            return replace(plan, shared_lookups=verdict.shared_lookups)
        else:
            raise SplitError(_explain(trial, verdict.culprit)) from verdict.error


def _widened(plan: Plan, verdict: Verdict, model: keras.Model) -> Plan:
    culprit = verdict.culprit
    if culprit is not None and id(culprit) not in plan.whole:
        # Layers of its class will have the same fault, and each round costs a compilation.
        alike = [x for x in plan.suspects if type(x) is type(culprit) and not is_stock(x)]
        return plan.with_whole([culprit, *alike])
    return plan if verdict.exact else plan.with_whole([model, *plan.suspects])


def _explain(trial: Trial, culprit: keras.Layer | None) -> str:
    model = trial.model
    others = [layer for layer in trial.first_plan.suspects if layer is not model]
    if culprit is not None and culprit is not model:
        subject = f"Layer {_named(culprit)}"
    elif culprit is None and overrides(model, "compute_loss"):
        subject = f"{type(model).__name__}.compute_loss"
    elif culprit is None and others:
        subject = f"The loss or the gradient of layer {' or '.join(map(_named, others[:5]))}"
    else:
        subject = f"{type(model).__name__}.call"
    return (
        f"{subject} gives another result on {trial.replicas} devices than on one, even when it is "
        "given the whole batch. No weight has changed. Pass tensors between layers only as "
        "arguments and results, keep state in variables and draw with keras.random, or train "
        "with devices=1. Trainer(self_check=False) accepts the difference."
    )


def _named(layer: keras.Layer) -> str:
    return f"{layer.name!r} ({type(layer).__name__})"
