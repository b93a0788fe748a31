"""Tables and charts with the caption that says where their numbers come from."""

from kmgpu.report import wording
from kmgpu.report.measurements import Measurements
from kmgpu.report.rates_chart import rates_chart
from kmgpu.report.scaling_chart import scaling_chart
from kmgpu.report.steps_chart import steps_chart
from kmgpu.report.table import rates_table
from kmgpu.report.wording import as_text

_CPU_NOTE = "Logical CPU devices share one processor: they show what splitting costs, not scaling."


def table_figure(measurements: Measurements, csv_url: str) -> str:
    repeats = sorted({row.repeats for row in measurements.rows if row.ok and row.repeats})
    key = f"Rates are medians of {' or '.join(map(str, repeats))} repeats." if repeats else ""
    return _figure("table", rates_table(measurements.comparisons), key, measurements, csv_url)


def chart_figure(measurements: Measurements, csv_url: str) -> str:
    entries = [entry for group in measurements.comparisons for entry in group.entries]
    key = []
    if any(entry.row.samples_per_sec_max for entry in entries):
        key.append("Bars are medians; whiskers span the repeats.")
    if any(entry.share_of_no_feeding for entry in entries):
        key.append("Percentages are of the no-feeding rate, the dashed line.")
    chart = rates_chart(measurements.comparisons)
    return _figure("chart", chart, " ".join(key), measurements, csv_url)


def scaling_figure(measurements: Measurements, csv_url: str) -> str:
    """Empty unless a run spans one GPU and several."""
    chart = scaling_chart(measurements.comparisons)
    key = "The batch per GPU is fixed. Whiskers span the repeats."
    return _figure("chart", chart, key, measurements, csv_url) if chart else ""


def steps_figure(measurements: Measurements, csv_url: str) -> str:
    """Empty unless a case timed its early steps."""
    chart = steps_chart(measurements.comparisons)
    key = "Both axes are logarithmic. Each step is waited for; the first includes start-up."
    return _figure("chart", chart, key, measurements, csv_url) if chart else ""


def _figure(kind: str, body: str, key: str, measurements: Measurements, csv_url: str) -> str:
    splits_a_cpu = any(row.device_kind == "cpu" and row.devices > 1 for row in measurements.rows)
    text = wording.listed([measurements.origin, key, _CPU_NOTE * splits_a_cpu], " ")
    file_name = f"{measurements.path.parent.name}/{measurements.path.name}"
    caption = (
        f'{as_text(text)} Data: <a href="{as_text(csv_url)}" download>{as_text(file_name)}</a>. '
        f"Measure your own machine: <code>{as_text(measurements.command)}</code>"
    )
    return (
        f'\n<figure class="kmgpu-{kind}" data-search-exclude>'
        f"{body}<figcaption>{caption}</figcaption></figure>\n"
    )
