"""The variables as one replica sees them."""

from collections.abc import Callable

import keras
from keras import ops

from kmgpu.engines.protocol import Tensor


class ReplicaScope(keras.StatelessScope):
    """Gives variables the values passed in, and collects what the model assigns to them.

    With `stateful`, assignment behaves as it does on TensorFlow's variables: no gradient passes
    through it, and one taken at the new value belongs to the variable.
    """

    def __init__(
        self,
        values: list[tuple[keras.Variable, Tensor]],
        stateful: bool,
        on_write: Callable[[keras.Variable], None],
    ) -> None:
        super().__init__(values, collect_losses=True)
        self._stateful = stateful
        self._on_write = on_write
        self.written: dict[int, Tensor] = {}  # by the variable's id

    def add_update(self, update: tuple[keras.Variable, Tensor]) -> None:
        variable, value = update
        self._on_write(variable)
        if self._stateful or not variable.trainable:  # Keras on JAX forgets the others
            self.written[id(variable)] = value
        if self._stateful and keras.backend.is_float_dtype(value.dtype):
            value = ops.stop_gradient(value)
            old = self.get_current_value(variable)
            if variable.trainable and old is not None:
                value = value + (old - ops.stop_gradient(old))
        super().add_update((variable, value))
