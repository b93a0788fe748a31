"""The methods that are checked, as the Trainer's arguments."""

from typing import Any

from kmgpu.bench.experiments.ranks import methods as of_ranks

METHODS: dict[str, dict[str, Any]] = {
    # In one process, `fused_steps` already has its collectives in the graphs.
    **{name: it for name, it in of_ranks.EXACT.items() if name != of_ranks.COLLECTIVES_IN_GRAPHS},
    "cpu_server": {"exchange": "cpu_server"},
    "gpu_server": {"exchange": "gpu_server"},
    **of_ranks.INEXACT,
}
_ONLY_ON = {
    "cpu_server": "tensorflow",
    "gpu_server": "tensorflow",
    **dict.fromkeys(of_ranks.JAX_ONLY, "jax"),
}


def can_run(method: str, backend: str, on_gpus: bool) -> bool:
    return _ONLY_ON.get(method, backend) == backend and (on_gpus or method != "gpu_server")
