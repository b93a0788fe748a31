"""Macros for ratios within a run: kmgpu's rate over a peer's, or one variant's over another's."""

from collections.abc import Iterable

from kmgpu.report import wording
from kmgpu.report.analysis.comparisons import NO_FEEDING, STOCK_FIT, ComparisonGroup, ratio
from kmgpu.report.analysis.headline import PEERS, Gain, gains_over
from kmgpu.report.analysis.rows import rate_of, required
from kmgpu.report.figures import measured_figure
from kmgpu.report.site import Site
from kmgpu.report.tables.builder import Cell, Cells, html_table
from kmgpu.report.tables.rates import workload_cell
from kmgpu.results import Row

_CALLBACKS = {"With a batch callback": "batch_callback", "With an epoch callback": "epoch_callback"}
_PIPELINES = {
    "Plain fit": STOCK_FIT,
    "Tuned": "keras_fit_tuned",
    "Tuned, uint8": "keras_fit_uint8",
    "tf.data": "keras_fit_tf_data",
    "Grain": "keras_fit_grain",
    "kmgpu": "kmgpu",
}
_IN_A_SENTENCE = {"cifar_cnn": "the CIFAR CNN", "transformer": "the small transformer"}
_NO_RATIO = "no run has both rates of this ratio"


def pipelines_table(site: Site, machine: str) -> str:
    """Each input pipeline's share of the no-feeding rate. One that never ran is left out."""
    peers = site.measurements(machine, "peers")
    groups = [group for group in peers.groups if group.fastest("implementation", NO_FEEDING)]
    columns = {
        title: name
        for title, name in _PIPELINES.items()
        if any(_share_of_no_feeding(group, name) for group in groups)
    }
    rows: Iterable[Cells] = (
        [
            workload_cell(*group.rows),
            *(_share_of_no_feeding(group, name) for name in columns.values()),
            wording.rate(group.fastest("implementation", NO_FEEDING)),
        ]
        for group in required(groups, peers.path, _NO_RATIO)
    )
    table = html_table(["Workload", *columns, Cell("No feeding", "samples/s")], rows)
    caption = "Throughput as a share of the no-feeding rate, with each pipeline's fastest settings."
    return measured_figure(site, "table", table, caption, peers)


def best_pytorch_table(site: Site, machine: str) -> str:
    """kmgpu beside the fastest of PyTorch's variants in the same run."""
    gains = _gains_over_pytorch(site, machine)
    head: list[str | Cell] = ["Workload", "kmgpu over PyTorch"]
    head += [Cell(name, "samples/s") for name in ("kmgpu", "PyTorch")]
    rows: list[Cells] = [
        [
            workload_cell(*gain),
            Cell(f"{gain.ratio:.2f}", gain.note),
            *(Cell(wording.rate(rate_of(row)), _peak_memory(row)) for row in gain),
        ]
        for gain in gains
    ]
    caption = "Above 1, kmgpu is faster. A ratio is undecided if the ranges of the repeats overlap."
    if any(_peak_memory(row) for gain in gains for row in gain):
        caption += " Under a throughput is the peak memory."
    peers = site.measurements(machine, "peers")
    return measured_figure(site, "table", html_table(head, rows), caption, peers)


def pytorch_outcomes(site: Site, machine: str) -> dict[str, str]:
    """Where kmgpu is `faster` than the best PyTorch, `slower`, `level` with it, or `undecided`."""
    gains = _gains_over_pytorch(site, machine)
    names: dict[str, list[str]] = {"faster": [], "slower": [], "level": [], "undecided": []}
    for gain in gains:
        ours, shown = gain.ours, round(gain.ratio, 2)  # the text must agree with the table
        outcome = "faster" if shown > 1 else "slower" if shown < 1 else "level"
        name = _in_a_sentence(ours.model)
        if sum(row.model == ours.model for row, _ in gains) > 1:
            name += f" at a batch of {ours.batch_per_device}"
        names[gain.note or outcome].append(name)
    return {outcome: _listed(it) for outcome, it in names.items()}


def max_autotune(site: Site, machine: str) -> dict[str, str]:
    """The `gain` of this mode of PyTorch's compiler, and the models for which it is `missing`."""
    gains, missing = [], []
    for group in site.measurements(machine, "peers").groups:
        rows = [row for row in group.rows if row.implementation == "pytorch_tuned"]
        with_mode = [row for row in rows if "mode=max-autotune" in row.settings.split()]
        tuned = max(map(rate_of, with_mode), default=0)
        default = max((rate_of(row) for row in rows if row not in with_mode), default=0)
        if speedup := ratio(tuned, default):
            gains.append(speedup)
        elif default:
            missing.append(_in_a_sentence(rows[0].model))
    gain = wording.value_range(gains, ".2f") if gains else ""
    return {"gain": gain, "missing": _listed(missing)}


def parameter_millions(site: Site, machine: str, model: str) -> str:
    chosen = site.measurements(machine, "peers").where(model=model)
    counts = (entry.row.parameters for entry in chosen.entries_of("kmgpu"))
    return f"{required(counts, chosen.path, 'no row has parameters')[0] / 1e6:.1f}"


def callbacks_table(site: Site, machine: str) -> str:
    shown = site.measurements(machine, "callbacks")
    rows: Iterable[Cells] = (
        [
            workload_cell(*group.rows),
            wording.rate(group.kmgpu_rate or None),
            *(wording.percent(_share_with(group, callback)) for callback in _CALLBACKS.values()),
        ]
        for group in shown.groups
    )
    table = html_table(["Workload", "No callback, samples/s", *_CALLBACKS], rows)
    return measured_figure(site, "table", table, "Each callback only reads the loss.", shown)


def rate_ratio(
    site: Site, machine: str, suite: str, column: str, top: object, bottom: object, **where: object
) -> str:
    """The fastest row with `top` in `column`, over the fastest with `bottom`."""
    chosen = site.measurements(machine, suite).where(**where)
    ratios = (
        ratio(it.fastest(column, top, **where), it.fastest(column, bottom, **where))
        for it in chosen.groups
    )
    return wording.value_range(required(ratios, chosen.path, _NO_RATIO), ".2f")


def share_at_rung(site: Site, machine: str, technique: str, **where: object) -> str:
    """The share of the no-feeding rate once `technique` is on. `"none"` is before any of them."""
    chosen = site.measurements(machine, "techniques").where(**where)
    shares = (
        entry.share_of_no_feeding
        for entry in chosen.entries_of("kmgpu")
        if entry.is_ablation_step and technique in entry.variant.split()
    )
    return wording.value_range(required(shares, chosen.path, _NO_RATIO), ".0%")


def _share_with(group: ComparisonGroup, callback: str) -> float | None:
    return ratio(group.fastest("settings", f"{callback}=true"), group.kmgpu_rate)


def _share_of_no_feeding(group: ComparisonGroup, name: str) -> str:
    rate = group.kmgpu_rate if name == "kmgpu" else group.fastest("implementation", name)
    share = ratio(rate, group.fastest("implementation", NO_FEEDING))
    return f"{share:.0%}" if share else ""


def _gains_over_pytorch(site: Site, machine: str) -> list[Gain]:
    return gains_over(site.measurements(machine, "peers"), PEERS["pytorch"])


def _in_a_sentence(model: str) -> str:
    return _IN_A_SENTENCE.get(model) or wording.model(model)


def _listed(names: list[str]) -> str:
    return wording.escaped(wording.joined_with_and(names))


def _peak_memory(row: Row) -> str:
    return f"{wording.gigabytes(row.peak_memory_bytes)} GB" if row.peak_memory_bytes else ""
