"""Every model and data set by name, so that a suite can be checked without importing Keras."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kmgpu.workloads.real import Splits, load_cifar10, load_fashion_mnist


@dataclass(frozen=True, kw_only=True)
class DatasetSpec:
    """A data set without `load` is synthetic: images, or token ids if it has a `vocabulary`."""

    sample_shape: tuple[int, ...]
    classes: int
    vocabulary: int | None = None
    load: Callable[[Path | None], Splits] | None = None


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """`builder` is `module:function` under `models`. The first of `datasets` is the default."""

    builder: str
    datasets: tuple[str, ...]
    # For a model that was designed for another size than its data set's.
    sample_shape: tuple[int, ...] | None = None


VOCABULARY = 8192

DATASETS = {
    "synthetic_cifar10": DatasetSpec(sample_shape=(32, 32, 3), classes=10),
    "synthetic_imagenet": DatasetSpec(sample_shape=(224, 224, 3), classes=1000),
    "cifar10": DatasetSpec(sample_shape=(32, 32, 3), classes=10, load=load_cifar10),
    "fashion_mnist": DatasetSpec(sample_shape=(28, 28, 1), classes=10, load=load_fashion_mnist),
    "synthetic_tokens": DatasetSpec(sample_shape=(128,), classes=10, vocabulary=VOCABULARY),
}

_SMALL_IMAGES = ("synthetic_cifar10", "cifar10", "fashion_mnist")

MODELS = {
    "cifar_cnn": ModelSpec(builder="cifar_cnn:cifar_cnn", datasets=_SMALL_IMAGES),
    "resnet56": ModelSpec(builder="cifar_resnet:resnet56", datasets=_SMALL_IMAGES),
    "resnet50": ModelSpec(builder="imagenet:resnet50", datasets=("synthetic_imagenet",)),
    "inception_v3": ModelSpec(
        builder="imagenet:inception_v3",
        datasets=("synthetic_imagenet",),
        sample_shape=(299, 299, 3),
    ),
    "transformer": ModelSpec(builder="transformer:transformer", datasets=("synthetic_tokens",)),
}
