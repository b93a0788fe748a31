"""The way from host arrays to the devices."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import keras
import numpy as np
import pytest

import kmgpu
from kmgpu.correctness.parts import mlp, regression
from kmgpu.training.data.arrays import ArraySource
from kmgpu.training.data.batches import LazySamples
from kmgpu.training.data.prefetcher import Prefetcher
from kmgpu.training.data.protocol import InputOptions
from kmgpu.training.data.streams import StreamSource
from kmgpu.training.data.turns import Turn
from kmgpu.tuning import Tuning, tuned
from tests.training.support import assert_close, jax_only, seeded

pytestmark = pytest.mark.keras

DATA = regression(42)


def trained(devices, prepare=lambda trainer: None):
    trainer = kmgpu.Trainer(seeded(mlp), devices)
    prepare(trainer)
    trainer.fit(**DATA, batch_size=8, epochs=2, verbose=0)
    return trainer.model.get_weights()


@pytest.fixture(scope="module")
def expected():
    return trained(1)


def test_the_techniques_change_no_result(expected):
    plain = Tuning(steps_in_flight=0, feeder_threads=0, parcel_bytes=0, across_epochs=False)
    with tuned(plain):
        assert_close(trained(1), expected, 0)


@jax_only
@pytest.mark.parametrize("devices", [1, 3])
def test_the_transfer_for_gpus_with_its_reused_buffers(devices, expected, monkeypatch):
    import jax

    from kmgpu.engines.jax.transfer import Transfer

    def put_as_a_gpu_does(arrays, *args, put=jax.device_put, **options):
        copies = jax.tree.map(lambda a: a.copy() if isinstance(a, np.ndarray) else a, arrays)
        return put(copies, *args, **options)

    def use_gpu_transfer(trainer):
        engine = trainer._methods.engine
        engine._transfer = Transfer(engine._transfer._sharded, False, engine._spare_buffers)

    monkeypatch.setattr(jax, "device_put", put_as_a_gpu_does)
    with tuned(Tuning(parcel_bytes=2 * 8 * 5 * 4)):  # two batches
        assert_close(trained(devices, use_gpu_transfer), expected)


def test_the_next_batch_reaches_the_devices_while_a_step_is_unfinished(monkeypatch):
    placed, arrived = [], threading.Event()

    def place(*arguments, place=Turn.place):
        placed.append(place(*arguments))
        if len(placed) == 3:
            arrived.set()
        return placed[-1]

    def batches():
        for _ in range(20):
            yield DATA["x"][:8], DATA["y"][:8]

    ahead = []

    def during_the_first_step(batch, logs):
        if batch == 0:
            ahead.append((arrived.wait(60), len(placed)))

    monkeypatch.setattr(Turn, "place", place)
    watch = keras.callbacks.LambdaCallback(
        on_train_batch_end=during_the_first_step,
    )
    kmgpu.Trainer(mlp(), 1).fit(batches(), callbacks=[watch], verbose=0)
    assert ahead in ([(True, 3)], [(True, 4)])  # ahead, but not without bound


@pytest.mark.parametrize("last_epoch", [None, 0])
def test_gpus_get_the_same_chunks_whether_or_not_the_epoch_could_be_loaded_early(last_epoch):
    def place(data):
        return list(data.copy())

    engine = SimpleNamespace(devices=["gpu:0", "gpu:1"], local_replicas=range(2), place=place)
    samples = np.arange(2 * 43 + 1, dtype="float32")
    source = ArraySource(samples, None, None, InputOptions(batch_size=2))
    with (
        tuned(Tuning(parcel_bytes=16 * 4)),  # one device's share of 16 batches
        Prefetcher(source, engine, last_epoch) as prefetcher,
        prefetcher.epoch(0) as epoch,
    ):
        chunks = list(epoch)
    assert list(map(len, chunks)) == [16, 16, 11, 1]
    found = [batch.data[: batch.batch_size] for chunk in chunks for batch in chunk]
    np.testing.assert_array_equal(np.concatenate(found), samples)


def test_a_streams_batches_travel_to_gpus_together_although_it_has_one_buffer(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 4)
    two_in_transfer, x, y = threading.Barrier(2, timeout=60), np.zeros((2, 3)), np.zeros(2)

    def batches():
        for step in range(8):
            x[:], y[:] = step, -step
            yield x, y

    def place(data):
        first = data[0].copy()
        time.sleep(0.01)  # for the generator to overwrite `y`, if it is allowed to
        second = data[1].copy()
        two_in_transfer.wait()
        return [(first.mean(), second.mean())]

    engine = SimpleNamespace(devices=["gpu:0"], local_replicas=range(1), place=place)
    with (
        Prefetcher(StreamSource(batches(), InputOptions()), engine) as prefetcher,
        prefetcher.epoch(0) as chunks,
    ):
        assert [batch.data for (batch,) in chunks] == [(step, -step) for step in range(8)]


def test_a_stream_that_is_left_early_is_read_no_further(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 4)
    reading, leaving, read = threading.Event(), threading.Event(), []

    def batches():
        for step in range(9):
            read.append(step)
            if step == 2:  # Keras has read two when it opened the stream
                reading.set()
                assert leaving.wait(60)
            yield (np.zeros(2),)

    def shutdown(self, *arguments, shutdown=ThreadPoolExecutor.shutdown, **options):
        leaving.set()
        shutdown(self, *arguments, **options)

    monkeypatch.setattr(ThreadPoolExecutor, "shutdown", shutdown)
    engine = SimpleNamespace(devices=["gpu:0"], place=lambda data: list(data[0].copy()))
    with (
        Prefetcher(StreamSource(batches(), InputOptions()), engine) as prefetcher,
        prefetcher.epoch(0) as chunks,
    ):
        next(chunks), next(chunks)
        assert reading.wait(60)
    assert read == [0, 1, 2]


def test_padding_counts_towards_what_is_prefetched():
    engine = SimpleNamespace(devices=[f"gpu:{index}" for index in range(8)])
    samples = np.broadcast_to(np.float32(0), (100, 3 * 2**20))
    prefetcher = Prefetcher(ArraySource(samples, None, None, InputOptions(batch_size=1)), engine)
    assert prefetcher._batches_per_chunk == 64 // 12  # each GPU gets the one sample


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_large_copy_is_shared_among_threads(dtype, monkeypatch):
    monkeypatch.setattr("kmgpu.training.data.batches.BYTES_PER_THREAD", 64)
    monkeypatch.setattr("os.cpu_count", lambda: 4)
    array, indices = DATA["x"].astype(dtype), np.random.default_rng(0).integers(0, 42, (3, 7))
    samples = LazySamples(array, indices, np.dtype("float32"))
    out = np.zeros(samples.shape, "float32")
    assert samples.copy(out) is out
    np.testing.assert_array_equal(out, DATA["x"][indices])
    np.testing.assert_array_equal(samples.copy(), out)


def three_epochs(samples, between, copied=None):
    """The samples of each epoch, in chunks of two batches. `between` runs where callbacks do."""
    copied = [] if copied is None else copied

    def place(data):
        copied.append(data.indices)
        return list(data.copy())

    engine = SimpleNamespace(devices=["gpu:0"], local_replicas=range(1), place=place)
    source, epochs = ArraySource(samples, None, None, InputOptions(batch_size=2)), []
    with (
        tuned(Tuning(parcel_bytes=source.peek().nbytes * 2)),
        Prefetcher(source, engine, last_epoch=2, data_may_change=True) as prefetcher,
    ):
        for epoch in range(3):
            if epoch:
                between(epoch, lambda: wait(prefetcher._read_ahead._pending))
            with prefetcher.epoch(epoch) as chunks:
                epochs.append(np.concatenate([batch.data for chunk in chunks for batch in chunk]))
    return epochs


def test_the_next_epoch_is_loaded_once_and_before_callbacks_that_leave_it_alone():
    samples, copied, before = np.arange(11 * 3.0).reshape(11, 3), [], []

    def between(epoch, wait_for_the_prefetcher):
        wait_for_the_prefetcher()
        before.append(len(copied))

    np.testing.assert_array_equal(three_epochs(samples, between, copied), [samples] * 3)
    assert before[0] > 4  # an epoch has four chunks
    assert sum(indices.size for indices in copied) == 3 * len(samples)


@pytest.mark.parametrize("dtype", ["float32", "float64", "bool", "object"])
@pytest.mark.parametrize("changed", [0, 7, 10])
def test_one_value_that_a_callback_changes_reaches_the_next_epoch(changed, dtype, monkeypatch):
    monkeypatch.setattr("kmgpu.training.data.early_chunks.PIECE_BYTES", 1)
    samples = np.ones((11, 3), dtype)
    expected = [samples.copy()]

    def between(epoch, wait_for_the_prefetcher):
        wait_for_the_prefetcher()
        samples[changed, epoch] = 0
        expected.append(samples.copy())

    np.testing.assert_array_equal(three_epochs(samples, between), expected)


def test_a_change_that_a_callback_takes_back_is_never_trained_on(monkeypatch):
    samples, changed, copy = np.ones((4, 3), "float32"), threading.Event(), LazySamples._copy

    def held_up(self, out):
        if self.on_copy:  # of an epoch that has not begun
            assert changed.wait(60)
        return copy(self, out)

    def between(epoch, wait_for_the_prefetcher):
        samples[:] = 0
        changed.set()
        wait_for_the_prefetcher()
        samples[:] = 1

    monkeypatch.setattr(LazySamples, "_copy", held_up)
    np.testing.assert_array_equal(three_epochs(samples, between), np.ones((3, 4, 3)))


@pytest.mark.parametrize("view", [lambda array: array, np.asarray, lambda array: array[1:]])
def test_a_memory_map_is_not_read_while_a_callback_may_be_writing_its_file(view, tmp_path):
    np.save(tmp_path / "x.npy", np.ones((9, 3)))
    samples, copied = view(np.load(tmp_path / "x.npy", mmap_mode="r")), []

    def between(epoch, wait_for_the_prefetcher):
        wait_for_the_prefetcher()
        assert sum(indices.size for indices in copied) == epoch * len(samples)
        np.save(tmp_path / "x.npy", np.full((9, 3), epoch + 1.0))

    epochs = three_epochs(samples, between, copied)
    assert [set(epoch.ravel()) for epoch in epochs] == [{1}, {2}, {3}]


@pytest.mark.parametrize("last_step", [1, 5])
def test_the_epoch_after_one_that_a_callback_cut_short_is_whole(last_step):
    class CutsTheFirstEpoch(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs):
            self.epoch = epoch

        def on_train_batch_end(self, batch, logs):
            self.model.stop_training = (self.epoch, batch) == (0, last_step)

        def on_epoch_end(self, epoch, logs):
            self.model.stop_training = False

    options = {"batch_size": 8, "shuffle": False, "verbose": 0}
    plain, trainer = seeded(mlp), kmgpu.Trainer(seeded(mlp), 2)
    plain.fit(**{name: array[: 8 * (last_step + 1)] for name, array in DATA.items()}, **options)
    plain.fit(**DATA, epochs=2, **options)
    trainer.fit(**DATA, epochs=3, callbacks=[CutsTheFirstEpoch()], **options)
    assert_close(trainer.model.get_weights(), plain.get_weights())
