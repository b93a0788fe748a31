"""The macros of the chapter "How fast it could be"."""

import re
import shutil

import pytest

from kmgpu.bench.peak_flops import mfu
from kmgpu.report.analysis.kernel_kinds import kind_of
from kmgpu.results import ResultsError
from kmgpu.results.kernels import KERNELS, KernelTime
from tests.results.made_up import made_up_row, save
from tests.site.project_copy import ROOT

H100 = "NVIDIA H100 80GB HBM3"


def cells_of(table):
    return re.findall(r"<td[^>]*>(.*?)</td>", table)


@pytest.fixture
def published(results):
    shutil.copytree(ROOT / "benchmarks/published", results.parent / "published")
    shutil.copy(ROOT / "benchmarks/flops.csv", results.parent)


@pytest.mark.usefixtures("published")
def test_the_roofline_and_the_rules_of_thumb_follow_from_the_published_figures(call):
    peak = call.gpu_peak("H100", megabytes=6700)
    assert (peak["ridge"], peak["move_ms"]) == ("295", "2")
    assert mfu(1e12 * float(peak["teraflops"]), H100, "mixed_bfloat16") == 1
    cells = cells_of(call.roofline_table("H100"))
    assert cells == ["0.17", "0.06%", "30", "10%", "51", "17%", "72", "24%", "592", "100%"]
    assert call.step_at_peak("H100", "gpt2_124m", 16)["ms"] == "14.2"
    marks = map(call.published_mark, ["gpt2_124m", "resnet50"])
    assert [(it["rate"], it["mfu"]) for it in marks] == [("457", "40%"), ("7,010", "16%")]
    with pytest.raises(ResultsError, match=r"gpu_peaks\.csv: no row is of T4"):
        call.gpu_peak("T4")


@pytest.mark.usefixtures("published")
def test_a_row_without_flops_takes_the_counted_ones(results, call):
    shared = {"suite": "peers", "device_name": H100, "precision": "mixed_bfloat16"}
    counted = made_up_row(1000, model="vit_b16", flops_per_sample=989 * 10**8, **shared)
    save(results, [made_up_row(5000, model="resnet50", **shared), counted])
    assert cells_of(call.mfu_table("h100"))[2::3] == ["11.7%", "10.0%"]


def test_a_forms_gain_is_undecided_if_the_repeats_overlap(results, call):
    def row(rate, settings):
        spread = {"samples_per_sec_min": rate - 5, "samples_per_sec_max": rate + 5}
        return made_up_row(rate, suite="ablation", settings=settings, **spread)

    save(results, [row(500, ""), row(505, "without_form=relu"), row(400, "gpu_kernels=false")])
    gains = cells_of(call.ablation_table("h100"))[1::2]
    assert gains == ["", "\N{MINUS SIGN}1.0%<small>undecided</small>", "+25.0%"]


@pytest.mark.parametrize(
    ("kernel", "kind"),
    [
        ("nvjet_sm90_tst_64x64_64x13_4x2_h_bz_TNT", "matrix products"),
        ("gemm_fusion_dot_12", "matrix products"),
        ("cudnn_generated_fort_native_sdpa_sm90_flash_bprop_wgmma_f16", "attention"),
        ("void cudnn::fusion::compute_dot_do_o_specialized<true, 64>", "attention"),
        ("input_reduce_fusion_*", "reductions"),
        ("loop_convert_fusion_3", "elementwise"),
        ("cross_entropy_gradient", "elementwise"),
        ("input_transpose_fusion", "copies and transposes"),
        ("MemcpyD2D", "copies and transposes"),
        ("fusion_40", "other fusions"),
    ],
)
def test_a_kernels_name_gives_its_kind(kernel, kind):
    assert kind_of(kernel) == kind


def test_a_traced_step_is_divided_among_the_kinds(results, call):
    step = {"implementation": "kmgpu", "calls_per_step": 4, "step_ms": 10, "idle_ms": 1}
    times = {"nvjet": 4, "gemm_fusion_dot": 2, "loop_add_fusion": 3}
    rows = [KernelTime(kernel=name, ms_per_step=ms, **step) for name, ms in times.items()]
    KERNELS.write(results / "h100/kernels.csv", rows)
    assert call.kernel_share("h100", "kmgpu", "matrix products", "idle") == "70%"
    assert call.kernel_count("h100", "kmgpu") == "12"
    assert "matrix products 6.0, elementwise 3.0, idle 1.0" in call.kernel_kinds_chart("h100")
    assert "loop&#95;add&#95;fusion" in call.suite_section("h100", "kernels")
