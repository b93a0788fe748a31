"""Collectives among the replica threads of a `tf.distribute` strategy."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from kmgpu.engines.protocol import Tensor, Tree
from kmgpu.engines.tensorflow.draws import fixed_draws


@contextlib.contextmanager
def strategy_stack(stack: list) -> Iterator[list]:
    """Swap this thread's stack of strategies, and yield the old one.

    Keras divides some losses by the replica count of the strategy it finds, so the model's code
    must find none. TensorFlow has no public way to leave a replica context.
    """
    graph = tf.compat.v1.get_default_graph()
    outer, graph._distribution_strategy_stack = graph._distribution_strategy_stack, stack
    try:
        yield outer
    finally:
        graph._distribution_strategy_stack = outer


class TensorFlowCollectives:
    def __init__(self, context: tf.distribute.ReplicaContext, stack: list, xla: bool) -> None:
        self.size: int = context.num_replicas_in_sync
        self.index = int(tf.get_static_value(context.replica_id_in_sync_group))
        self._context = context
        self._stack = stack
        self._xla = xla
        self._graph = tf.compat.v1.get_default_graph()
        self._left_graph = False
        self._issued = 0

    def pick(self, table: np.ndarray) -> Tensor:
        return tf.constant(table[self.index])

    def sum(self, tensors: Tree) -> Tree:
        leaves = tf.nest.flatten(tensors)
        present = [leaf for leaf in leaves if leaf is not None]
        label = self._next_label()
        sums = iter(
            _with_gradient(
                lambda: self._sum(label, present),
                present,
                lambda *upstream: self._sum(-label, upstream),
            )
        )
        return tf.nest.pack_sequence_as(
            tensors, [None if leaf is None else next(sums) for leaf in leaves]
        )

    def gather(self, tensor: Tensor) -> Tensor:
        label = self._next_label()

        def own_part(upstream: Tensor) -> list[Tensor]:
            (total,) = self._sum(-label, [tf.convert_to_tensor(upstream)])
            return [tf.split(total, self.size)[self.index]]

        return _with_gradient(
            lambda: [tf.identity(self._meet(label, _gather, tensor))], [tensor], own_part
        )[0]

    def take(self, tensor: Tensor, indices: Tensor) -> Tensor:
        # A sparse gradient would spread to weights whose gradient is dense on one device.
        (dense,) = _with_gradient(
            lambda: [tf.identity(tensor)], [tensor], lambda sparse: [tf.convert_to_tensor(sparse)]
        )
        return tf.gather(dense, indices)

    def trace(self) -> object:
        return tf.compat.v1.get_default_graph()

    def scratch(self, value: Tensor, trace: tf.Graph) -> tf.Variable:
        with tf.init_scope(), tf.device(self._context.strategy.extended.worker_devices[self.index]):
            # tf.Variable would ask the strategy for a mirrored one.
            variable = ResourceVariable(tf.zeros(value.shape, value.dtype), trainable=False)
        self._graph.add_to_collection("scratch", variable)  # which keeps it alive
        with trace.as_default():
            variable.assign(value)
        return variable

    def fixed_draws(self) -> contextlib.AbstractContextManager:
        return fixed_draws()

    def differentiate(self, function: Callable, values: list[Tensor]) -> tuple[list[Tensor], Tree]:
        with tf.GradientTape() as tape:
            tape.watch(values)
            objective, extras = function(values)
        return tape.gradient(objective, values), extras

    def fuse(self, function: Callable, *args: Tree) -> Tree:
        if self._xla:
            try:
                return tf.function(
                    lambda: function(self, *args), jit_compile=True, autograph=False
                )()
            except Exception:
                # XLA compiles for one device, so code with a collective runs without it.
                if not self._left_graph:
                    raise
        return function(self, *args)

    def _next_label(self) -> int:
        self._issued += 1
        return self._issued

    def _sum(self, label: int, terms: Tree) -> list[Tensor]:
        return [tf.identity(total) for total in self._meet(label, _sum, list(terms))]

    def _meet(self, label: int, merge: Callable, value: Tree) -> Tree:
        if self.trace() is not self._graph:
            self._left_graph = True
            raise RuntimeError("TensorFlow's replicas cannot meet inside a loop or a branch.")
        with strategy_stack(self._stack):
            return self._context.merge_call(_merge_in_step, args=(label, merge, value))


def _merge_in_step(
    strategy: tf.distribute.Strategy, label: Tree, merge: Callable, value: Tree
) -> Tree:
    if len(set(strategy.experimental_local_results(label))) > 1:
        raise RuntimeError("The replicas reached different collectives: their code paths differ.")
    with tf.device(strategy.extended.worker_devices[0]):
        return merge(strategy, value)


def _sum(strategy: tf.distribute.Strategy, terms: list[Tree]) -> list[Tree]:
    return [strategy.reduce("SUM", term, axis=None) for term in terms]


def _gather(strategy: tf.distribute.Strategy, part: Tree) -> Tensor:
    return tf.concat(strategy.experimental_local_results(part), axis=0)


def _with_gradient(forward: Callable, inputs: list[Tensor], backward: Callable) -> list[Tensor]:
    """As `tf.custom_gradient`, which would keep the graph and its variables alive for good."""
    with record.stop_recording():
        outputs = forward()
    # An embedding's gradient stays sparse, as on one device; nothing differentiates it again.
    if all(isinstance(tensor, tf.Tensor) for tensor in inputs):
        record.record_operation("kmgpu", outputs, inputs, backward)
    return outputs
