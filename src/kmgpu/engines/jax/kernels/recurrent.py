"""Runs cuDNN's LSTM on each device's own samples.

XLA cannot partition that call. It would gather the batch, and every device would compute all of it.
"""

from collections.abc import Callable
from typing import Any

import jax
import keras
from jax.sharding import NamedSharding

from kmgpu.engines.protocol import Tensor


def lstm(by_samples: NamedSharding, stock: Callable, *args: Tensor, **kwargs: Any) -> Any:
    """Keras passes the sequences and the states by position, and the weights by name.

    Where cuDNN does not apply, `stock` raises, and Keras runs a loop that XLA can partition.
    """
    size, *others = {len(array) for array in jax.tree.leaves(args)}  # a mask may be broadcast
    if others or size % by_samples.num_devices:
        return stock(*args, **kwargs)
    weights = {
        name: keras.ops.convert_to_tensor(value)
        for name, value in kwargs.items()
        if name.endswith(("kernel", "bias")) and value is not None
    }
    on_shards = jax.shard_map(
        lambda args, weights: stock(*args, **kwargs | weights),
        mesh=by_samples.mesh,
        in_specs=(by_samples.spec, jax.P()),
        out_specs=by_samples.spec,
        check_vma=False,
    )
    return on_shards(args, weights)
