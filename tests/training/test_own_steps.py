"""Models with a `train_step`, `test_step` or `predict_step` of their own."""

import keras
import pytest

import kmgpu
from kmgpu.correctness.parts import mlp, regression
from kmgpu.correctness.steps import OwnStep
from tests.training.support import BACKEND, assert_close, assert_exact

pytestmark = pytest.mark.keras


def test_a_train_step_is_refused_by_name_on_several_devices():
    model = mlp(kind=OwnStep)
    before = model.get_weights()
    with pytest.raises(ValueError, match=r"OwnStep\.train_step.*compute_loss.*devices=1"):
        kmgpu.Trainer(model, 2).fit(**regression(), verbose=0)
    assert_close(model.get_weights(), before, tolerance=0)


def test_a_train_step_is_exact_on_one_device():
    assert_exact(lambda: mlp(kind=OwnStep), regression(16), devices=1)


class Centring(keras.Model):
    """Both of its steps depend on the whole batch."""

    def test_step(self, *arguments):
        *state, (x, y) = arguments
        return super().test_step(*state, (x - keras.ops.mean(x), y))

    def predict_step(self, *arguments):
        result = super().predict_step(*arguments)
        outputs = result[0] if BACKEND == "jax" else result
        outputs = outputs - keras.ops.mean(outputs)
        return (outputs, result[1]) if BACKEND == "jax" else outputs


def test_the_other_steps_run_on_one_device_while_training_is_split():
    x, y = regression(16).values()
    with pytest.warns(UserWarning, match=r"Centring\.test_step.*one device"):
        plain, trainer = assert_exact(
            lambda: mlp(kind=Centring), regression(16), validation_data=(x, y)
        )
    with pytest.warns(UserWarning, match=r"Centring\.predict_step.*one device"):
        assert_close(trainer.predict(x, 8, verbose=0), plain.predict(x, 8, verbose=0))
