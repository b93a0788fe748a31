"""Sparse gradients, which TensorFlow gives as one slice for each look-up in a table.

Optimizers square and clip the slices one by one, so the replicas must end with the slices of one
device. Look-ups of a shard's rows are joined. Those that every replica makes, as for position
embeddings, are added slice by slice.
"""

from kmgpu.engines.protocol import Collectives, Tensor
from kmgpu.training.splitting.outcome import Sums


def is_sparse(gradient: Tensor) -> bool:
    return hasattr(gradient, "dense_shape")


def slice_counts(gradients: list[Tensor]) -> dict[int, int]:
    """By the position of each sparse gradient, where the count is known."""
    counts = {index: g.indices.shape[0] for index, g in enumerate(gradients) if is_sparse(g)}
    return {index: count for index, count in counts.items() if count is not None}


def summed(collectives: Collectives, sums: Sums, shared_lookups: frozenset[int]) -> Sums:
    own = sums.gradients
    shared = {index for index, g in enumerate(own) if index in shared_lookups and is_sparse(g)}
    terms = [g.values if index in shared else g for index, g in enumerate(own)]
    total = collectives.sum(sums._replace(gradients=terms))
    gradients = [
        type(g)(term, g.indices, g.dense_shape) if index in shared else term
        for index, (g, term) in enumerate(zip(own, total.gradients, strict=True))
    ]
    return total._replace(gradients=gradients)
