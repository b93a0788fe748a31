"""Invented rows for tests. They are only ever written to temporary folders."""

from pathlib import Path

from kmgpu.results import Row, replace_group, suite_path


def made_up_row(rate=1000.5, **changes):
    spread = rate and {"samples_per_sec_min": rate * 15 / 16, "samples_per_sec_max": rate * 33 / 32}
    columns = {
        "suite": "feeding",
        "run_id": "run-a",
        "machine": "h100",
        "implementation": "kmgpu",
        "backend": "jax",
        "model": "resnet50",
        "dataset": "synthetic_imagenet",
        "precision": "mixed_bfloat16",
        "devices": 1,
        "device_kind": "gpu",
        "device_name": "Test Card",
        "batch_per_device": 256,
        "status": "ok",
        "samples_per_sec": rate,
        "repeats": 3,
        "first_epoch_sec": 12.5,
        "parameters": 25_636_712,
        "date": "2030-01-02T03:04:05Z",
    }
    return Row(**columns | (spread or {}) | changes)


def failed_row(**changes):
    return made_up_row(None, **{"status": "out_of_memory", "detail": "needs 99 GiB"} | changes)


def comparison_rows(no_feeding=2000.0, **changes):
    """Keras's fit at 60% and kmgpu at 97% of the no-feeding rate."""
    shares = {"kmgpu": 0.97, "keras_fit": 0.6, "keras_no_feeding": 1}
    return [
        made_up_row(no_feeding * share, implementation=name, **changes)
        for name, share in shares.items()
    ]


def save(results_folder: Path, rows) -> Path:
    """Makes `rows` the whole file of their machine and suite."""
    path = suite_path(results_folder, rows[0].machine, rows[0].suite)
    replace_group(path, rows, in_group=lambda row: True)
    return path
