"""Macros for the scaling that is predicted from kmgpu's compiled programs.

The figures are empty until the machine has run the share suite on an H100 SXM.
"""

import math

from kmgpu.prediction.api import DEVICE_COUNTS
from kmgpu.prediction.scaling.program import Cluster
from kmgpu.report import wording
from kmgpu.report.analysis.programs import ALL_REDUCE_TIMES, WorkloadPrograms
from kmgpu.report.charts.program import BATCH_SERIES, predicted_speedup_chart
from kmgpu.report.figures import data_links, figure
from kmgpu.report.site import Site
from kmgpu.report.tables.builder import Cell, Cells, html_table
from kmgpu.results.share import SUITE, ratio_to_one_gpu


def program_curves(site: Site, machine: str, *models: str, most_gpus: int = 64) -> str:
    """A panel for each workload of `models`, or for all if none of those has been measured."""
    workloads = site.programs(machine)
    chosen = [it for model in models for it in workloads if it.one_gpu.model == model]
    gpus = [count for count in DEVICE_COUNTS if count <= most_gpus]
    caption = (
        "Each title gives the batch that stays fixed. The bands run from no overlap of the "
        "all-reduces with the backward pass to nearly full overlap."
    )
    chart = predicted_speedup_chart(chosen or workloads, gpus)
    return _figure(site, machine, "chart", chart, caption)


def program_table(site: Site, machine: str, gpus: int = 8) -> str:
    head: Cells = [
        Cell("Model", "and one GPU's step"),
        Cell("Collec\N{SOFT HYPHEN}tives", "and their latency"),
        *(Cell(f"Speedup on {gpus}", label) for label in BATCH_SERIES),
    ]
    rows = [_row(it, gpus) for it in site.programs(machine)]
    caption = (
        "The step time is measured, and the collectives of one step are counted in the program "
        f"for {gpus} GPUs. Each speedup has its range under it."
    )
    return _figure(site, machine, "table", html_table(head, rows) if rows else "", caption)


def program_speedup(
    site: Site, machine: str, model: str, gpus: int, fixed_global_batch: bool = False
) -> str:
    """Empty if the model has not been timed."""
    found = (it for it in site.programs(machine) if it.one_gpu.model == model)
    speedups = [it.speedup(gpus, fixed_global_batch).median for it in found]
    return wording.value_range(speedups, ".1f") if speedups else ""


def program_share(site: Site, machine: str, from_ms: float = 0, below_ms: float = math.inf) -> str:
    """One GPU's rate in the largest program over that in its own, for steps of such a length."""
    runs = (it.programs for it in site.programs(machine) if from_ms <= 1e3 * it.step_sec < below_ms)
    ratios = [ratio for run in runs if (ratio := ratio_to_one_gpu(run[-1], run))]
    return wording.value_range(ratios, ".2f") if ratios else ""


def program_megabytes(site: Site, machine: str, model: str) -> str:
    """What a step all-reduces in the largest program. Empty if the model has not been timed."""
    found = (it.programs[-1] for it in site.programs(machine) if it.one_gpu.model == model)
    sizes = [(it.all_reduce_bytes or 0) / 1e6 for it in found]
    return wording.value_range(sizes, ",.0f") if sizes else ""


def collective_latency_ms(site: Site, count: int, gpus: int) -> str:
    """The published time of `count` all-reduces of the smallest size, one after another."""
    cluster = site.read(Cluster.of_h100s, site.benchmarks / ALL_REDUCE_TIMES)
    return f"{float(f'{1e3 * count * cluster.seconds_for(0, gpus):.2g}'):g}"


def _row(workload: WorkloadPrograms, gpus: int) -> Cells:
    row = workload.one_gpu
    step = f"batch {row.batch_per_device:,}, {1e3 * workload.step_sec:.1f}\N{NO-BREAK SPACE}ms"
    speedups = (workload.speedup(gpus, fixed) for fixed in BATCH_SERIES.values())
    return [
        Cell(wording.model(row.model), step),
        Cell(f"{workload.collectives(gpus):,}", f"{1e3 * workload.latency_sec(gpus):.1f} ms"),
        *(Cell(f"{it.median:.1f}", wording.value_range(it, ".1f")) for it in speedups),
    ]


def _figure(site: Site, machine: str, kind: str, body: str, caption: str) -> str:
    if not body:
        return ""
    origin = (
        f"Predicted, not measured: from one GPU's share of each program, timed on {machine} with "
        "JAX, and published all-reduce times."
    )
    files = [site.path(machine, SUITE), site.benchmarks / ALL_REDUCE_TIMES]
    return figure(kind, body, f"{origin} {caption}", data_links(site, files))
