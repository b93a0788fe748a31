"""A small encoder after Vaswani et al. (2017) that classifies a sequence of tokens."""

from typing import Any

import keras
from keras import layers

from kmgpu.workloads.catalog import VOCABULARY

_BLOCKS = 4
_WIDTH = 256
_HEADS = 4


@keras.saving.register_keras_serializable("kmgpu")
class PositionEmbedding(layers.Layer):
    """Adds a learned vector to each position."""

    def build(self, input_shape: tuple[int, ...]) -> None:
        self.positions = self.add_weight(shape=input_shape[1:], initializer="uniform")

    def call(self, x: Any) -> Any:
        return x + self.positions


def transformer(sample_shape: tuple[int, ...], classes: int) -> keras.Model:
    tokens = keras.Input(sample_shape, dtype="int32")
    x = PositionEmbedding()(layers.Embedding(VOCABULARY, _WIDTH)(tokens))
    for _ in range(_BLOCKS):
        x = _block(x)
    x = layers.GlobalAveragePooling1D("channels_last")(layers.LayerNormalization()(x))
    return keras.Model(tokens, layers.Dense(classes)(x), name="transformer")


def _block(x: Any) -> Any:
    normalised = layers.LayerNormalization()(x)
    attended = layers.MultiHeadAttention(_HEADS, _WIDTH // _HEADS)(normalised, normalised)
    x = layers.Add()([x, attended])
    hidden = layers.Dense(4 * _WIDTH, activation="gelu")(layers.LayerNormalization()(x))
    return layers.Add()([x, layers.Dense(_WIDTH)(hidden)])
