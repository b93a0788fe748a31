"""Keeps a model's variables on the training devices while they stay usable as Keras variables."""

import jax
import keras

from kmgpu.keras_hooks import held_array, hold_array


class Residence:
    """The variables themselves hold the training state, so callbacks can read or set them.

    Holding an array costs nothing: it may still be a promise of a step under way.
    """

    def __init__(self) -> None:
        self._written: dict[int, tuple[jax.Array, jax.sharding.Sharding]] = {}
        self._homes: dict[int, tuple[keras.Variable, jax.sharding.Sharding]] = {}

    def read(
        self, variables: list[keras.Variable], sharding: jax.sharding.Sharding
    ) -> list[jax.Array]:
        """Arrays that a step may consume. Those that others assigned are copied, not consumed."""
        arrays = [held_array(variable) for variable in variables]
        foreign = []
        for index, variable in enumerate(variables):
            written = self._written.get(id(variable))
            if written is None or written[0] is not arrays[index] or written[1] is not sharding:
                foreign.append(index)
                self._homes.setdefault(id(variable), (variable, arrays[index].sharding))
        if foreign:
            copies = jax.device_put([arrays[i] for i in foreign], sharding, may_alias=False)
            for index, copy in zip(foreign, copies, strict=True):
                arrays[index] = copy
        return arrays

    def write(
        self,
        variables: list[keras.Variable],
        arrays: list[jax.Array],
        sharding: jax.sharding.Sharding,
    ) -> None:
        for variable, array in zip(variables, arrays, strict=True):
            hold_array(variable, array)
            self._written[id(variable)] = (array, sharding)

    def release(self) -> None:
        homes = list(self._homes.values())
        self._homes.clear()
        self._written.clear()
        for variable, home in homes:
            array = held_array(variable)
            if array.sharding != home and not array.is_deleted():
                hold_array(variable, jax.device_put(array.addressable_data(0), home))
