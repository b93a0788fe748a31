"""A replica's share of a loss that adds up over rows: its own sum over the global count."""

import functools
import math
from collections.abc import Callable

import keras
from keras import ops

from kmgpu.engines.protocol import Tensor
from kmgpu.keras_hooks import (
    apply_mask,
    compiled_loss,
    get_keras_mask,
    loss_objects,
    reduce_weighted_values,
)
from kmgpu.training.splitting.known import adds_up_over_rows, overrides
from kmgpu.training.splitting.rows import Rows


def loss_stays_split(model: keras.Model) -> bool:
    if overrides(model, "compute_loss") or compiled_loss(model) is None:
        return False
    return all(
        adds_up_over_rows(loss) and loss.reduction not in (None, "none")
        for loss in loss_objects(model)
    )


def output_trackers(model: keras.Model) -> list[keras.Metric]:
    """The means behind the logged loss of each output, if there are several."""
    compiled = compiled_loss(model)
    return [] if compiled is None else compiled.metrics


class ShardLoss:
    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self.shares: list[Tensor] = []  # one for each compiled loss, before its loss weight

    def of(self, loss: keras.Loss) -> Callable:
        return functools.partial(self._share, loss)

    def _share(self, loss: keras.Loss, y_true: Tensor, y_pred: Tensor, weights: Tensor) -> Tensor:
        mask = get_keras_mask(y_pred)
        values = loss.call(*(ops.convert_to_tensor(y, loss.dtype) for y in (y_true, y_pred)))
        if (ignored := get_keras_mask(values)) is not None:
            mask = ignored if mask is None else ops.logical_and(mask, ignored)
        weighted = reduce_weighted_values(values, weights, mask, "none", loss.dtype)
        share = ops.sum(self._rows.without_padding(weighted))

        if loss.reduction == "mean_with_sample_weight" and not (weights is None and mask is None):
            weights = None if weights is None else ops.cast(weights, share.dtype)
            mask = None if mask is None else ops.cast(mask, share.dtype)
            divisor = self._total(apply_mask(weights, mask, share.dtype, "sum"))
            share = ops.divide_no_nan(share, divisor)
        elif loss.reduction != "sum":
            share = ops.divide_no_nan(share, self._size(weighted))
            if mask is not None:  # a mean over the entries that the mask keeps
                mask = ops.cast(mask, share.dtype)
                share = share * ops.divide_no_nan(self._size(mask), self._total(mask))
        self.shares.append(share)
        return share

    def _total(self, shard: Tensor) -> Tensor:
        return self._rows.collectives.sum(ops.sum(self._rows.without_padding(shard)))

    def _size(self, shard: Tensor) -> Tensor:
        """How many entries the tensor has over the whole batch."""
        entries_in_a_row = ops.cast(math.prod(ops.shape(shard)[1:]), shard.dtype)
        return entries_in_a_row * self._rows.layout.rows
