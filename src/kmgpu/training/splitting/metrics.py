"""A replica's share of metrics whose variables are sums over rows."""

import keras
from keras import ops

from kmgpu.engines.protocol import Tensor, Tree
from kmgpu.keras_hooks import carry_annotations, compiled_metrics
from kmgpu.training.feeding.batches import map_present
from kmgpu.training.splitting.known import adds_up_over_rows, overrides
from kmgpu.training.splitting.rows import Rows


def metrics_stay_split(model: keras.Model) -> bool:
    compiled = compiled_metrics(model)
    return not overrides(model, "compute_metrics") and (
        compiled is None or all(map(adds_up_over_rows, compiled.metrics))
    )


def summed_variables(model: keras.Model) -> list[keras.Variable]:
    compiled = compiled_metrics(model)
    return [] if compiled is None else list({id(v): v for v in compiled.variables}.values())


def increments(model: keras.Model, rows: Rows, batch: Tree) -> list[Tensor]:
    """What this shard of `(y, y_pred, sample_weight)` adds to each of the `summed_variables`."""
    if not rows.layout.padded:
        return _increments(model, batch)
    # Unweighted metrics take no weights to hide padding with. But only the last row can be any.
    last_is_real = rows.collectives.pick(rows.layout.real[:, -1])
    last = _increments(model, _sliced(batch, slice(-1, None)))
    last = [ops.where(last_is_real, part, ops.zeros_like(part)) for part in last]
    if rows.layout.width == 1:
        return last
    others = _increments(model, _sliced(batch, slice(None, -1)))
    return [a + b for a, b in zip(others, last, strict=True)]


def _increments(model: keras.Model, batch: Tree) -> list[Tensor]:
    variables = summed_variables(model)
    if not variables:
        return []
    zeros = [(variable, ops.zeros(variable.shape, variable.dtype)) for variable in variables]
    with keras.StatelessScope(zeros) as scope:
        compiled_metrics(model).update_state(*batch)
    return [scope.get_current_value(variable) for variable in variables]


def _sliced(batch: Tree, part: slice) -> Tree:
    def cut(tensor: Tensor) -> Tensor:
        return carry_annotations(tensor, tensor[part], cut)

    return map_present(cut, batch)
