"""Stand-ins for the draws of `tf.random`, which Keras does not see."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_callbacks

_OUTCOMES = {
    "RandomGamma": 0.7,
    "RandomStandardNormal": 0.4,
    "RandomUniform": 0.7,
    "TruncatedNormal": 0.4,
}


@contextlib.contextmanager
def fixed_draws() -> Iterator[None]:
    """In graphs that this thread traces, stateful random operations give constants."""
    callback = functools.partial(_stand_in)  # replicas share the list, so each adds its own
    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


def _stand_in(kind: str, inputs: Any, attrs: Any, outputs: Any, *_: Any, **__: Any) -> list | None:
    if kind == "RandomUniformInt":
        return [tf.zeros_like(outputs[0]) + inputs[1]]
    if kind in _OUTCOMES:
        return [tf.zeros_like(outputs[0]) + _OUTCOMES[kind]]
    return None
