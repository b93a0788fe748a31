"""A task with no preprocessor is fed from its arrays, with the batches of KerasHub's pipeline."""

import functools
from unittest import mock

import keras
import numpy as np
import pytest

import kmgpu
from kmgpu.training.data import worker_sources
from kmgpu.training.data.hub_arrays import HubArraySource
from kmgpu.training.data.sources import open_source
from kmgpu.training.data.streams import StreamSource
from tests.hub.support import LABELS, assert_same_as_plain, images, keras_hub
from tests.training.support import assert_close, seeded

pytestmark = [pytest.mark.keras, pytest.mark.keras_3_15]

X = images(len(LABELS), size=8) / 255


def classifier(kind=keras_hub.models.ImageClassifier, preprocessor=None):
    backbone = keras_hub.models.VGGBackbone([1], [4], image_shape=(8, 8, 3))
    model = kind(backbone, num_classes=2, preprocessor=preprocessor)
    model.compile(keras.optimizers.SGD(0.1))
    return model


def handed_to_keras(model, x=X, y=LABELS, **arguments):
    """The pipeline and the steps with which KerasHub calls Keras's `fit`."""
    with mock.patch.object(keras.Model, "fit") as fit:
        model.fit(x, y, **{"batch_size": 4, "epochs": 2} | arguments)
    return fit.call_args.kwargs["x"], fit.call_args.kwargs["steps_per_epoch"]


def test_a_task_trains_validates_and_predicts_from_its_arrays(monkeypatch):
    opened = []

    def noting(*data, **options):
        opened.append(open_source(*data, **options))
        return opened[-1]

    def use(model):
        weights = np.linspace(0.5, 2, len(X))
        # It does not shuffle, whatever it is told, and the last batch is short.
        options = {"batch_size": 4, "epochs": 2, "shuffle": True, "verbose": 0}
        history = model.fit(X, LABELS, sample_weight=weights, validation_split=0.25, **options)
        return history.history, model.predict(X, batch_size=4, verbose=0)

    monkeypatch.setattr(worker_sources, "open_source", noting)
    assert_same_as_plain(seeded(classifier), use)
    assert [type(source) for source in opened] == [HubArraySource] * 3


def test_the_batches_are_those_of_the_pipeline():
    x = {"halves": X.astype("float16"), "pair": (X, images(len(X), size=2))}
    y = {"first": LABELS, "second": LABELS > 0}
    pipeline, steps = handed_to_keras(classifier(), x, y, sample_weight=np.arange(len(X)))
    source, found = open_source(pipeline, steps=steps, shuffle=True), []
    assert isinstance(source, HubArraySource)
    for epoch in range(2):
        with source.epoch(epoch) as batches:
            found += [batch.to_numpy() for batch in batches]
    expected = list(pipeline)
    keras.tree.assert_same_structure(found, expected)
    for ours, theirs in zip(*map(keras.tree.flatten, (found, expected)), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


class Doubling(keras_hub.models.ImageClassifier):
    @functools.wraps(keras_hub.models.Task.preprocess_samples)
    def preprocess_samples(self, x, y=None, sample_weight=None):
        return 2 * x, y


@pytest.mark.parametrize(
    ("built", "arguments"),
    [
        ({"preprocessor": keras.layers.Rescaling(2.0)}, {}),
        ({"kind": Doubling}, {}),
        ({}, {"class_weight": {0: 1.0, 1: 2.0}}),
        ({}, {"steps_per_epoch": 3}),
        ({}, {"x": X.astype(">f4")}),
    ],
    ids=["preprocessor", "override", "class weights", "part of a pass", "big-endian"],
)
def test_a_pipeline_that_does_more_is_read_as_it_is(built, arguments):
    pipeline, steps = handed_to_keras(classifier(**built), **arguments)
    assert isinstance(open_source(pipeline, steps=steps), StreamSource)


def test_a_workers_shard_keeps_its_own_batch_size():
    pipeline, steps = handed_to_keras(classifier())
    assert isinstance(open_source(pipeline, steps=steps, is_shard=True), StreamSource)


def fit_with_late_preprocessor(hook, when, x, y, **options):
    """Returns the model, its history, and the samples that the preprocessor was given."""
    model, seen = seeded(classifier), []

    def doubling(samples):
        seen.extend(samples)
        return 2 * samples

    def set_preprocessor(index, logs):
        if index == when:
            model.preprocessor = doubling

    setter = keras.callbacks.LambdaCallback(**{hook: set_preprocessor})
    history = kmgpu.Trainer(model, 2).fit(x, y, callbacks=[setter], verbose=0, **options)
    return model, history.history, np.array(seen)


def test_a_preprocessor_that_a_callback_sets_applies_to_the_next_epochs_and_their_validation():
    options = {"batch_size": 4, "validation_data": (X, LABELS)}
    model, found, _ = fit_with_late_preprocessor("on_epoch_end", 0, X, LABELS, epochs=3, **options)
    expected = seeded(classifier)
    expected.fit(X, LABELS, batch_size=4, verbose=0)
    expected.preprocessor = keras.layers.Rescaling(2.0)
    later = expected.fit(X, LABELS, epochs=2, verbose=0, **options).history
    assert_close(model.get_weights(), expected.get_weights(), 5e-6)
    np.testing.assert_allclose(found["val_loss"][1:], later["val_loss"], rtol=1e-4)


def test_a_preprocessor_that_a_callback_sets_within_an_epoch_applies_to_the_rest_of_it():
    x, y = images(1200, size=8) / 255, np.arange(1200) % 2
    model, _, seen = fit_with_late_preprocessor("on_train_batch_end", 3, x, y, batch_size=2)
    # As in KerasHub, the batches that were already read ahead stay as they are.
    before = len(x) - len(seen)
    assert 8 <= before < len(x) / 2
    np.testing.assert_array_equal(seen, x[before:])
    expected = seeded(classifier)
    expected.fit(np.concatenate([x[:before], 2 * seen]), y, batch_size=2, verbose=0)
    assert_close(model.get_weights(), expected.get_weights(), 5e-6)
