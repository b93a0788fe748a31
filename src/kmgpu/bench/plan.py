"""Turns suites into the groups of cases that this machine can run."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from kmgpu.bench.case import Case
from kmgpu.bench.errors import BenchError
from kmgpu.bench.implementations import IMPLEMENTATIONS, KERAS_BACKENDS
from kmgpu.bench.provenance import is_installed
from kmgpu.bench.suite import Comparison, Suite, built_in_suites, read_suite
from kmgpu.workloads import Workload

QUICK_SUITE = "quick"

GpusByBackend = Mapping[str, Sequence[str]]


@dataclass(frozen=True, kw_only=True)
class Group:
    """One workload on one back end, with all its implementations and device counts.

    Its rows share a run id, and only they are compared with each other.
    """

    suite: str
    backend: str
    workload: Workload
    batch_per_device: int
    device_kind: str
    cases: tuple[Case, ...]

    @property
    def key(self) -> str:
        return f"{self.workload.model}:{self.batch_per_device}"

    @property
    def label(self) -> str:
        workload = self.workload
        details = f"{workload.dataset}, {workload.precision}, {workload.data_format}"
        return f"{self.suite} {self.key} ({details}) on {self.backend}"


def choose_backends(asked: str | None) -> list[str]:
    """The back end that was asked for, else all that are installed."""
    if asked and asked not in KERAS_BACKENDS:
        raise BenchError(
            f"--backend (or KERAS_BACKEND) must be {' or '.join(KERAS_BACKENDS)}, not {asked!r}"
        )
    wanted = [asked] if asked else KERAS_BACKENDS
    if installed := [backend for backend in wanted if is_installed(backend)]:
        return installed
    raise BenchError(f"{' or '.join(wanted)} is not installed")


def default_suites(gpus: GpusByBackend) -> list[Suite]:
    """The GPU suites whose frameworks are installed, or without a GPU the quick profile."""
    paths = built_in_suites()
    if not any(gpus.values()):
        return [read_suite(paths[QUICK_SUITE])]
    suites = map(read_suite, paths.values())
    return [suite for suite in suites if suite.device_kind == "gpu" and _has_frameworks(suite)]


def plan(suites: Sequence[Suite], gpus: GpusByBackend, only: Sequence[str] = ()) -> list[Group]:
    """The groups on each back end in `gpus`. `only` holds `model` or `model:batch` filters."""
    names = [suite.name for suite in suites]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise BenchError(f"two suites are called {min(repeated)}, and would share a result file")
    groups = [group for suite in suites for group in _groups(suite, gpus)]
    for wanted in only:
        if not any(_matches(group, wanted) for group in groups):
            keys = ", ".join(dict.fromkeys(group.key for group in groups))
            raise BenchError(f"--only {wanted} matches no workload; there are {keys}")
    return [group for group in groups if not only or any(_matches(group, w) for w in only)]


def gpu_counts(available: int) -> list[int]:
    """The powers of two below `available`, and `available` itself."""
    return sorted({available, *(2**power for power in range(available.bit_length()))})


def _matches(group: Group, wanted: str) -> bool:
    return wanted in (group.workload.model, group.key)


def _has_frameworks(suite: Suite) -> bool:
    frameworks = {
        IMPLEMENTATIONS[contender.implementation].framework
        for comparison in suite.comparisons
        for contender in comparison.contenders
    }
    return all(is_installed(framework) for framework in frameworks if framework)


def _groups(suite: Suite, gpus: GpusByBackend) -> Iterator[Group]:
    backends = [backend for backend in gpus if suite.device_kind == "cpu" or gpus[backend]]
    if not backends:
        raise BenchError(
            f"the suite {suite.name} needs a GPU, and none is visible to {' or '.join(gpus)}; "
            f"the suite {QUICK_SUITE} runs on the CPU"
        )
    for backend in backends:
        counts = suite.devices or gpu_counts(len(gpus[backend]))
        for comparison in suite.comparisons:
            yield Group(
                suite=suite.name,
                backend=backend,
                workload=comparison.workload,
                batch_per_device=comparison.schedule.batch_per_device,
                device_kind=suite.device_kind,
                cases=tuple(_cases(comparison, backend, suite.device_kind, counts)),
            )


def _cases(
    comparison: Comparison, backend: str, device_kind: str, counts: Sequence[int]
) -> Iterator[Case]:
    for devices in counts:
        for contender in comparison.contenders:
            yield Case(
                workload=comparison.workload,
                schedule=comparison.schedule,
                implementation=contender.implementation,
                settings=contender.settings,
                backend=IMPLEMENTATIONS[contender.implementation].framework or backend,
                device_kind=device_kind,
                devices=devices,
            )
