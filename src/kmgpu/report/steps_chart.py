"""The time of each early step, on a script's first run and on its second."""

from collections.abc import Iterator, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from kmgpu.report import svg, wording
from kmgpu.report.comparisons import Comparison, Entry

_PANEL_INCHES = 3.2
_MAX_LABEL_CHARACTERS = 34
_MAX_TITLE_CHARACTERS = 54


def steps_chart(comparisons: Sequence[Comparison]) -> str | None:
    """A panel for each comparison that timed its steps. `None` if none did."""
    panels = [comparison for comparison in comparisons if any(_lines(comparison))]
    if not panels:
        return None

    def draw(figure: Figure) -> None:
        figure.set_layout_engine("constrained")
        column = figure.subplots(len(panels), squeeze=False)[:, 0]
        for axes, comparison in zip(column, panels, strict=True):
            _draw_panel(axes, comparison)

    height = _PANEL_INCHES * len(panels)
    return svg.inline_svg(draw, height_inches=height, alt_text=_alt_text(panels))


def _lines(comparison: Comparison) -> Iterator[tuple[Entry, str, list[float]]]:
    for entry in comparison.entries:
        runs = {"first run": entry.row.first_run_steps, "second run": entry.row.second_run_steps}
        yield from ((entry, run, steps) for run, steps in runs.items() if steps)


def _draw_panel(axes: Axes, comparison: Comparison) -> None:
    for entry, run, steps in _lines(comparison):
        axes.plot(
            range(1, len(steps) + 1),
            steps,
            "o-" if run == "first run" else "x--",
            markersize=4,
            linewidth=1,
            color=svg.colour_of(entry.row.implementation),
            label=f"{wording.shortened(entry.label, _MAX_LABEL_CHARACTERS)}, {run}",
        )
    title = wording.shortened(comparison.workload, _MAX_TITLE_CHARACTERS)
    axes.set_title(title, weight="bold", size=9.5)
    axes.set(xscale="log", yscale="log", xlabel=f"step, {comparison.hardware}", ylabel="seconds")
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axis.set_minor_formatter(NullFormatter())
    axes.legend(loc="upper right")


def _alt_text(panels: Sequence[Comparison]) -> str:
    sentences = (
        f"{panel.workload}, {entry.label}, {run}: from {steps[0]:.3g} to {steps[-1]:.3g}."
        for panel in panels
        for entry, run, steps in _lines(panel)
    )
    return " ".join(["Line chart of the seconds that each early step took.", *sentences])
