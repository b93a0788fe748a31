"""The Engine protocol on TensorFlow.

The variables stay where Keras created them. Replicas read them as tensors, their gradients are
summed on the first device, and the optimizer runs once, outside the strategy.
"""

import functools
from collections.abc import Callable, Sequence

import keras
import numpy as np
import tensorflow as tf

from kmgpu.engines.protocol import Batch, Mode, Program, ReplicaFunction, Result, Step, Tree
from kmgpu.engines.tensorflow.collectives import TensorFlowCollectives, strategy_stack
from kmgpu.engines.tensorflow.rollback import Rollback
from kmgpu.engines.tensorflow.traces import Traces
from kmgpu.keras_hooks import all_optimizer_variables


class TensorFlowEngine:
    stateful = True

    def __init__(self, devices: Sequence[str]) -> None:
        self.devices = list(devices)
        self._names = tuple(f"/device:{name.upper()}" for name in devices)

    @staticmethod
    def available_devices() -> list[str]:
        names = (
            device.name.partition("/device:")[2] for device in tf.config.list_logical_devices()
        )
        return [name.lower() for name in names if name.startswith(("CPU:", "GPU:"))]

    @staticmethod
    def create_cpu_devices(count: int) -> None:
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices("CPU")[0],
            [tf.config.LogicalDeviceConfiguration()] * count,
        )

    def check_model(self, model: keras.Model) -> None:
        if (
            tf.distribute.has_strategy()
            or model.distribute_strategy != tf.distribute.get_strategy()
        ):
            raise ValueError(
                "The model is under a tf.distribute strategy. The Trainer distributes it itself: "
                "remove strategy.scope() and build the model the ordinary way."
            )

    def first_device(self) -> "TensorFlowEngine":
        return TensorFlowEngine(self.devices[:1])

    def place(self, data: Tree) -> list[Tree]:
        arrays = _map_present(lambda rows: rows.copy(), data)
        count = next(len(array) for array in tf.nest.flatten(arrays) if array is not None)
        return [
            [self._place_shard(arrays, batch, device) for device in range(len(self._names))]
            for batch in range(count)
        ]

    def _place_shard(self, arrays: Tree, batch: int, index: int) -> Tree:
        def place(array: np.ndarray) -> tf.Tensor:
            width = array.shape[1] // len(self._names)
            with tf.device("/device:CPU:0"):
                tensor = tf.constant(array[batch, index * width : (index + 1) * width])
            if tensor.dtype == tf.string:  # GPUs hold no strings
                return tensor
            with tf.device(self._names[index]):
                return tf.identity(tensor)

        return _map_present(place, arrays)

    def split_program(self, model: keras.Model, step: Step) -> Program:
        def apply_gradients(gradients: list) -> None:
            model.optimizer.apply(gradients, model.trainable_variables)

        def run(rows: int, shards: list[Tree]) -> Result:
            values = [tf.convert_to_tensor(variable.value) for variable in step.variables]
            results = self._on_replicas(step.on_replica, values, shards, rows, model.jit_compile)
            outcome = results[0][0]
            # Nothing is assigned until all is computed, so a failed step changes nothing.
            computed = tf.nest.flatten(outcome, expand_composites=True)
            with tf.control_dependencies([leaf for leaf in computed if leaf is not None]):
                shared = step.commit(outcome, rows, apply_gradients)
            own_rows = [result[1] for result in results]
            return Result(shared, None if own_rows[0] is None else own_rows)

        return Traces(run, self._names[0])

    def own_program(self, model: keras.Model, mode: Mode) -> Program:
        device = self._names[0]

        def run(rows: int, shards: list[Tree]) -> Result:
            return Result(getattr(model, f"{mode}_step")(shards[0]))

        def run_eagerly(batch: Batch) -> Result:
            with tf.device(device):
                return run(batch.rows, batch.data)

        if model.run_eagerly:
            return run_eagerly
        # XLA cannot read a variable of another device.
        variables = [*model.variables, *model.metrics_variables, *all_optimizer_variables(model)]
        local = all(variable.value.device.endswith(device) for variable in variables)
        program = Traces(run, device, jit_compile=model.jit_compile and local)
        return Rollback(program, model) if mode == "train" else program

    def replicate(self, function: ReplicaFunction) -> Callable[[list[np.ndarray], Batch], Tree]:
        def run(rows: int, inputs: tuple) -> Tree:
            values, shards = inputs
            result = self._on_replicas(function, values, shards, rows)[0]
            return _map_present(tf.convert_to_tensor, result)

        traces = Traces(run, self._names[0])

        def call(values: list[np.ndarray], batch: Batch) -> Tree:
            inputs = ([tf.constant(value) for value in values], batch.data)
            return _to_numpy(traces(Batch(inputs, batch.rows, batch.signature)))

        return call

    def trace(self, function: ReplicaFunction, values: list[np.ndarray], batch: Batch) -> None:
        def run(values: list, shards: list[Tree]) -> None:
            self._on_replicas(function, values, shards, batch.rows)

        specs = [tf.TensorSpec(value.shape, value.dtype) for value in values]
        tf.function(run, autograph=False).get_concrete_function(specs, batch.data)

    def _on_replicas(
        self, function: ReplicaFunction, values: list, shards: list, rows: int, xla: bool = False
    ) -> list[Tree]:
        # Collected here: `strategy.run` would drop the masks that Keras keeps on tensors.
        results: list[Tree] = [None] * len(shards)

        @tf.autograph.experimental.do_not_convert
        def replica() -> None:
            context = tf.distribute.get_replica_context()
            with strategy_stack([]) as stack:
                collectives = TensorFlowCollectives(context, stack, xla)
                index = collectives.index
                results[index] = function(collectives, values, shards[index], rows)

        _strategy(self._names).run(replica)
        return results

    def start_fetch(self, result: Result) -> None:
        """TensorFlow has no asynchronous copy to the host: `fetch` does it all."""

    def wait(self, result: Result) -> None:
        """A graph call returns when it is done."""

    def fetch(self, result: Result) -> Result:
        shared, shards = _to_numpy(result)
        if shards is not None:
            shards = _map_present(lambda *parts: np.concatenate(parts), *shards)
        return Result(shared, shards)

    def release(self) -> None:
        """The variables never moved."""

    def is_out_of_memory(self, error: Exception) -> bool:
        failed_copy = isinstance(error, tf.errors.InternalError) and "Dst tensor" in str(error)
        return failed_copy or isinstance(error, tf.errors.ResourceExhaustedError)


@functools.cache
def _strategy(devices: tuple[str, ...]) -> tf.distribute.Strategy:
    # Plain copies: the default collectives clash when a process has several strategies.
    with tf.init_scope():
        return tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice())


def _map_present(function: Callable, *trees: Tree) -> Tree:
    return tf.nest.map_structure(
        lambda *leaves: None if leaves[0] is None else function(*leaves), *trees
    )


def _to_numpy(tree: Tree) -> Tree:
    return _map_present(keras.ops.convert_to_numpy, tree)
