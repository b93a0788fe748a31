"""The raw figures of the 2017 study, and the ratios that follow from them."""

import functools
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import mean
from typing import Any

from kmgpu.report import wording
from kmgpu.report.captions import data_link, figure
from kmgpu.report.comparisons import grouped
from kmgpu.report.site import Site
from kmgpu.report.unchanged import read_rows
from kmgpu.results import ResultsError, Row
from kmgpu.results.comparing import work_in_run
from kmgpu.results.reading import read_table
from kmgpu.results.row import COLUMNS

TIMES = "\N{MULTIPLICATION SIGN}"
TF_CNN = "tf_cnn_benchmarks"
WRAPPERS = ("kuza55", "avolkov1")
NCHW, NHWC = "channels_first", "channels_last"

_CONDITIONS = (
    *("machine", "implementation", "model", "dataset", "data_format", "devices"),
    *("batch_per_device", "variable_update", "ps_device", "nccl"),
)


class Selection:
    """Rows of one published file. Columns that a `Row` lacks go by their names in that file."""

    def __init__(self, path: Path, rows: Iterable[Row]) -> None:
        self.path, self.rows = path, list(rows)

    def matching(self, **wanted: object) -> list[Row]:
        """A list or a tuple allows any of its values."""
        allowed = {key: it if isinstance(it, list | tuple) else [it] for key, it in wanted.items()}
        return [row for row in self.rows if all(cell(row, k) in it for k, it in allowed.items())]

    def measured(self, **wanted: object) -> list[Row]:
        """The matching rows that have a rate. There must be one."""
        if not (rows := [row for row in self.matching(**wanted) if row.ok]):
            raise ResultsError.at(self.path, f"no row has a rate for {wanted}")
        return rows

    def rate(self, **wanted: object) -> float:
        return mean(map(rate_of, self.measured(**wanted)))

    def speedup(self, row: Row) -> float:
        """Over the mean of the runs on one GPU, wherever those kept their weights."""
        alone = self.measured(devices=1, implementation=row.implementation, model=row.model)
        work = work_in_run(row), row.data_format
        if not (
            rates := [rate_of(it) for it in alone if (work_in_run(it), it.data_format) == work]
        ):
            raise ResultsError.at(self.path, f"{row.model} has no run on one GPU of {row.machine}")
        return rate_of(row) / mean(rates)

    def ratios(self, column: str, top: object, bottom: object, **wanted: object) -> list[float]:
        """Of the pairs of runs that differ in `column` alone. There must be one."""
        others = [name for name in _CONDITIONS if name != column]
        groups = grouped(self.measured(**wanted), lambda row: tuple(cell(row, it) for it in others))
        pairs = ({cell(row, column): rate_of(row) for row in group} for group in groups)
        if not (ratios := [it[top] / it[bottom] for it in pairs if top in it and bottom in it]):
            raise ResultsError.at(self.path, f"no two runs differ only in {column} for {wanted}")
        return ratios


class Study:
    def __init__(self, site: Site) -> None:
        self._site = site

    def path(self, name: str) -> Path:
        return self._site.published / "2017" / f"{name}.csv"

    @functools.cached_property
    def runs(self) -> Selection:
        return Selection(self.path("throughput"), read_rows(self.path("throughput")))

    @functools.cached_property
    def tensorflows(self) -> Selection:
        """TensorFlow's own figures for the two models that the study took up."""
        path = self._site.published / "scaling.csv"
        own = Selection(path, (row for row in read_rows(path) if "tensorflow/docs" in row.source))
        return Selection(path, own.measured(model=["inception3", "resnet50"]))

    def value(self, name: str, column: str, **wanted: str) -> float:
        """A number from the first matching line of one of the study's small files."""
        for line in self.table(name, [*wanted], [column]):
            if all(line[key] == it for key, it in wanted.items()) and line[column] is not None:
                return line[column]
        raise ResultsError.at(self.path(name), f"no line has {column} for {wanted}")

    def table(self, name: str, texts: list[str], numbers: list[str]) -> list[dict[str, Any]]:
        return read_table(self.path(name), texts, numbers)

    def figure(self, kind: str, body: str, key: str, command: str, *paths: Path) -> str:
        links = wording.listed(data_link(path, self._site.file_url(path)) for path in paths)
        again = f"Measure your own machine: <code>{wording.as_text(command)}</code>"
        return figure(kind, body, f"{wording.as_text(key)} Data: {links}. {again}")


@functools.lru_cache(maxsize=1)
def study_of(site: Site) -> Study:
    """Reads each file once in a build."""
    return Study(site)


def cell(row: Row, column: str) -> object:
    return getattr(row, column) if column in COLUMNS else row.extra.get(column, "")


def rate_of(row: Row) -> float:
    return row.samples_per_sec or 0.0


def step_ms_of(row: Row) -> float:
    return 1e3 * row.devices * row.batch_per_device / rate_of(row)


def span_of(values: Sequence[float], spec: str) -> str:
    return wording.span(format(end(values), spec) for end in (min, max))


def published_on(machines: str) -> str:
    return f"Published by the 2017 study: {machines}, TensorFlow 1. Ratios are recomputed."
