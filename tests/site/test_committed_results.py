"""The real site and README, from the rows that are really committed."""

import pytest
import yaml

from kmgpu.bench.suite import built_in_suites
from kmgpu.report.readme import with_current_figures
from kmgpu.report.wording import rate
from kmgpu.results import ratio_to, read_rows
from tests.site.project_copy import ROOT, build

RESULTS = ROOT / "benchmarks" / "results"
FEATURED = yaml.safe_load((ROOT / "mkdocs.yml").read_text())["extra"]


def featured_rows():
    if FEATURED["gpu_machine"]:
        return read_rows(RESULTS / FEATURED["gpu_machine"] / "feeding.csv")
    return read_rows(RESULTS / FEATURED["cpu_machine"] / "quick.csv")


def test_the_real_site_builds_and_shows_the_featured_rows(tmp_path):
    run = build(ROOT, tmp_path)
    assert run.returncode == 0, run.stderr
    chapter = (tmp_path / "feeding.html").read_text()
    rates = [rate(row.samples_per_sec) for row in featured_rows() if row.devices == 1]
    assert rates
    assert [text for text in rates if f"<td>{text}</td>" not in chapter] == []
    assert ("No GPU has been measured" in chapter) == (not FEATURED["gpu_machine"])


@pytest.mark.skipif(not FEATURED["gpu_machine"], reason="the site makes no claim about a GPU")
def test_the_rows_support_the_claim_that_kmgpu_feeds_better():
    rows = featured_rows()
    gains = [ratio_to("keras_fit", row, rows) for row in rows if row.implementation == "kmgpu"]
    assert min(gains) > 1


def test_every_built_in_suite_has_a_place_on_the_site():
    page = (ROOT / "docs" / "machines.md").read_text()
    assert [name for name in built_in_suites() if f'"{name}"' not in page] == []


def test_the_readme_figures_are_current():
    readme = ROOT / "README.md"
    current = with_current_figures(readme)
    assert readme.read_text(encoding="utf-8") == current, "run: python -m kmgpu.report README.md"
