"""The methods that the ranks train with, and how their results are compared."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kmgpu.results.ranks import DIFFERS, SAME, RankCheck

# Two ranks exchange compressed gradients by an all-gather, and more by an all-to-all.
RANK_COUNTS = (2, 3)
CUSTOM_STEP = "custom_step"  # WGAN-GP, where the others train a model with Keras's own step
FUSED_STEPS = "fused_steps"  # on JAX's GPUs, a loop of CUDA graphs
# Fused steps as on one machine, although NCCL takes ranks that share a GPU for separate machines.
COLLECTIVES_IN_GRAPHS = "collectives_in_graphs"
LSTM = "lstm"  # on GPUs, cuDNN's kernels on each rank's own samples
SHARD_WEIGHTS = "shard_weights"
JAX_ONLY = (SHARD_WEIGHTS, COLLECTIVES_IN_GRAPHS)
# The Trainer's arguments.
EXACT: dict[str, dict[str, Any]] = {
    "all_reduce": {},
    "copies": {"exchange": "copies"},
    CUSTOM_STEP: {},
    FUSED_STEPS: {},
    COLLECTIVES_IN_GRAPHS: {},
    LSTM: {},
    "shard_optimizer": {"shard": "optimizer"},
    SHARD_WEIGHTS: {"shard": "weights"},
}
INEXACT: dict[str, dict[str, Any]] = {
    **{name: {"compression": name} for name in ("fp16", "bf16", "int8", "1bit", "powersgd")},
    "local_sgd": {"local_steps": 2},
}
METHODS = EXACT | INEXACT
# The others train one model alike, and share its reference.
WITH_OWN_REFERENCE = (CUSTOM_STEP, FUSED_STEPS, COLLECTIVES_IN_GRAPHS, LSTM)
# TF32 would hide a small fault.
FULL_PRECISION = {"JAX_DEFAULT_MATMUL_PRECISION": "highest", "NVIDIA_TF32_OVERRIDE": "0"}
_ROUNDING = 5e-5
_FLIPPED_CODES = 0.05  # room for a few of 1bit's signs

# A training's "change" of all weights, then its "predictions" and the "loss" of `evaluate`.
Trained = Mapping[str, np.ndarray]


def reference_of(method: str, ranks: int) -> str:
    return f"{ranks} simulated replicas" if method in INEXACT else "one device"


def placement(gpus: int, ranks: int) -> str:
    if not gpus:
        return "cpu"
    return "a gpu each" if gpus >= ranks else "one shared gpu"


def result_path(folder: Path, method: str, rank: int) -> Path:
    return folder / f"{method}-rank-{rank}.npz"


def exact_path(folder: Path, method: str) -> Path:
    return folder / (f"exact-{method}.npz" if method in WITH_OWN_REFERENCE else "exact.npz")


def reference_path(folder: Path, method: str) -> Path:
    return exact_path(folder, method) if method in EXACT else folder / f"{method}-simulated.npz"


def compare(
    method: str, backend: str, ranks: Sequence[Trained], expected: Trained, exact: Trained
) -> RankCheck:
    """A rounding difference can flip a code, so an inexact method may stray from its reference.

    It must stay well closer to it than exact training is, or it could be doing something else.
    """
    first, *others = ranks
    identical = all(first[part].tobytes() == o[part].tobytes() for o in others for part in first)
    error = float(np.max([_relative(first[part], expected[part]) for part in first]))
    distance = _relative(exact["change"], expected["change"])
    allowed = min(distance / 2, _FLIPPED_CODES) if method in INEXACT else _ROUNDING
    return RankCheck(
        method=method,
        backend=backend,
        ranks=len(ranks),
        outcome=SAME if identical and error < allowed else DIFFERS,
        reference=reference_of(method, len(ranks)),
        error=_rounded(error),
        allowed_error=_rounded(allowed),
        distance_from_exact=_rounded(distance),
        ranks_identical=identical,
    )


def _relative(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def _rounded(value: float) -> float | None:
    return float(f"{value:.3g}") if np.isfinite(value) else None
