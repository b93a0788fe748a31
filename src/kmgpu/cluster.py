"""Process-wide set-up, which the frameworks allow only before a model exists."""

import json
import os

from kmgpu.engines import engine_class

_WORKER_COUNTS = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


def init(cpu_devices: int | None = None) -> None:
    """Prepare this process for training. Call it before building a model.

    Args:
        cpu_devices: Split the CPU into this many logical devices. They share the same cores, so
            they show that a script works on several devices, not how fast it would be.
    """
    if cpu_devices is None:
        return
    if isinstance(cpu_devices, bool) or not isinstance(cpu_devices, int) or cpu_devices < 1:
        raise ValueError(f"cpu_devices must be a whole number of at least 1, not {cpu_devices!r}.")
    try:
        engine_class().create_cpu_devices(cpu_devices)
    except RuntimeError as error:
        raise RuntimeError(
            "The back end has already set up its devices. "
            "Call kmgpu.init() before building a model or creating a tensor."
        ) from error


def refuse_unjoined_worker() -> None:
    """Stop one of several workers: alone, each would silently train a model of its own."""
    counts = {name: os.environ.get(name, "") for name in _WORKER_COUNTS}
    counts["TF_CONFIG"] = str(_tf_config_workers())
    for name, count in counts.items():
        if count.isdigit() and int(count) > 1:
            raise RuntimeError(
                f"{name} says that this process is one of {count} workers, but kmgpu trains in "
                f"one process. Start one process with all the GPUs, or unset {name} if the "
                "workers are meant to train separate models."
            )


def _tf_config_workers() -> int:
    try:
        cluster = json.loads(os.environ.get("TF_CONFIG") or "{}").get("cluster", {})
        return len(cluster.get("chief", ())) + len(cluster.get("worker", ()))
    except (ValueError, AttributeError, TypeError) as error:
        raise ValueError(f"TF_CONFIG is not a valid cluster description: {error}") from error
