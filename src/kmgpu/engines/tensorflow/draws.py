"""Stand-ins for the draws of `tf.random`, which Keras does not see."""

import contextlib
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
    op_callbacks.add_op_callback(_stand_in)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(_stand_in)


def _stand_in(kind: str, inputs: Any, attributes: Any, outputs: Any, **_: Any) -> list | None:
    if kind == "RandomUniformInt":
        return [tf.zeros_like(outputs[0]) + inputs[1]]
    if kind in _OUTCOMES:
        return [tf.zeros_like(outputs[0]) + _OUTCOMES[kind]]
    return None
