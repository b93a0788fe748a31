"""Small suites and cases for tests."""

import os
from pathlib import Path

from kmgpu.bench.case import Case, Schedule
from kmgpu.workloads import Workload

SUITE = """\
format_version = 1
device_kind = "cpu"

[defaults]
steps_per_epoch = 2
repeats = 3
implementations = ["kmgpu", "keras_fit"]

[[workload]]
model = "cifar_cnn"
batch_per_device = 4

[[workload]]
model = "resnet56"
batch_per_device = 2
"""


def write_suite(folder: Path, text: str = SUITE) -> Path:
    path = folder / "tiny.toml"
    path.write_text(text)
    return path


def tiny_case(implementation: str = "keras_fit", timeout_sec: int = 600, **changes) -> Case:
    fields = {
        "workload": Workload(model="cifar_cnn", dataset="synthetic_cifar10"),
        "schedule": Schedule(
            batch_per_device=2, steps_per_epoch=4, repeats=2, timeout_sec=timeout_sec
        ),
        "implementation": implementation,
        "backend": "jax",
        "device_kind": "cpu",
        "devices": 1,
    }
    return Case(**fields | changes)


def replace_jax(folder: Path, source: str, monkeypatch) -> None:
    """Makes worker processes run `source` where they would import JAX."""
    (folder / "jax.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
