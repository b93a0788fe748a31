"""The small training that a check repeats on one device and on several."""

import contextlib
from collections.abc import Mapping
from typing import Any
from unittest import mock

import keras
import numpy as np
from keras import layers

import kmgpu
from kmgpu import cluster
from kmgpu.bench.experiments.ranks.methods import (
    COLLECTIVES_IN_GRAPHS,
    CUSTOM_STEP,
    FUSED_STEPS,
    LSTM,
    SHARD_WEIGHTS,
    WITH_OWN_REFERENCE,
)
from kmgpu.cluster import gpus
from kmgpu.correctness.parts import regression
from kmgpu.correctness.steps import WassersteinGAN
from kmgpu.engines.devices import Simulated
from kmgpu.keras_compat.sharded_variables import storage_of
from kmgpu.tuning import Tuning, tuned

# Two steps an epoch. Neither 2 nor 3 divides the batch, so one rank's shard is padded.
_BATCH, _SAMPLES, _FEATURES = 35, 70, 48
# The ranks divide this batch, which cuDNN needs to run on shards. The last has 34 samples.
_LSTM_BATCH = 36
# Both large kernels are sharded, and neither 2 nor 3 divides an axis of the second.
_WIDTHS = 95, 65


def _model(method: str, seed: int) -> keras.Model:
    """Smooth, so that a rounding difference stays small."""
    keras.utils.set_random_seed(seed)
    if method == CUSTOM_STEP:
        return WassersteinGAN()
    if method == LSTM:
        both_ways = layers.Bidirectional(layers.LSTM(16, return_sequences=True))
        hidden = [layers.Reshape((6, -1)), both_ways, layers.LSTM(16)]
    else:
        hidden = [layers.Dense(_WIDTHS[0], use_bias=False), layers.BatchNormalization()]
        hidden.append(layers.Dense(_WIDTHS[1], activation="tanh"))
    model = keras.Sequential([keras.Input((_FEATURES,)), *hidden, layers.Dense(8)])
    model.compile(keras.optimizers.SGD(0.02, momentum=0.9), "mse")
    return model


def train(
    method: str, devices: int | Simulated | None, options: Mapping[str, Any]
) -> dict[str, np.ndarray]:
    """With no `devices`, by stock Keras. `options` are the Trainer's."""
    generator = np.random.default_rng(0)
    x, y = (generator.normal(size=(_SAMPLES, n)).astype("float32") for n in (_FEATURES, 8))
    before = _weights(_model(method, seed=0))
    # The Trainer must give every rank the chief's weights.
    model = _model(method, seed=cluster.worker_index())
    trainer = model if devices is None else kmgpu.Trainer(model, devices, **options)
    data = [regression(_SAMPLES)["x"]] if method == CUSTOM_STEP else [x, y]
    # The first epoch's steps are single, and XLA captures a loop's graph on its second call.
    epochs, steps_per_call = (5, 2) if method in (FUSED_STEPS, COLLECTIVES_IN_GRAPHS) else (2, 0)
    batch_size = _LSTM_BATCH if method == LSTM else _BATCH
    as_one_machine = mock.patch.object(gpus, "span_machines", return_value=False)
    with (
        tuned(Tuning(steps_per_call=steps_per_call)),
        as_one_machine if method == COLLECTIVES_IN_GRAPHS else contextlib.nullcontext(),
    ):
        trainer.fit(*data, batch_size=batch_size, epochs=epochs, shuffle=False, verbose=0)
    if "shard" in options and devices and not any(map(storage_of, model.optimizer.variables)):
        raise RuntimeError("nothing was sharded")
    parts = {"change": _weights(model) - before}
    is_common_reference = devices is None and method not in WITH_OWN_REFERENCE
    if method in ("all_reduce", SHARD_WEIGHTS) or is_common_reference:  # the others' are alike
        parts["predictions"] = trainer.predict(x, batch_size=_BATCH, verbose=0)
        parts["loss"] = np.asarray(trainer.evaluate(x, y, batch_size=_BATCH, verbose=0))
    return parts


def _weights(model: keras.Model) -> np.ndarray:
    return np.concatenate([np.ravel(v.numpy()) for v in model.trainable_weights]).astype("float64")
