"""The variables as one replica sees them."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from kmgpu.engines.protocol import Collectives, Tensor


class ReplicaScope(keras.StatelessScope):
    """Gives variables the values passed in, and collects what the model assigns to them.

    With `stateful`, assignment behaves as it does on TensorFlow's variables: it works inside a
    loop or a branch, no gradient passes through it, and one taken at the new value belongs to
    the variable.
    """

    def __init__(
        self,
        values: list[tuple[keras.Variable, Tensor]],
        collectives: Collectives,
        stateful: bool,
        on_write: Callable[[keras.Variable], None],
    ) -> None:
        super().__init__(values, collect_losses=True)
        self._collectives = collectives
        self._trace = collectives.trace()
        self._stateful = stateful
        self._on_write = on_write
        self._written: dict[int, Tensor] = {}
        self._scratch: dict[int, Any] = {}

    def written(self) -> dict[int, Tensor]:
        """The new values, by the variable's id."""
        return {
            key: self._scratch[key].read_value() if key in self._scratch else value
            for key, value in self._written.items()
        }

    def get_current_value(self, variable: keras.Variable) -> Tensor:
        scratch = self._scratch_for(variable)
        return super().get_current_value(variable) if scratch is None else scratch.read_value()

    def add_update(self, update: tuple[keras.Variable, Tensor]) -> None:
        variable, value = update
        self._on_write(variable)
        if self._stateful or not variable.trainable:  # Keras on JAX forgets the others
            self._written[id(variable)] = value
        if (scratch := self._scratch_for(variable)) is not None:
            scratch.assign(ops.cast(value, scratch.dtype))
            return
        if self._stateful and keras.backend.is_float_dtype(value.dtype):
            value = ops.stop_gradient(value)
            old = self.get_current_value(variable)
            if variable.trainable and old is not None:
                value = value + (old - ops.stop_gradient(old))
        super().add_update((variable, value))

    def _scratch_for(self, variable: keras.Variable) -> Any:
        """No tensor can leave a loop or a branch, so state used in one moves to a variable."""
        key = id(variable)
        if (
            self._stateful
            and not variable.trainable
            and key not in self._scratch
            and self._collectives.trace() != self._trace
            and (value := super().get_current_value(variable)) is not None
        ):
            self._scratch[key] = self._collectives.scratch(value, self._trace)
        return self._scratch.get(key)
