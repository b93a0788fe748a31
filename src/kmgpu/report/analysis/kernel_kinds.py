"""Sorts kernels into kinds by their names, which is all that a trace says about them."""

import re
from collections.abc import Sequence

from kmgpu.results.kernels import KernelTime

MATRIX_PRODUCTS, ATTENTION, REDUCTIONS, ELEMENTWISE, COPIES, OTHER, IDLE = KINDS = (
    "matrix products",
    "attention",
    "reductions",
    "elementwise",
    "copies and transposes",
    "other fusions",
    "idle",
)
# The first match counts. cuDNN's attention has helpers whose names hold `dot` and `reduce`, and
# `nvjet` is cuBLAS. XLA names a fusion after its main operation, or else just `fusion`.
_PATTERNS = {
    ATTENTION: r"^attention_|sdpa|fmha|flash|cudnn::fusion::",
    MATRIX_PRODUCTS: r"nvjet|gemm|cublas|cutlass|xmma|splitk|(^|_)dot",
    REDUCTIONS: r"reduce|softmax",
    COPIES: r"^mem(cpy|set)|transpose|copy|concatenate|slice|(^|_)pad|gather|scatter",
    ELEMENTWISE: r"^(loop|wrapped|input)_|^cross_entropy_gradient",
}


def kind_of(kernel: str) -> str:
    return next((kind for kind, it in _PATTERNS.items() if re.search(it, kernel.lower())), OTHER)


def ms_by_kind(step: Sequence[KernelTime]) -> dict[str, float]:
    """For the rows of one implementation's step."""
    times = dict.fromkeys(KINDS, 0.0) | {IDLE: step[0].idle_ms}
    for row in step:
        times[kind_of(row.kernel)] += row.ms_per_step
    return times
