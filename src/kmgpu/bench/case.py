"""One measurement to make, and what came of it."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kmgpu.bench.implementations import IMPLEMENTATIONS
from kmgpu.results import OK, format_settings
from kmgpu.workloads import Workload

FAILED = "failed"
OUT_OF_MEMORY = "out_of_memory"
TIMEOUT = "timeout"
SKIPPED = "skipped"


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """How much is trained. Each epoch after the warm-up is one repeat."""

    batch_per_device: int
    steps_per_epoch: int
    warmup_epochs: int = 1
    repeats: int = 5
    timeout_sec: int = 900

    @property
    def epochs(self) -> int:
        return self.warmup_epochs + self.repeats


@dataclass(frozen=True, kw_only=True)
class Case:
    """`settings` holds only those that the suite gives."""

    workload: Workload
    schedule: Schedule
    implementation: str
    settings: Mapping[str, int | bool] = field(default_factory=dict)
    backend: str
    device_kind: str
    devices: int

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Case":
        """The inverse of `dataclasses.asdict`."""
        workload, schedule = Workload(**fields["workload"]), Schedule(**fields["schedule"])
        return cls(**{**fields, "workload": workload, "schedule": schedule})

    @property
    def global_batch(self) -> int:
        return self.schedule.batch_per_device * self.devices

    @property
    def rows_per_epoch(self) -> int:
        return self.global_batch * self.schedule.steps_per_epoch

    @property
    def device_names(self) -> list[str]:
        return [f"{self.device_kind}:{index}" for index in range(self.devices)]

    @property
    def label(self) -> str:
        way = f"{self.implementation} {format_settings(self.settings)}".strip()
        return f"{way} on {self.devices} {self.device_kind}"

    @property
    def times_early_steps(self) -> bool:
        return bool(self.settings.get("early_steps"))

    def setting(self, name: str) -> int:
        return self.settings.get(name, IMPLEMENTATIONS[self.implementation].settings[name])


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """`epoch_secs` has every epoch, warm-up included. `log` is what a failed process printed."""

    status: str = OK
    detail: str = ""
    epoch_secs: list[float] = field(default_factory=list)
    step_secs: list[float] = field(default_factory=list)
    second_run_step_secs: list[float] = field(default_factory=list)
    parameters: int | None = None
    log: str = ""

    def figures(self, case: Case) -> dict[str, Any]:
        """The columns of a result row that were measured."""
        if self.status != OK:
            return {}
        timed = self.epoch_secs[case.schedule.warmup_epochs :]
        rates = [case.rows_per_epoch / seconds for seconds in timed]
        return {
            "samples_per_sec": _rounded(statistics.median(rates)),
            "samples_per_sec_min": _rounded(min(rates)),
            "samples_per_sec_max": _rounded(max(rates)),
            "first_epoch_sec": _rounded(self.epoch_secs[0]),
            "step_secs": _as_words(self.step_secs),
            "second_run_step_secs": _as_words(self.second_run_step_secs),
            "parameters": self.parameters,
        }


def _as_words(seconds: list[float]) -> str:
    return " ".join(f"{value:.4g}" for value in seconds)


def _rounded(value: float) -> float:
    return float(f"{value:.6g}")
