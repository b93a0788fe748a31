"""A graph for each shape of batch."""

import functools
from collections.abc import Callable, Hashable

import tensorflow as tf

from kmgpu.engines.protocol import Batch, Tree
from kmgpu.engines.tensorflow.looping import Loop, present


class Traces:
    """Calls `function(rows, data)` as a graph in which the row count is a constant.

    Other dimensions become dynamic once they vary, so that sequences of many lengths share a graph.
    """

    def __init__(self, function: Callable, device: str, jit_compile: bool = False) -> None:
        self._function = function
        self._device = device
        self._jit_compile = jit_compile
        self._by_signature: dict[Hashable, Callable] = {}
        self._by_family: dict[Hashable, tuple[list[tf.TensorSpec], Callable]] = {}
        self._loops: dict[Hashable, Loop] = {}

    def run_several(self, batches: list[Batch]) -> list[Tree]:
        signature = batches[0].signature
        if signature not in self._by_signature:
            return [self(batch) for batch in batches]
        steps = [present(batch.data) for batch in batches]
        with tf.device(self._device):
            if signature not in self._loops:
                self._loops[signature] = Loop(self._by_signature[signature], steps[0])
            return self._loops[signature](steps)

    def __call__(self, batch: Batch) -> Tree:
        tensors = present(batch.data)
        graph = self._by_signature.get(batch.signature)
        with tf.device(self._device):
            if graph is None:
                graph = self._by_signature[batch.signature] = self._graph_for(batch, tensors)
            return graph(*tensors)

    def _graph_for(self, batch: Batch, tensors: list[tf.Tensor]) -> Callable:
        kinds = tf.nest.map_structure(
            lambda leaf: None if leaf is None else (leaf.dtype.name, leaf.shape.rank), batch.data
        )
        family = (batch.rows, repr(kinds))
        specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors]
        if family in self._by_family:
            known, graph = self._by_family[family]
            specs = [
                old.most_specific_common_supertype([new])
                for old, new in zip(known, specs, strict=True)
            ]
            if specs == known:
                return graph
        filled = tf.nest.map_structure(lambda leaf: leaf is not None, batch.data)
        call = functools.partial(_call_with_tree, self._function, batch.rows, filled)
        graph = tf.function(
            lambda *tensors: call(tensors), jit_compile=self._jit_compile, autograph=False
        ).get_concrete_function(*specs)
        self._by_family[family] = (specs, graph)
        return graph


def _call_with_tree(function: Callable, rows: int, filled: Tree, tensors: tuple) -> Tree:
    remaining = iter(tensors)
    data = tf.nest.map_structure(lambda there: next(remaining) if there else None, filled)
    return function(rows, data)
