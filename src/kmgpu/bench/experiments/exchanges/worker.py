"""The child process of the check. It trains every method of one back end, and the references."""

import functools
from dataclasses import asdict
from typing import Any

import keras

import kmgpu
from kmgpu.bench.experiments.exchanges.methods import METHODS
from kmgpu.bench.experiments.ranks.methods import INEXACT, WITH_OWN_REFERENCE, Trained, compare
from kmgpu.bench.experiments.ranks.training import train
from kmgpu.engines import create_engine
from kmgpu.engines.devices import Simulated


def check_devices(method: str, count: int, kind: str) -> dict[str, Any]:
    """The `RankCheck` of `method` on `count` devices of that kind."""
    _set_up(count, kind)
    exact = _on_one_device(method if method in WITH_OWN_REFERENCE else "all_reduce")
    expected = train(method, Simulated(count), METHODS[method]) if method in INEXACT else exact
    # One process has one model, which stands for all its replicas.
    replicas = [train(method, count, METHODS[method])] * count
    return asdict(compare(method, keras.backend.backend(), replicas, expected, exact))


@functools.cache
def _set_up(count: int, kind: str) -> None:
    if kind == "cpu":
        kmgpu.init(cpu_devices=count)
    # Raises if one is missing, so that no other devices can pass in their place.
    create_engine([f"{kind}:{index}" for index in range(count)])


@functools.cache
def _on_one_device(method: str) -> Trained:
    return train(method, None, {})
