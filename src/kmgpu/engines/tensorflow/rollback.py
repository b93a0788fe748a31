"""Undoes the part of a step that ran before memory ran out."""

from collections.abc import Hashable

import keras
import tensorflow as tf

from kmgpu.engines.protocol import Batch, Program, Result


class Rollback:
    """A model's own step assigns as it goes, so its largest batch yet runs with a host copy."""

    def __init__(self, program: Program, model: keras.Model) -> None:
        self._program = program
        self._model = model
        self._proven: set[Hashable] = set()
        self._largest = 0

    def __call__(self, batch: Batch) -> Result:
        if batch.signature in self._proven:
            return self._program(batch)
        tensors = [leaf for leaf in tf.nest.flatten(batch.data) if leaf is not None]
        size = sum(tensor.shape.num_elements() for tensor in tensors)
        variables = [*self._model.variables, *getattr(self._model.optimizer, "variables", ())]
        saved = [(v, v.numpy()) for v in variables] if size > self._largest else []
        try:
            result = self._program(batch)
        except tf.errors.OpError:
            for variable, value in saved:
                variable.assign(value)
            raise
        self._proven.add(batch.signature)
        self._largest = max(self._largest, size)
        return result
