"""`kmgpu bench ranks`: worker processes against one process, for each method and rank count."""

from collections.abc import Callable
from typing import Any, NamedTuple

from kmgpu.bench.child import ChildRunner, ChildSetup
from kmgpu.bench.devices import choose_backends
from kmgpu.bench.errors import BenchError, ChildError
from kmgpu.bench.experiments.experiment import Experiment
from kmgpu.bench.experiments.ranks.methods import (
    COLLECTIVES_IN_GRAPHS,
    FULL_PRECISION,
    JAX_ONLY,
    METHODS,
    RANK_COUNTS,
    placement,
    reference_of,
)
from kmgpu.bench.suite import CaseReport
from kmgpu.cluster.gpus import visible_gpus
from kmgpu.results import OK
from kmgpu.results.ranks import FAILED, RANKS, SAME, SUITE, RankCheck

_WORKER = "kmgpu.bench.experiments.ranks.supervisor:check"
_GPU_TIMEOUT_SEC, _CPU_TIMEOUT_SEC = 240, 900
_ENVIRONMENT = {
    **FULL_PRECISION,
    # Four processes may share a card.
    "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.2",
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    "NCCL_DEBUG": "WARN",  # prints its version too
}


class RanksUnit(NamedTuple):
    method: str
    ranks: int
    backend: str


def run_check(unit: RanksUnit, call: Callable[[], dict[str, Any]]) -> tuple[RankCheck, str]:
    """The check that a child process returns. If that fails, a failed check and the child's log."""
    try:
        return RankCheck(**call()), ""
    except ChildError as error:
        reference = reference_of(unit.method, unit.ranks)
        check = RankCheck(
            **unit._asdict(), outcome=FAILED, reference=reference, detail=error.detail
        )
        return check, error.log


class Ranks(Experiment):
    name = SUITE
    device_kind = "gpu, or on the cpu"
    description = "Whether several worker processes compute what one does, with every exchange"
    format = RANKS

    def units(self) -> list[RanksUnit]:
        options = self.context.options
        methods = dict.fromkeys(options.only or METHODS)
        if unknown := [method for method in methods if method not in METHODS]:
            raise BenchError(f"{SUITE} has no method {unknown[0]!r}; it has {', '.join(METHODS)}")
        units = [
            RanksUnit(method, ranks, backend)
            for backend in choose_backends(options.backend)
            for ranks in RANK_COUNTS
            # On a shared GPU, NCCL could hang in a method that came after this one.
            for method in sorted(methods, key=lambda it: it == COLLECTIVES_IN_GRAPHS)
            if method not in JAX_ONLY or backend == "jax"
        ]
        if not units:
            raise BenchError(f"the method {next(iter(methods))} runs on jax only")
        return units

    def is_complete(self, unit: RanksUnit, checks: list[RankCheck]) -> bool:
        where = placement(len(visible_gpus().gpus), unit.ranks)
        return all(check.outcome == SAME and check.placement == where for check in checks)

    def prepare(self, pending: list[RanksUnit]) -> list[list[RanksUnit]]:
        self._pending = pending
        return [pending]

    def run_unit(self, unit: RanksUnit, runner: ChildRunner) -> CaseReport:
        # Workers take long to start, so one set of them also trains the methods that follow.
        later = self._pending[self._pending.index(unit) :]
        methods = [it.method for it in later if it._replace(method=unit.method) == unit]
        gpus, scratch = visible_gpus().gpus, str(runner.folder)
        arguments = {"methods": methods, "ranks": unit.ranks, "gpus": gpus, "scratch": scratch}
        setup = ChildSetup({**_ENVIRONMENT, "KERAS_BACKEND": unit.backend}, key=unit.ranks)
        limit = _GPU_TIMEOUT_SEC if gpus else _CPU_TIMEOUT_SEC
        check, log = run_check(unit, lambda: runner.call(_WORKER, arguments, setup, limit))
        size = check.detail or f"error {check.error}, allowed {check.allowed_error}"
        status = OK if check.outcome == SAME else check.outcome
        return CaseReport(
            records=[check], status=status, summary=f"{check.outcome} ({size})", log=log
        )
