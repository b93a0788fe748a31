"""Ratios, speedup and efficiency. They are computed from rows and never stored."""

from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter

from kmgpu.results.row import Row

KERAS_BACKENDS = ("tensorflow", "jax")
work_in_run = attrgetter(
    "suite", "machine", "run_id", "model", "dataset", "precision", "device_kind", "batch_per_device"
)
way_of_running = attrgetter("implementation", "backend", "data_format", "device_name", "settings")


@dataclass(frozen=True, kw_only=True)
class Scaling:
    """`speedup` is the rate over that of one device; `efficiency` is speedup over devices."""

    speedup: float
    efficiency: float


def ratio_to(baseline: str, row: Row, rows: Iterable[Row]) -> float | None:
    """The rate of `row` over that of the implementation `baseline` on the same work in one run.

    The baseline has the same devices, and the same back end unless `row` is from another
    framework. Of several baselines the fastest counts, so that a ratio never flatters. `None` if
    `row` failed or `rows` hold no such baseline.
    """
    return _over_fastest(
        row,
        (
            other
            for other in rows
            if other.implementation == baseline
            and other.devices == row.devices
            and (other.backend == row.backend or row.backend not in KERAS_BACKENDS)
        ),
    )


def scaling_of(row: Row, rows: Iterable[Row]) -> Scaling | None:
    """`row` against the one-device row of the same run that matches it in all but `devices`.

    `None` if `row` failed or `rows` hold no such row.
    """
    way = way_of_running(row)
    alone = (other for other in rows if other.devices == 1 and way_of_running(other) == way)
    speedup = _over_fastest(row, alone)
    return None if speedup is None else Scaling(speedup=speedup, efficiency=speedup / row.devices)


def _over_fastest(row: Row, candidates: Iterable[Row]) -> float | None:
    work = work_in_run(row)
    rates = [
        other.samples_per_sec
        for other in candidates
        if other.ok and other.samples_per_sec and work_in_run(other) == work
    ]
    return row.samples_per_sec / max(rates) if row.ok and row.samples_per_sec and rates else None
