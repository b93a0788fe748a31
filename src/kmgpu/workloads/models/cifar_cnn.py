"""The small CNN of Keras's CIFAR-10 example."""

import keras
from keras import layers


def cifar_cnn(sample_shape: tuple[int, ...], classes: int) -> keras.Model:
    x = images = keras.Input(sample_shape)
    for filters in (32, 64):
        x = layers.Conv2D(filters, 3, padding="same", activation="relu")(x)
        x = layers.Conv2D(filters, 3, activation="relu")(x)
        x = layers.MaxPooling2D()(x)
        x = layers.Dropout(0.25)(x)
    x = layers.Flatten()(x)
    x = layers.Dense(512, activation="relu")(x)
    x = layers.Dropout(0.5)(x)
    return keras.Model(images, layers.Dense(classes)(x), name="cifar_cnn")
