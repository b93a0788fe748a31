import os
import re

import numpy as np
import pytest
from typer.testing import CliRunner

from kmgpu.bench.errors import ChildError
from kmgpu.bench.experiments.ranks import supervisor
from kmgpu.bench.experiments.ranks.methods import compare
from kmgpu.cli import app
from kmgpu.results import ResultsError
from kmgpu.results.ranks import RANKS

pytestmark = pytest.mark.slow


def trained(*change):
    return {"change": np.array(change)}


@pytest.mark.parametrize(
    ("method", "first", "second", "reference", "outcome"),
    [
        ("copies", 1.0, 1.0, 1.0, "same"),
        ("copies", 1.001, 1.001, 1.0, "differs"),
        ("copies", 1.0, 1.0 + 1e-9, 1.0, "differs"),
        ("copies", np.nan, np.nan, 1.0, "differs"),
        ("int8", 1.11, 1.11, 1.1, "same"),
        ("int8", 1.0, 1.0, 1.1, "differs"),  # the ranks did not compress
        ("int8", 1.0, 1.0, 1.0, "differs"),  # nothing did
    ],
)
def test_the_outcome(method, first, second, reference, outcome):
    ranks = [trained(first), trained(second)]
    assert compare(method, "jax", ranks, trained(reference), trained(1.0)).outcome == outcome


def test_a_file_of_version_1_is_of_two_ranks(tmp_path):
    path = tmp_path / "ranks.csv"
    path.write_text(
        "format_version,method,backend,outcome,reference,error,allowed_error,distance_from_exact,"
        "ranks_identical,detail,placement,machine,versions,commit,date\n"
        "1,int8,jax,same,2 simulated replicas,1e-06,0.001,0.002,True,,cpu,m,,,\n"
    )
    (check,) = RANKS.read(path)
    assert (check.ranks, check.error) == (2, 1e-6)
    RANKS.write(path, [check])
    assert RANKS.read(path) == [check]
    path.write_text(path.read_text().replace("jax,2,", "jax,,"))
    with pytest.raises(ResultsError, match="ranks must be a whole number"):
        RANKS.read(path)


@pytest.mark.keras
def test_two_and_three_ranks_compress_as_simulated_replicas_do_and_shard_a_custom_step(tmp_path):
    backend = os.environ.get("KERAS_BACKEND", "tensorflow")
    command = ["bench", "ranks", "--backend", backend, "--output", str(tmp_path), "--machine", "m"]
    assert CliRunner().invoke(app, [*command, "--only", "fp8"]).exit_code == 2
    methods = ["1bit", "custom_step", "fused_steps"]
    methods.append("shard_weights" if backend == "jax" else "shard_optimizer")
    done = CliRunner().invoke(app, [*command, *(f"--only={method}" for method in methods)])
    assert done.exit_code == 0, done.output
    checks = RANKS.read(tmp_path / "m/ranks.csv")
    found = [(check.method, check.ranks) for check in checks]
    assert sorted(found) == [(method, ranks) for method in methods for ranks in (2, 3)]
    for check in checks:
        assert (check.outcome, check.placement, check.ranks_identical) == ("same", "cpu", True)
        assert check.error < (check.distance_from_exact / 10 if check.method == "1bit" else 1e-5)


def test_collectives_in_graphs_are_checked_last_and_only_on_jax(tmp_path):
    command = ["bench", "ranks", "--dry-run", "--output", str(tmp_path)]
    command.append("--only=collectives_in_graphs")
    planned = CliRunner().invoke(app, [*command, "--only=int8", "--backend=jax"]).output
    assert re.findall(r"method=(\w+)", planned) == ["int8", "collectives_in_graphs"] * 2
    refused = CliRunner().invoke(app, [*command, "--backend=tensorflow"])
    assert "collectives_in_graphs runs on jax only" in refused.output


def test_on_a_shared_gpu_each_rank_is_another_nccl_host(tmp_path, monkeypatch):
    launches = {}

    def run_workers(commands, environment, **_):
        launches[len(commands)] = [c[1] for c in commands], environment["CUDA_VISIBLE_DEVICES"]

    monkeypatch.setattr(supervisor, "run_workers", run_workers)
    for ranks in (2, 3):
        workers = supervisor._Workers(tmp_path, ["int8"], ranks, gpus=["4", "5"])
        for is_reference in (False, True):
            with pytest.raises(ChildError, match="saved no result"):
                workers.load(tmp_path / "absent", is_reference=is_reference)
    assert launches == {
        1: (["XLA_FLAGS=--xla_gpu_autotune_level=0"], "4"),
        2: (["-m", "-m"], "4,5"),
        3: ([f"NCCL_HOSTID=rank-{index}" for index in range(3)], "4"),
    }
