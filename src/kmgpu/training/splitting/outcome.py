"""What a replica's part of a step hands to the update."""

from typing import NamedTuple

from kmgpu.engines.protocol import Tensor, Tree


class Sums(NamedTuple):
    """What the replicas add up."""

    gradients: list[Tensor]
    loss: Tensor
    output_losses: list[Tensor]
    metric_increments: list[Tensor]
    local_state: dict[int, Tensor]  # weighted by each replica's rows


class Outcome(NamedTuple):
    sums: Sums | None
    written: dict[int, Tensor]  # new values, by the variable's id
    # Gathered: (x, y, y_pred, sample_weight) for metrics that need the whole batch, or predictions.
    whole: Tree = None
    observed: Tree = None  # what the step's `observe` returned
