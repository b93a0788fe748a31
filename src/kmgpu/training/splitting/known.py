"""What kmgpu knows of Keras's own layers, losses and metrics. Anything else must be checked."""

from typing import Any

import keras
from keras import layers

from kmgpu.keras_hooks import all_layers, wrapped_function
from kmgpu.training.splitting.rows import is_tensor

_RUN_USER_CODE = (
    layers.Lambda,
    layers.TFSMLayer,
    layers.JaxLayer,
    layers.FlaxLayer,
    layers.TorchModuleWrapper,
)
_MIX_ROWS = (layers.MixUp, layers.CutMix, layers.Mosaic)
# The other image layers are checked: some draw in a loop over the rows.
_IMAGE_LAYERS_BY_ROWS = (
    layers.CenterCrop,
    layers.RandomBrightness,
    layers.RandomContrast,
    layers.RandomCrop,
    layers.RandomFlip,
    layers.RandomRotation,
    layers.RandomTranslation,
    layers.RandomZoom,
    layers.Resizing,
)
_ELEMENTWISE_OPERATIONS = {"Add", "Subtract", "Multiply", "Divide", "TrueDivide", "Cast", "Relu"}
# The hinge losses look at all labels to see whether they are 0/1 or -1/1.
_FUNCTIONS_OF_THE_WHOLE_BATCH = {"circle", "dice", "hinge", "squared_hinge", "tversky"}


def is_stock(thing: Any) -> bool:
    """Whether a function, or an object's class, is Keras's own."""
    return str(getattr(thing, "__module__", "")).startswith("keras.")


def overrides(model: keras.Model, method: str) -> bool:
    return not is_stock(getattr(model, method))


def has_unknown_code(layer: keras.Layer) -> bool:
    """Whether the layer's own code, not counting the layers it calls, could mix rows."""
    if not is_stock(layer) or not is_stock(layer.call) or isinstance(layer, _RUN_USER_CODE):
        return True
    if isinstance(layer, keras.Function):  # a Functional model can hold bare operations
        return any(
            not isinstance(operation, keras.Layer)
            and not (is_stock(operation) and type(operation).__name__ in _ELEMENTWISE_OPERATIONS)
            for operation in layer.operations
        )
    if isinstance(layer, layers.RNN | layers.TimeDistributed):  # they hide their layers' calls
        return any(map(has_unknown_code, all_layers(layer)[1:]))
    activations = (getattr(layer, name, None) for name in ("activation", "recurrent_activation"))
    return any(callable(function) and not is_stock(function) for function in activations)


def may_act_along_rows(layer: keras.Layer, inputs: list[Any]) -> bool:
    """Whether a stock layer was set up, or called, so that it might work across the first axis."""
    ranks = [len(tensor.shape) for tensor in inputs if is_tensor(tensor)]
    if not ranks or isinstance(layer, keras.Model | layers.Embedding):
        return False
    rank = ranks[0]
    if rank < 2:  # Keras takes such an input for a single sample, and likewise one image
        return True
    if ".image_preprocessing." in type(layer).__module__:
        return rank < 4 or not isinstance(layer, _IMAGE_LAYERS_BY_ROWS)
    names = ("axis", "axes", "attention_axes")
    axes = keras.tree.flatten([getattr(layer, name, None) for name in names])
    if any(isinstance(axis, int) and axis % rank == 0 for axis in axes):
        return True
    return isinstance(layer, layers.EinsumDense) and not _keeps_first_axis(layer.equation)


def _keeps_first_axis(equation: str) -> bool:
    operands, output = equation.split("->")
    inputs, kernel = operands.split(",")
    return inputs[0] == output[0] and (inputs[0] == "." or inputs[0] not in kernel)


def needs_whole_batch(layer: keras.Layer) -> bool:
    if isinstance(layer, layers.TextVectorization):  # may pad to the batch's longest text
        config = layer.get_config()
        return config["output_mode"] == "int" and config["output_sequence_length"] is None
    if isinstance(layer, layers.MelSpectrogram):  # clips relative to the batch's loudest value
        return layer.power_to_db
    return isinstance(layer, _MIX_ROWS)


def batch_independent_state(model: keras.Model) -> set[int]:
    """The ids of variables that stock layers write the same on every replica."""
    variables = []
    for layer in all_layers(model):
        if type(layer) is layers.SpectralNormalization and layer.built:
            variables += [layer.vector_u, layer.kernel]
        elif isinstance(layer, layers.BatchNormalization) and is_stock(layer.call):
            variables += layer.non_trainable_weights
    return set(map(id, variables))


def adds_up_over_rows(loss_or_metric: Any) -> bool:
    """Whether each row's part in a loss or metric depends on that row alone."""
    if not is_stock(loss_or_metric):
        return False
    function, arguments = wrapped_function(loss_or_metric)
    if function is None:  # counts and sums, such as AUC and MeanIoU
        axis = getattr(loss_or_metric, "axis", -1)
        return isinstance(loss_or_metric, keras.Metric) and axis != 0
    name = getattr(function, "__name__", None)  # a Loss object as a metric has none
    return (
        name is not None
        and is_stock(function)
        and name not in _FUNCTIONS_OF_THE_WHOLE_BATCH
        and arguments.get("axis", -1) in (-1, 1, 2, 3, 4)
    )
