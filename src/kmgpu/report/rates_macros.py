"""The macros for throughput rows. Keywords are columns, and choose the workloads."""

from operator import attrgetter

from kmgpu.report import figures, wording
from kmgpu.report.comparisons import grouped
from kmgpu.report.site import Macro, Site
from kmgpu.report.unchanged import read_rows
from kmgpu.results import ResultsError


def macros(site: Site) -> list[Macro]:
    in_text: list[Macro] = [share_of_no_feeding, gain_over_stock_fit, step_ms, nchw_gain_of_2017]
    return site.bound(rates_table, rates_chart, steps_chart, has_suite, *in_text)


def has_suite(site: Site, machine: str, suite: str, **where: object) -> bool:
    """With keywords, whether it has such a row with a rate."""
    path = site.path(machine, suite)
    if not (where and path.exists()):
        return path.exists()
    rows = (row for row in read_rows(path) if row.ok)
    return any(all(getattr(row, name) == value for name, value in where.items()) for row in rows)


def rates_table(site: Site, machine: str, suite: str, **where: object) -> str:
    measurements = site.measurements(machine, suite).where(**where)
    return figures.table_figure(measurements, site.file_url(measurements.path))


def rates_chart(site: Site, machine: str, suite: str, **where: object) -> str:
    measurements = site.measurements(machine, suite).where(**where)
    return figures.chart_figure(measurements, site.file_url(measurements.path))


def steps_chart(site: Site, machine: str, suite: str, **where: object) -> str:
    measurements = site.measurements(machine, suite).where(**where)
    if figure := figures.steps_figure(measurements, site.file_url(measurements.path)):
        return figure
    raise ResultsError.at(measurements.path, "no row has step_secs")


def share_of_no_feeding(
    site: Site, machine: str, suite: str, implementation: str, **where: object
) -> str:
    shares = site.measurements(machine, suite).where(**where).shares_of_no_feeding(implementation)
    return wording.span(f"{share:.0%}" for share in (min(shares), max(shares)))


def gain_over_stock_fit(site: Site, machine: str, suite: str, **where: object) -> str:
    measurements = site.measurements(machine, suite).where(**where)
    gains = [
        entry.ratio_to_stock_fit
        for entry in measurements.entries_of("kmgpu")
        if entry.ratio_to_stock_fit
    ]
    if not gains:
        raise ResultsError.at(measurements.path, "no run has a rate for both kmgpu and keras_fit")
    return wording.span(f"{gain:.1f}" for gain in (min(gains), max(gains)))


def step_ms(site: Site, machine: str, suite: str, implementation: str, **where: object) -> str:
    measurements = site.measurements(machine, suite).where(**where)
    rows = (entry.row for entry in measurements.entries_of(implementation) if entry.row.ok)
    times = [1e3 * r.devices * r.batch_per_device / (r.samples_per_sec or 1) for r in rows]
    if not times:
        raise ResultsError.at(measurements.path, f"no row has a rate for {implementation}")
    return wording.span(f"{time:.{1 if time < 100 else 0}f}" for time in (min(times), max(times)))


def nchw_gain_of_2017(site: Site) -> str:
    """On one GPU, over the models that one experiment published in both layouts."""
    path = site.published / "2017" / "throughput.csv"
    rows = (row for row in read_rows(path) if row.ok and row.devices == 1)
    pairs = grouped(rows, attrgetter("suite", "machine", "implementation", "model"))
    rates = ({row.data_format: row.samples_per_sec or 1 for row in pair} for pair in pairs)
    gains = [
        rate["channels_first"] / rate["channels_last"] - 1
        for rate in rates
        if {"channels_first", "channels_last"} <= rate.keys()
    ]
    if not gains:
        raise ResultsError.at(path, "no model has a rate in both layouts")
    return wording.span(f"{gain:.0%}" for gain in (min(gains), max(gains)))
