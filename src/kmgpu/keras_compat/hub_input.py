"""Finds the arrays in the Grain pipeline that a KerasHub task builds around them.

The pipeline stacks each batch from single samples, in fresh memory, and every worker would read all
of it. If the task has no preprocessor, the same batches can be taken straight from the arrays.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np

# From the pipeline's end to its start, in KerasHub 0.32. Any other pipeline is read as it is.
_STAGES = (
    "PrefetchIterDataset",
    "RepeatMapDataset",
    "MapMapDataset",
    "BatchMapDataset",
    "SourceMapDataset",
)


class BatchedArrays(NamedTuple):
    data: Any  # `x`, `(x, y)` or `(x, y, sample_weight)`
    batch_size: int
    task: Any
    preprocess: Callable[[Any], Any]  # what the pipeline applies to each batch


def arrays_behind(pipeline: Any, steps: int | None) -> BatchedArrays | None:
    """None unless every epoch of `steps` is one pass over the arrays, in order and unchanged."""
    stages = [pipeline]
    for name in _STAGES:
        if type(stages[-1]).__name__ != name:
            return None
        stages += stages[-1].parents
    mapping, batching, start = stages[2:]
    source, batch_size = getattr(start, "_source", None), getattr(batching, "_batch_size", None)
    if type(source).__name__ != "_TensorLikeSource" or not batch_size or steps != len(batching):
        return None
    data, preprocess = getattr(source, "inputs", None), getattr(mapping, "_map_fn", None)
    task = _task_of(preprocess)
    if preprocess is None or task is None or task.preprocessor is not None:
        return None
    is_numeric = all(map(_holds_numbers, keras.tree.flatten(data)))
    return BatchedArrays(data, batch_size, task, preprocess) if is_numeric else None


def _task_of(function: Any) -> Any:
    """None unless the function only calls KerasHub's own `preprocess_samples` of a task."""
    if _name_in_hub(getattr(function, "func", None)) != "_grain_preprocess":
        return None
    method = function.args[0]
    is_own = _name_in_hub(method) == "Task.preprocess_samples"
    return getattr(method, "__self__", None) if is_own else None


def _name_in_hub(function: Any) -> str | None:
    """From its code, since a wrapper may have copied the name of what it wraps."""
    package = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
    return function.__code__.co_qualname if package == "keras_hub" else None


def _holds_numbers(array: Any) -> bool:
    """Grain would also convert an array of another byte order."""
    return isinstance(array, np.ndarray) and array.dtype.kind in "biuf" and array.dtype.isnative
