import shutil
from dataclasses import replace

import pytest

from kmgpu.results.share import SHARE
from tests.prediction.scaling.test_program import EIGHT, ONE, TIMES
from tests.report.elements import element_of, rows_of
from tests.results.made_up import made_up_row, save

# The quickest published all-reduce on 8 H200s takes 0.038 ms.
STATISTICS = replace(EIGHT, samples_per_sec=6400, all_reduce_count=100, all_reduce_bytes=100_000)


@pytest.fixture(autouse=True)
def programs(results):
    shutil.copytree(TIMES.parent, results.parent / "published")
    SHARE.write(results / "h100/share.csv", [ONE, STATISTICS])


def test_latency_costs_a_fixed_global_batch_most(call):
    _, line = rows_of(element_of(call.program_table("h100")))
    assert line[:2] == ["ResNet-50 batch 64, 10.0 ms", "100 3.8 ms"]
    # 80 / (10 + 3.8) and 10 / (1.25 + 3.8), less the stragglers.
    assert [cell[:3] for cell in line[2:]] == ["5.7", "2.0"]
    assert call.program_speedup("h100", "resnet50", 8, fixed_global_batch=True) == "2.0"
    assert call.collective_latency_ms(100, 8) == "3.8"


def test_the_chart_shows_the_chosen_models_or_else_all(results, call):
    others = [replace(row, model="vgg16") for row in (ONE, STATISTICS)]
    SHARE.write(results / "h100/share.csv", [ONE, STATISTICS, *others])
    chosen = call.program_curves("h100", "resnet50", most_gpus=8)
    assert "fixed batch per GPU: 5.7 times on 8 GPUs" in chosen and "VGG16" not in chosen
    assert "VGG16" in call.program_curves("h100", "unmeasured")


def test_the_bytes_are_those_of_the_program_for_several(results, call):
    SHARE.write(results / "h100/share.csv", [ONE, EIGHT])
    assert call.program_megabytes("h100", "resnet50") == "1,074"
    assert call.program_megabytes("h100", "vgg16") == call.program_speedup("h100", "vgg16", 8) == ""


def test_the_share_is_that_of_the_workloads_with_such_a_step_time(results, call):
    short = [replace(row, model="vgg16", batch_per_device=4) for row in (ONE, EIGHT)]
    SHARE.write(results / "h100/share.csv", [ONE, STATISTICS, *short])
    assert call.program_share("h100") == "0.50 to 1.00"
    assert call.program_share("h100", below_ms=1) == "0.50"
    assert call.program_share("h100", from_ms=1) == "1.00"
    assert call.program_share("h100", from_ms=11) == ""


@pytest.mark.parametrize("batch", [64, 32])
def test_a_machines_page_predicts_from_the_program_of_the_same_workload(results, call, batch):
    same = {"model": "resnet50", "precision": "float32", "backend": "jax"}
    SHARE.write(results / "h100/share.csv", [replace(it, **same) for it in (ONE, STATISTICS)])
    save(results, [made_up_row(6400, implementation="kmgpu", batch_per_device=batch, **same)])
    page = call.machine_page("h100")
    assert ("predicted: 5.68 times on 8" in page) == ("nominal rate" not in page) == (batch == 64)


def test_the_worked_example_adds_up(call):
    budget = call.step_budget(100e6, 200, 8, "10gbe")
    assert [budget[it] for it in ("transfer", "overlapped", "total")] == ["595", "67", "734"]
    assert call.predicted_efficiency(100e6, 200, 8, "10gbe") == f"{200 / 734:.0%}"


def test_a_published_efficiency_is_against_the_same_machines_one_gpu(call):
    where = {"device_name": "RTX 4090", "model": "bert_large", "devices": 2}
    assert call.published_efficiency("transformers", **where) == f"{139 / 93 / 2:.0%}"


def test_the_step_time_of_one_batch_size(results, call):
    sweep = {"implementation": "kmgpu", "suite": "batch_size", "model": "cifar_cnn"}
    save(results, [made_up_row(8000, batch_per_device=n, **sweep) for n in (16, 64)])
    assert call.step_ms_at_batch("h100", "cifar_cnn", 64) == "8.0"
