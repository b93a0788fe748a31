"""ImageNet models from `keras.applications`, untrained."""

from collections.abc import Callable
from functools import partial

import keras


def _untrained(
    application: Callable[..., keras.Model], sample_shape: tuple[int, ...], classes: int
) -> keras.Model:
    return application(
        weights=None, input_shape=sample_shape, classes=classes, classifier_activation=None
    )


resnet50 = partial(_untrained, keras.applications.ResNet50)
inception_v3 = partial(_untrained, keras.applications.InceptionV3)
