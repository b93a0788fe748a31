"""Several steps in one call change nothing that a user can see."""

import contextlib
import itertools
import re
from types import SimpleNamespace
from unittest import mock

import keras
import pytest

import kmgpu
from kmgpu.correctness.parts import mlp, regression
from kmgpu.training.step import fusing
from kmgpu.tuning import Tuning, tuned
from tests.training.support import BACKEND, assert_close, first_batch, jax_only, seeded

pytestmark = [pytest.mark.keras, pytest.mark.slow]

DATA = regression(84)


@pytest.fixture
def calls(monkeypatch):
    """The steps in each call, when every step counts as short."""
    sizes, run = [], fusing.StepFuser.run
    if keras.backend.backend() == "jax":  # it fuses on GPUs alone
        monkeypatch.setattr("kmgpu.engines.jax.looping.on_gpus", lambda _: True)
    monkeypatch.setattr(fusing, "SHORT_STEP_SECONDS", 1e6)
    monkeypatch.setattr(fusing, "SLOW_LAUNCH_SECONDS", 1e6)
    monkeypatch.setattr(fusing, "REFRESH_SECONDS", 1e6)
    monkeypatch.setattr(fusing, "STEPS_BEFORE_FUSING", 2)
    monkeypatch.setattr(
        fusing.StepFuser, "run", lambda p, some: sizes.append(len(some)) or run(p, some)
    )
    return sizes


@pytest.mark.parametrize(("devices", "xla"), [(1, True), (3, BACKEND == "jax")])
def test_weights_and_every_steps_logs_are_those_of_single_steps(devices, xla, calls):
    def build():
        middle = [keras.layers.Dropout(0.2), keras.layers.BatchNormalization()]
        return mlp(*middle, optimizer="adam", metrics=["mae"], jit_compile=xla)

    def train():
        logs = []
        watcher = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *args: logs.append(args))
        watcher.kmgpu_passive = True
        trainer = kmgpu.Trainer(seeded(build), devices)
        trainer.fit(**DATA, batch_size=8, epochs=2, callbacks=[watcher], verbose=0)
        return logs, trainer.model.get_weights()

    fused = train()
    assert calls == [1] * 11 + [10, 1]
    with tuned(Tuning(fused_steps=False)):
        assert_close(fused, train(), 1e-6)
    assert calls[13:] == [1] * 22


@pytest.mark.parametrize("hook", ["on_train_batch_begin", "on_train_batch_end"])
def test_a_batch_hook_that_uses_the_model_keeps_steps_apart(hook, calls):
    model = mlp()
    callback = keras.callbacks.LambdaCallback(**{hook: lambda *_: model.get_weights()})
    kmgpu.Trainer(model, 1).fit(**DATA, batch_size=8, epochs=3, callbacks=[callback], verbose=0)
    assert calls == [1] * 33


def test_fused_steps_are_the_step_as_it_was_traced(calls):
    """As in Keras, a changed attribute has no effect until the next trace."""

    def train():
        model = seeded(lambda: mlp(keras.layers.LeakyReLU(0.1)))
        change = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: setattr(model.layers[2], "negative_slope", 0.9)
        )
        kmgpu.Trainer(model, 1).fit(**DATA, batch_size=7, epochs=2, callbacks=[change], verbose=0)
        return model.get_weights()

    fused = train()
    assert calls[-1] == 12
    with tuned(Tuning(fused_steps=False)):
        assert_close(fused, train(), 1e-6)


@jax_only
@pytest.mark.parametrize("options", [{}, {"compression": "int8"}])
def test_a_loop_on_several_devices_has_the_collectives_of_one_step(options):
    def collectives(compiled):
        return sorted(re.findall(r" (all-[a-z-]+|collective-[a-z]+)\(", compiled.as_text()))

    def train():
        trainer = kmgpu.Trainer(
            seeded(lambda: mlp(keras.layers.BatchNormalization())), 2, **options
        )
        trainer.fit(**DATA, batch_size=14, epochs=2, verbose=0)
        return trainer

    with tuned(Tuning(steps_per_call=3)):
        trainer = train()
    step = trainer._methods.step_cache.prepare("train", first_batch(DATA, 14)).fuser.compiled_step
    ((signature, loop),) = step._loops.items()
    assert collectives(loop._compiled[signature]) == collectives(step._single._compiled[signature])
    assert collectives(loop._compiled[signature])
    assert_close(trainer.model.get_weights(), train().model.get_weights(), 1e-6)


@jax_only
def test_a_step_goes_on_unfused_if_a_constant_of_its_trace_has_been_donated():
    teacher = mlp()

    def trained(tuning):
        student = seeded(lambda: mlp(loss=lambda y, p: (p - y - teacher.weights[-1]) ** 2))
        with tuned(tuning):
            trainer = kmgpu.Trainer(student, 1)
            trainer.fit(**DATA, batch_size=14, verbose=0)
            weights = teacher.get_weights()
            teacher.fit(**DATA, batch_size=84, verbose=0)
            trainer.fit(**DATA, batch_size=14, verbose=0)
        teacher.set_weights(weights)
        return student.get_weights()

    assert_close(trained(Tuning(steps_per_call=3)), trained(Tuning()), 1e-6)


@jax_only
@pytest.mark.parametrize("across_machines", [False, True])
def test_a_loop_on_gpus_is_compiled_for_where_its_workers_are(across_machines, monkeypatch):
    from kmgpu.engines.jax import looping

    monkeypatch.setattr(looping, "on_gpus", lambda _: True)
    monkeypatch.setattr(looping.gpus, "span_machines", lambda: across_machines)
    monkeypatch.setattr(looping, "compiling_loops", spy := mock.Mock(wraps=looping.compiling_loops))
    with tuned(Tuning(steps_per_call=3, gpu_kernels=False)):
        kmgpu.Trainer(mlp(), 2).fit(**DATA, batch_size=14, epochs=2, verbose=0)
    spy.assert_called_once_with(False, True, across_machines)


@jax_only
def test_several_devices_start_no_loop_that_may_not_fit(monkeypatch):
    monkeypatch.setattr("kmgpu.engines.jax.looping.free_bytes", lambda _: 0)
    with tuned(Tuning(steps_per_call=3)):
        trainer = kmgpu.Trainer(mlp(), 2)
        trainer.fit(**DATA, batch_size=14, epochs=3, verbose=0)
    step = trainer._methods.step_cache.prepare("train", first_batch(DATA, 14)).fuser.compiled_step
    assert not step._loops
    assert trainer.model.optimizer.iterations.numpy() == 18


@pytest.mark.parametrize(
    ("graphs", "seconds", "steps"),
    [(True, 0.001, 32), (True, 0.009, 8), (True, 0.03, 1), (False, 0.007, 4), (False, 0.009, 1)],
)
def test_steps_that_may_only_be_slow_to_launch_share_a_call_too(
    graphs, seconds, steps, monkeypatch
):
    class CompiledStep:
        launches_graphs = graphs
        __call__ = run_several = lambda self, batches: batches

    clock = SimpleNamespace(perf_counter=itertools.count(step=seconds).__next__)
    monkeypatch.setattr(fusing, "time", clock)
    fuser, chunk = (
        fusing.StepFuser(CompiledStep(), contextlib.nullcontext),
        [SimpleNamespace(signature=0, batch_size=1)] * 64,
    )
    sizes = [len(fuser.run(some)) for some in fuser.calls([chunk[:], chunk[:]], fuse=True)]
    assert sizes == [1] * 64 + [steps] * (64 // steps)


@jax_only
def test_a_loop_that_does_not_fit_in_memory_gives_way_to_single_steps(calls, monkeypatch):
    from kmgpu.engines.jax import compilation

    def train():
        trainer = kmgpu.Trainer(seeded(mlp), 1)
        history = trainer.fit(**DATA, batch_size=8, epochs=3, verbose=0).history
        return history, trainer.model.get_weights()

    def too_large(lowered, graphs):
        step = compile_step(lowered, graphs)

        def run(values, data):
            result = step(values, data)  # which consumes the weights
            if isinstance(data, list):
                tries.append(len(data))
                raise ValueError("RESOURCE_EXHAUSTED")
            return result

        run.memory_analysis = step.memory_analysis
        return run

    expected, tries, compile_step = train(), [], compilation.compile_step
    monkeypatch.setattr(compilation, "compile_step", too_large)
    assert_close(train(), expected, 1e-6)
    assert tries == [10]
