"""Sorts the rows of a file into the groups whose rates may be compared."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import TypeVar

from kmgpu.report import wording
from kmgpu.results import Row, Scaling, ratio_to, scaling_of
from kmgpu.results.comparing import KERAS_BACKENDS, work_in_run

NO_FEEDING = "keras_no_feeding"

Item = TypeVar("Item")


@dataclass(frozen=True, kw_only=True)
class Entry:
    """A row with what is computed from it. `variant` tells it from others of its name."""

    row: Row
    variant: str
    share_of_no_feeding: float | None
    gpu_scaling: Scaling | None

    @property
    def name(self) -> str:
        return wording.implementation(self.row.implementation)

    @property
    def label(self) -> str:
        return wording.listed([self.name, self.variant])


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The implementations that did the same work on the same devices in one run."""

    workload: str
    hardware: str
    entries: list[Entry]


def comparisons_in(rows: Sequence[Row]) -> list[Comparison]:
    """In the order of the file, with the device counts of one workload next to each other."""
    comparisons = []
    for run in grouped(rows, work_in_run):
        for on_backend in _split_by_backend(run):
            by_devices = sorted(on_backend, key=attrgetter("devices"))
            for group in grouped(by_devices, attrgetter("devices")):
                comparisons.append(_comparison(group, run))
    return comparisons


def grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _split_by_backend(run: list[Row]) -> list[list[Row]]:
    # Another framework's rows stand beside Keras's, unless there are two Keras back ends.
    keras_backends = {row.backend for row in run if row.backend in KERAS_BACKENDS}
    return grouped(run, attrgetter("backend")) if len(keras_backends) > 1 else [run]


def _comparison(group: list[Row], run: list[Row]) -> Comparison:
    group = sorted(group, key=lambda row: wording.rank_of(row.implementation))
    entries = [
        Entry(
            row=row,
            variant=_variant(row, group),
            share_of_no_feeding=ratio_to(NO_FEEDING, row, run),
            # Logical CPU devices share their cores, so their speedup says nothing about scaling.
            gpu_scaling=scaling_of(row, run) if row.device_kind == "gpu" else None,
        )
        for row in group
    ]
    return Comparison(
        workload=wording.workload(group[0]), hardware=wording.hardware(group), entries=entries
    )


def _variant(row: Row, group: list[Row]) -> str:
    namesakes = [other for other in group if other.implementation == row.implementation]
    common = set.intersection(*(set(wording.options(other)) for other in namesakes))
    return " ".join(option for option in wording.options(row) if option not in common)
