"""A backup belongs to one `fit`."""

import shutil
from pathlib import Path

import keras
import pytest

import kmgpu
from kmgpu.training.checkpoint import backup_folder
from kmgpu.training.checkpoint.fit_identity import FitIdentity
from kmgpu.training.data.sources import open_source
from tests.training.checkpoint.resuming import FILE, Crash, CrashAtStep, X, Y, build, fit
from tests.training.support import assert_close

pytestmark = [
    pytest.mark.keras,
    pytest.mark.filterwarnings("ignore:.*another call of fit"),
    pytest.mark.slow,
]


def as_in_a_new_process():
    backup_folder._logs.clear()


def fine_tuning(folder, *callbacks, keep=False, **second):
    model = build()
    first = fit(model, folder, *callbacks, keep=keep)
    model.optimizer.learning_rate = 0.005
    return [first.epoch, fit(model, folder, *callbacks, keep=keep, **second).epoch], [model]


def ensemble(folder, *callbacks):
    """Only their order tells its fits apart, since the weights are as if unseeded."""
    models = [build(start=0.1 + 0.01 * next(_runs)) for _ in range(2)]
    return [fit(model, folder, *callbacks).epoch for model in models], models


_runs = iter(range(100))


@pytest.mark.parametrize(
    ("options", "restart", "epochs"),
    [
        ({"initial_epoch": 3, "epochs": 6}, lambda: None, [[0, 1, 2], [4, 5]]),
        ({}, as_in_a_new_process, [[0, 1, 2], [1, 2]]),
        ({"keep": True}, as_in_a_new_process, [[], [1, 2]]),
    ],
    ids=["later epochs", "the same arguments", "kept backups"],
)
def test_training_and_then_fine_tuning_with_one_folder(options, restart, epochs, tmp_path):
    _, (expected,) = fine_tuning(tmp_path / "unbroken", **options)
    with pytest.raises(Crash):
        fine_tuning(tmp_path / "backup", CrashAtStep(18), **options)
    restart()
    trained, (model,) = fine_tuning(tmp_path / "backup", **options)
    assert trained == epochs
    assert_close(model.get_weights(), expected.get_weights(), 0)
    assert (tmp_path / "backup").exists() == ("keep" in options)


def test_each_model_of_an_ensemble_has_its_own_backup_through_two_crashes(tmp_path):
    for step in (21, 5):
        with pytest.raises(Crash):
            ensemble(tmp_path, CrashAtStep(step))
        as_in_a_new_process()
    with pytest.warns(UserWarning, match="belongs to another call of fit"):
        fit(build(), tmp_path, initial_epoch=7, epochs=7)
    as_in_a_new_process()
    assert ensemble(tmp_path)[0] == [[1, 2], [2]]


def test_a_script_may_skip_the_stage_that_it_has_finished(tmp_path):
    fit(build("relu"), tmp_path, epochs=1)
    with pytest.raises(Crash):
        fit(build(), tmp_path, CrashAtStep(5))
    as_in_a_new_process()
    assert fit(build(), tmp_path).epoch == [1, 2]


@pytest.mark.parametrize("changed_by_user", [False, True])
def test_a_model_that_its_callback_has_changed_still_resumes(changed_by_user, tmp_path):
    model = build()
    layer = next(it for it in model.layers if hasattr(it, "activation"))

    def set_activation(name):
        layer.activation = keras.activations.get(name)

    changing = keras.callbacks.LambdaCallback(on_train_begin=lambda _: set_activation("elu"))
    with pytest.raises(Crash):
        fit(model, tmp_path, changing, CrashAtStep(5))
    if changed_by_user:
        set_activation("relu")
        assert fit(model, tmp_path).epoch == [0, 1, 2]
        return
    with pytest.raises(Crash):
        fit(model, tmp_path, changing, CrashAtStep(5))
    as_in_a_new_process()
    assert fit(build(), tmp_path).epoch == [2]


def test_another_model_with_the_same_shapes_is_refused(tmp_path):
    with pytest.raises(Crash):
        fit(build(), tmp_path, CrashAtStep(5))
    before = (tmp_path / FILE).read_bytes()
    for other, difference in [
        (build("relu"), "activation is 'tanh' there and 'relu' here"),
        (build(rate=0.5), "learning_rate is 0.05"),
        (build(loss="mae"), "loss 0 is 'mse' there"),
    ]:
        with pytest.raises(ValueError, match=f"{FILE} is of another model.*{difference}"):
            fit(other, tmp_path)
    assert (tmp_path / FILE).read_bytes() == before
    with pytest.warns(UserWarning, match="start of epoch 2: the data or the batch size"):
        assert fit(build(rate=0.1), tmp_path, batch_size=16).epoch == [1, 2]


def test_names_and_seeds_do_not_tell_models_apart_but_wiring_and_functions_do():
    def identity(skip=0, function=lambda x: keras.ops.sin(x), seed=0):
        layers = [inputs := keras.Input((3,))]
        for layer in (keras.layers.Dropout(0.1, seed=seed), keras.layers.Lambda(function)):
            layers.append(layer(layers[-1]))
        model = keras.Model(inputs, keras.layers.Dense(1)(layers[-1] + layers[skip]))
        rate = keras.optimizers.schedules.CosineDecay(0.1, 10)
        model.compile(keras.optimizers.Adam(rate), keras.losses.Huber())
        return FitIdentity.of(model, open_source(X, Y, batch_size=8, steps=None), 1, 0, 1)

    saved = identity()
    assert identity(seed=1).conflict(saved) is None
    assert "wiring" in identity(skip=1).conflict(saved)
    assert "cos" in identity(function=lambda x: keras.ops.cos(x)).conflict(saved)


def test_a_subclass_neither_loads_nor_deletes_another_fits_backup(tmp_path):
    class Own(keras.callbacks.BackupAndRestore):
        pass

    def script(*callbacks):
        trainer, listed = kmgpu.Trainer(build(), 1), [Own(tmp_path), *callbacks]
        return [trainer.fit(X, Y, 8, 2, verbose=0, callbacks=listed).epoch for _ in range(2)]

    with pytest.raises(Crash):
        script(CrashAtStep(13))
    assert script() == [[0, 1], [1]]
    assert not tmp_path.exists()


def test_a_second_live_run_is_refused(tmp_path):
    def meanwhile(epoch, logs):
        if epoch == 1:
            before = (tmp_path / FILE).read_bytes()
            with pytest.raises(ValueError, match="Another run is using the backup_dir"):
                fit(build(), tmp_path)
            assert (tmp_path / FILE).read_bytes() == before

    second = keras.callbacks.LambdaCallback(on_epoch_begin=meanwhile)
    assert fit(build(), tmp_path, second).epoch == [0, 1, 2]


def test_an_unusable_folder_is_reported_before_the_first_step(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match=r"No backup can be written to .*file/backup"):
        fit(build(), tmp_path / "file/backup", CrashAtStep(0))


def test_a_backup_of_format_version_1(tmp_path):
    """kmgpu 0.1.0 wrote the file, in `fit(build(), folder, CrashAtStep(6))`."""
    expected, model = build(), build(start=9.0)
    fit(expected, tmp_path / "unbroken")
    shutil.copy(Path(__file__).with_name("backup_version_1.npz"), tmp_path / FILE)
    assert fit(model, tmp_path).epoch == [1, 2]
    assert_close(model.get_weights(), expected.get_weights())
    assert not tmp_path.exists()
