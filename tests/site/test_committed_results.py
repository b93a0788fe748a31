"""The real site and README, from the rows that are really committed."""

from kmgpu.bench.suite import built_in_suites
from kmgpu.report.readme import with_current_figures
from kmgpu.report.wording import rate
from kmgpu.results import ratio_to, read_rows
from tests.site.project_copy import ROOT, build

H100_FEEDING = ROOT / "benchmarks" / "results" / "h100" / "feeding.csv"


def test_the_real_site_builds_and_shows_the_h100_rows(tmp_path):
    run = build(ROOT, tmp_path)
    assert run.returncode == 0, run.stderr
    chapter = (tmp_path / "feeding.html").read_text()
    for row in read_rows(H100_FEEDING):
        assert f"<td>{rate(row.samples_per_sec)}</td>" in chapter


def test_the_rows_support_the_claim_that_kmgpu_feeds_better():
    rows = read_rows(H100_FEEDING)
    gains = [ratio_to("keras_fit", row, rows) for row in rows if row.implementation == "kmgpu"]
    assert min(gains) > 1


def test_every_built_in_suite_has_a_place_on_the_site():
    page = (ROOT / "docs" / "machines.md").read_text()
    assert [name for name in built_in_suites() if f'"{name}"' not in page] == []


def test_the_readme_figures_are_current():
    readme = ROOT / "README.md"
    current = with_current_figures(readme)
    assert readme.read_text(encoding="utf-8") == current, "run: python -m kmgpu.report README.md"
