"""The README's headline figures, generated between two markers that name their CSV."""

import re
from pathlib import Path

from kmgpu.report import wording
from kmgpu.report.comparisons import NO_FEEDING, Comparison, Entry
from kmgpu.report.measurements import Measurements
from kmgpu.report.wording import as_text
from kmgpu.results import ResultsError

_BLOCK = re.compile(
    r"(?P<start><!-- figures from (?P<csv>\S+) -->\n).*?(?P<end><!-- end of figures -->)", re.DOTALL
)


def with_current_figures(readme: Path) -> str:
    """The text of `readme`, with each marked block made anew from its CSV."""

    def block(match: re.Match[str]) -> str:
        measurements = Measurements.read(readme.parent / match["csv"]).where()
        return f"{match['start']}\n{_headline(measurements, match['csv'])}\n\n{match['end']}"

    text, blocks = _BLOCK.subn(block, readme.read_text(encoding="utf-8"))
    if not blocks:
        markers = "<!-- figures from FILE.csv --> and <!-- end of figures -->"
        raise ResultsError.at(readme, f"has no lines {markers}")
    return text


def _headline(measurements: Measurements, csv_link: str) -> str:
    names = sorted(
        dict.fromkeys(row.implementation for row in measurements.rows), key=wording.rank_of
    )
    table = [
        ["Samples a second", *(as_text(wording.implementation(name)) for name in names)],
        [":--", *("--:" for _ in names)],
        *(_line(comparison, names) for comparison in measurements.comparisons),
    ]
    source = f"Data: [{as_text(csv_link)}]({csv_link}), from `{measurements.command}`."
    lines = [f"| {' | '.join(cells)} |" for cells in table]
    return "\n".join([*lines, "", as_text(measurements.origin), source])


def _line(comparison: Comparison, implementations: list[str]) -> list[str]:
    cells = [
        " / ".join(_cell(entry) for entry in comparison.entries if entry.row.implementation == name)
        for name in implementations
    ]
    return [as_text(text) for text in [f"{comparison.workload}, {comparison.hardware}", *cells]]


def _cell(entry: Entry) -> str:
    if not entry.row.ok:
        return entry.row.status.replace("_", " ")
    rate = wording.rate(entry.row.samples_per_sec)
    if entry.share_of_no_feeding is None or entry.row.implementation == NO_FEEDING:
        return rate
    return f"{rate} ({wording.percent(entry.share_of_no_feeding)})"
