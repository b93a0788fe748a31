"""Everything that kmgpu needs of Keras beyond its public API.

tests/training/test_keras_hooks.py fails when Keras changes one of these.
"""

import contextlib
import copy
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
from keras.src import backend
from keras.src.backend.common import AutocastScope
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.losses.loss import apply_mask, reduce_weighted_values
from keras.src.optimizers.base_optimizer import BaseOptimizer
from keras.src.random import seed_generator
from keras.src.trainers.compile_utils import CompileLoss
from keras.src.trainers.data_adapters import get_data_adapter
from keras.src.trainers.data_adapters.array_data_adapter import can_convert_arrays
from keras.src.trainers.data_adapters.data_adapter_utils import class_weight_to_sample_weights
from keras.src.utils.python_utils import pythonify_logs
from keras.src.utils.rng_utils import get_random_seed

__all__ = [
    "AutocastScope",
    "apply_mask",
    "can_convert_arrays",
    "class_weight_to_sample_weights",
    "get_data_adapter",
    "get_keras_mask",
    "get_random_seed",
    "pythonify_logs",
    "reduce_weighted_values",
]

Tensor = Any

RANDOM_FUNCTIONS = (
    "beta",
    "binomial",
    "categorical",
    "dropout",
    "gamma",
    "normal",
    "randint",
    "shuffle",
    "truncated_normal",
    "uniform",
)
OPERATIONS = {
    "add": backend.ops.numpy,
    "conv": backend.ops.nn,
    "einsum": backend.ops.numpy,
    "gelu": backend.ops.nn,
    "matmul": backend.ops.numpy,
    "relu": backend.ops.nn,
    "zeros": backend.ops.numpy,
}


class Interceptor:
    """Takes over parts of Keras in one thread. `proceed` does what Keras would have done."""

    def call_layer(self, proceed: Callable, layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        """A layer's own computation, after Keras has cast its inputs and found their masks."""
        return proceed(layer, *args, **kwargs)

    def moments(self, proceed: Callable, layer: keras.Layer, inputs: Tensor, mask: Tensor) -> Any:
        """The batch statistics of a BatchNormalization layer."""
        return proceed(layer, inputs, mask)

    def add_loss(self, proceed: Callable, layer: keras.Layer, loss: Any) -> None:
        proceed(layer, loss)

    def regularize_activity(self, regularizer: Callable, output: Tensor) -> Tensor:
        return regularizer(output)

    def call_loss(self, proceed: Callable, compiled: Any, loss: Any, *args: Any) -> Tensor:
        """One compiled loss, with the arguments `y_true, y_pred, sample_weight, name`."""
        return proceed(compiled, loss, *args)

    def draw(self, proceed: Callable, *args: Any, **kwargs: Any) -> Tensor:
        """One of the `RANDOM_FUNCTIONS`."""
        return proceed(*args, **kwargs)

    def next_seed(self, proceed: Callable, generator: Any, *args: Any, **kwargs: Any) -> Tensor:
        return proceed(generator, *args, **kwargs)

    def global_generator(self, proceed: Callable) -> keras.random.SeedGenerator:
        return proceed()

    def rematerialize(self, proceed: Callable, function: Callable) -> Callable:
        return proceed(function)

    def operate(self, proceed: Callable, *args: Any, **kwargs: Any) -> Tensor:
        """One of the `OPERATIONS`, whose name is that of `proceed`."""
        return proceed(*args, **kwargs)


class _Thread(threading.local):
    interceptors: tuple[Interceptor, ...] = ()  # the innermost last


_thread = _Thread()
_patch_lock = threading.Lock()
_patches = contextlib.ExitStack()
_patch_users = 0


@contextlib.contextmanager
def intercepted(interceptor: Interceptor) -> Iterator[None]:
    """Route this thread's Keras calls through `interceptor`, and then through any outer ones.

    Keras is untouched afterwards.
    """
    global _patch_users
    with _patch_lock:
        if _patch_users == 0:
            _install_patches()
        _patch_users += 1
    outer = _thread.interceptors
    _thread.interceptors = (*outer, interceptor)
    try:
        yield
    finally:
        _thread.interceptors = outer
        with _patch_lock:
            _patch_users -= 1
            if _patch_users == 0:
                _patches.close()


def _install_patches() -> None:
    _reroute(keras.Layer, "_dispatch_call", "call_layer")
    _reroute(keras.Layer, "add_loss", "add_loss")
    _reroute(keras.layers.BatchNormalization, "_moments", "moments")
    _reroute(CompileLoss, "_call_loss", "call_loss")
    _reroute(keras.random.SeedGenerator, "next", "next_seed")
    _reroute(seed_generator, "global_seed_generator", "global_generator")
    _reroute(backend.ops, "remat", "rematerialize")
    for name in RANDOM_FUNCTIONS:
        _reroute(backend.random, name, "draw")
    for name, module in OPERATIONS.items():
        _reroute(module, name, "operate")
    _replace(keras.Layer, "activity_regularizer", property(_get_regularizer, _set_regularizer))


def _replace(owner: Any, name: str, replacement: Any) -> None:
    if name in vars(owner):
        _patches.callback(setattr, owner, name, vars(owner)[name])
    else:
        _patches.callback(delattr, owner, name)
    setattr(owner, name, replacement)


def _reroute(owner: Any, name: str, method: str) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def rerouted(*args: Any, **kwargs: Any) -> Any:
        return _through_interceptors(method, original)(*args, **kwargs)

    _replace(owner, name, rerouted)


def _through_interceptors(method: str, original: Callable) -> Callable:
    proceed = original
    for interceptor in _thread.interceptors:
        proceed = functools.partial(getattr(interceptor, method), proceed)
        functools.update_wrapper(proceed, original, updated=())
    return proceed


def _get_regularizer(layer: keras.Layer) -> Callable | None:
    regularizer = vars(layer).get("activity_regularizer")
    if regularizer is None:
        return None
    return _through_interceptors("regularize_activity", regularizer)


def _set_regularizer(layer: keras.Layer, regularizer: Callable | None) -> None:
    vars(layer)["activity_regularizer"] = regularizer


def carry_annotations(source: Tensor, target: Tensor, move: Callable[[Tensor], Tensor]) -> Tensor:
    """Give `target` the mask and logits that Keras keeps on `source`, moved as it was moved.

    Cross-entropy reads the logits behind a softmax or sigmoid, and without them clips.
    """
    mask = get_keras_mask(source)
    if mask is not None or get_keras_mask(target) is not None:
        set_keras_mask(target, None if mask is None else move(mask))
    if keras.backend.backend() == "tensorflow" and not hasattr(target, "_keras_logits"):
        logits = getattr(source, "_keras_logits", None)
        if logits is None and getattr(source, "op", None) is not None:
            logits = source.op.inputs[0] if source.op.type in ("Softmax", "Sigmoid") else None
        if logits is not None:
            target._keras_logits = move(logits)
    return target


def global_seed_generator() -> keras.random.SeedGenerator:
    return seed_generator.global_seed_generator()


def is_seed_state(variable: keras.Variable) -> bool:
    return variable.name == "seed_generator_state"


def held_array(variable: keras.Variable) -> Tensor:
    """`variable.value` without its scope look-ups, which add up over a model on every step."""
    return variable._value


def hold_array(variable: keras.Variable, array: Tensor) -> None:
    """`variable.assign` on JAX, without its conversions and checks."""
    variable._value = array


def has_layout(variable: keras.Variable) -> bool:
    return variable._layout is not None


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    return model._flatten_layers()


def own_trainable_weights(layer: keras.Layer) -> list[keras.Variable]:
    return list(layer._trainable_variables)


def autocast_weights(layer: keras.Layer) -> list[keras.Variable]:
    """The layer's own trainable weights that it reads in its compute type."""
    return [weight for weight in own_trainable_weights(layer) if weight._autocast]


def all_optimizers(model: keras.Model) -> list[keras.Optimizer]:
    """The compiled optimizer, and those that a custom step keeps as attributes, as a GAN does."""
    found = [getattr(model, "optimizer", None)]
    for layer in all_layers(model):
        for value in vars(layer).values():
            values = value.values() if isinstance(value, Mapping) else value
            found += values if isinstance(value, Mapping | list | tuple) else [value]
    return list({id(x): x for x in found if isinstance(x, keras.Optimizer)}.values())


def all_optimizer_variables(model: keras.Model) -> list[keras.Variable]:
    return [variable for optimizer in all_optimizers(model) for variable in optimizer.variables]


def optimized_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """What the optimizer was built for."""
    return optimizer._trainable_variables


def inner_optimizer(optimizer: keras.Optimizer) -> keras.Optimizer:
    """The one that updates the weights, behind any loss scaling."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def step_counter(optimizer: keras.Optimizer) -> keras.Variable:
    """Unlike `iterations`, it counts micro-batches."""
    return inner_optimizer(optimizer)._iterations


def gradient_accumulator(optimizer: keras.Optimizer, weight: keras.Variable) -> keras.Variable:
    places = list(map(id, optimizer._trainable_variables))
    return optimizer._accumulated_gradients[places.index(id(weight))]


def slots(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """The optimizer's variables that can depend on the gradients."""
    inner = inner_optimizer(optimizer)
    return [v for v in inner.variables if "float" in v.dtype and v is not inner._learning_rate]


@contextlib.contextmanager
def learning_rate_from(optimizer: keras.Optimizer, function: Callable) -> Iterator[None]:
    """Inside, the rate is `function(the optimizer's own rate or schedule, its step counter)`."""
    inner = inner_optimizer(optimizer)
    attributes, name = vars(inner), "_get_current_learning_rate"
    attributes[name] = lambda: function(inner._learning_rate, inner._iterations.value)
    try:
        yield
    finally:
        attributes.pop(name, None)


class _Stateless(keras.Optimizer.__base__):
    """Undoes what ties TensorFlow's optimizers to `tf.Variable`."""

    assign = BaseOptimizer.assign
    assign_add = BaseOptimizer.assign_add
    assign_sub = BaseOptimizer.assign_sub
    stateless_apply = BaseOptimizer.stateless_apply
    _apply_weight_decay = BaseOptimizer._apply_weight_decay
    _backend_update_step = BaseOptimizer._backend_update_step

    def _var_key(self, variable: keras.Variable) -> Any:
        return self._keys[id(variable)]

    def _backend_maybe_overwrite_model_variables(self, weights: list[keras.Variable]) -> None:
        due = (self.iterations + 1) % self.ema_overwrite_frequency == 0
        for weight, average in zip(weights, self._model_variables_moving_average, strict=True):
            weight.assign(keras.ops.where(due, average, weight))


def stateless_twin(optimizer: keras.Optimizer) -> keras.Optimizer:
    """An optimizer with the same variables, whose `stateless_apply` works on any back end."""
    if keras.backend.backend() != "tensorflow":
        return optimizer
    twin: Any = object.__new__(type(type(optimizer).__name__, (type(optimizer), _Stateless), {}))
    keys = {
        id(optimizer._trainable_variables[i]): k
        for k, i in optimizer._trainable_variables_indices.items()
    }
    vars(twin).update(vars(optimizer), _keys=keys)
    if inner_optimizer(optimizer) is not optimizer:
        vars(twin)["inner_optimizer"] = stateless_twin(optimizer.inner_optimizer)
    return twin


def reduction_axes(batch_norm: keras.layers.BatchNormalization) -> tuple[int, ...]:
    return batch_norm._reduction_axes


def lambda_arguments(layer: keras.layers.Lambda) -> dict[str, Any]:
    public = {name: getattr(layer, name) for name in ("function", "mask", "arguments")}
    return {**public, "output_shape": layer._output_shape}


def build_for(model: keras.Model, batch: Any) -> None:
    """Create the variables of the model, its metrics and its optimizer, as `fit` would."""
    model._symbolic_build(data_batch=batch)


def call_model(model: keras.Model, x: Any, training: bool) -> Any:
    return model(x, training=training) if model._call_has_training_arg else model(x)


def compute_loss(model: keras.Model, *batch: Any, training: bool) -> Tensor:
    """`compute_loss(x, y, y_pred, sample_weight)`, whether or not it takes `training`."""
    return model._compute_loss(*batch, training=training)


def compiled_loss(model: keras.Model) -> Any:
    return model._compile_loss


def loss_objects(model: keras.Model) -> list[keras.Loss]:
    return [entry.loss for entry in model._compile_loss._flat_losses]


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    """The losses and metrics that `compile` was given, as it was given them."""
    loss, metrics = model._compile_loss, model._compile_metrics
    return {
        "loss": loss and loss._user_loss,
        "loss_weights": loss and loss._user_loss_weights,
        "metrics": metrics and metrics._user_metrics,
        "weighted_metrics": metrics and metrics._user_weighted_metrics,
    }


def compiled_metrics(model: keras.Model) -> Any:
    return model._compile_metrics


def resets_in_stock_code(model: keras.Model) -> bool:
    """Whether `reset_metrics` runs only Keras's own code, which does nothing but assign."""
    methods, pending = [model.reset_metrics], list(model.metrics)
    while pending:
        metric = pending.pop()
        methods.append(metric.reset_state)
        pending += [*metric._metrics, *getattr(metric, "metrics", ())]
    return all(str(getattr(method, "__module__", "")).startswith("keras.") for method in methods)


def loss_tracker(model: keras.Model) -> keras.metrics.Mean:
    """The mean behind the logged loss. Its count is the rows seen; `compile` makes a new one."""
    return model._loss_tracker


def wrapped_function(wrapper: Any) -> tuple[Callable | None, dict[str, Any]]:
    """The function and keyword arguments behind a loss or metric that wraps one."""
    function = wrapper.fn if hasattr(wrapper, "fn") else getattr(wrapper, "_fn", None)
    return function, getattr(wrapper, "_fn_kwargs", {})


def final_logs(model: keras.Model, last_step_logs: dict[str, Any]) -> dict[str, Any]:
    return model._get_metrics_result_or_logs(last_step_logs)


def logs_in_metric_order(model: keras.Model, logs: dict[str, Any]) -> Any:
    return model._flatten_metrics_in_order(logs)


def is_about_to_save(checkpoint: keras.callbacks.ModelCheckpoint, step: int) -> bool:
    return copy.copy(checkpoint)._should_save_on_batch(step)  # asking moves its count on


def take_restored_epoch(model: keras.Model) -> int | None:
    """The epoch that a stock `BackupAndRestore` has just restored, if any."""
    epoch, model._initial_epoch = model._initial_epoch, None
    return epoch
