"""Trains a CNN on Fashion-MNIST with kmgpu: on every GPU, or else on the CPU.

python examples/fashion_mnist.py
python examples/fashion_mnist.py --data-dir /usr/share/datasets/fashion-mnist
KERAS_BACKEND=jax python examples/fashion_mnist.py --cpu-devices 2 --rows 4000 --epochs 2
"""

import argparse
import math
from pathlib import Path

import keras
from keras import layers

import kmgpu
from kmgpu.workloads import DataError, load_fashion_mnist

BATCH_SIZE = 256


def build_model(steps: int) -> keras.Model:
    """An ordinary Keras model: nothing in it knows about devices."""
    model = keras.Sequential([keras.Input((28, 28, 1)), layers.Rescaling(1 / 255)])
    for filters in (32, 64):
        model.add(layers.Conv2D(filters, 3, padding="same", use_bias=False))
        # The default momentum, 0.99, leaves the statistics far behind after a short run.
        model.add(layers.BatchNormalization(momentum=0.8))
        model.add(layers.ReLU())
        model.add(layers.MaxPooling2D())
    model.add(layers.Flatten())
    model.add(layers.Dropout(0.25))
    model.add(layers.Dense(256, activation="relu"))
    model.add(layers.Dense(10, activation="softmax"))
    model.compile(
        keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(1e-3, steps)),
        "sparse_categorical_crossentropy",
        metrics=["accuracy"],
    )
    return model


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data-dir", type=Path, help="folder of idx files (default: download)")
    parser.add_argument("--epochs", type=count, default=12)
    parser.add_argument("--rows", type=count, help="use only so many training and test rows")
    parser.add_argument("--cpu-devices", type=count, help="train on so many logical CPU devices")
    arguments = parser.parse_args()

    devices = None
    if arguments.cpu_devices:
        kmgpu.init(cpu_devices=arguments.cpu_devices)  # Before any model exists.
        devices = [f"cpu:{index}" for index in range(arguments.cpu_devices)]
    try:
        train, test = load_fashion_mnist(arguments.data_dir)
    except DataError as error:
        parser.error(f"--data-dir: {error}")
    x, y, x_test, y_test = (array[: arguments.rows] for array in (*train, *test))

    keras.utils.set_random_seed(0)
    model = build_model(steps=arguments.epochs * math.ceil(len(x) / BATCH_SIZE))
    trainer = kmgpu.Trainer(model, devices=devices)
    trainer.fit(x, y, batch_size=BATCH_SIZE, epochs=arguments.epochs)
    _, accuracy = trainer.evaluate(x_test, y_test, batch_size=BATCH_SIZE)
    print(f"Test accuracy: {accuracy:.2%}")


if __name__ == "__main__":
    main()
