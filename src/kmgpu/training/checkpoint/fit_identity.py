"""Identifies a call of `fit` in a way that stays the same when its script is run again."""

import contextlib
import secrets
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import keras

from kmgpu.keras_compat.models import all_layers
from kmgpu.keras_compat.optimizers import all_optimizers, inner_optimizer, step_counter
from kmgpu.training.checkpoint.state_digest import state_digest
from kmgpu.training.data.digests import batch_digest, digest
from kmgpu.training.data.protocol import Source

# These may differ between two runs of one script, or only set values that a backup replaces.
_IGNORED_WORDS = {"name", "seed", "initializer", "dtype", "id", "path", "dir", "code", "closure"}
_IGNORED_KEYS = {"module", "build_config", "compile_config", "vocabulary"}
_LONGEST_VALUE = 80


@dataclass(frozen=True)
class FitIdentity:
    """Backups store the fields under these names."""

    model: dict[str, str]  # the settings of its layers and loss, and its optimizers' classes
    optimizer: dict[str, str]
    # Scripts derive the optimizer's settings from these, so those are compared only if these match.
    optimizer_context: list
    initial_epoch: int
    epochs: int
    input_size: str
    data: str  # a digest of one batch
    state: str  # a digest of the variables at the start
    id: str = field(default_factory=lambda: secrets.token_hex(8))

    @classmethod
    def of(
        cls, model: keras.Model, source: Source, devices: int, initial_epoch: int, epochs: int
    ) -> "FitIdentity":
        """Every worker must call it."""
        state, optimizer = state_digest(model), inner_optimizer(model.optimizer)
        config = _config(optimizer)
        is_new = optimizer is None or not int(step_counter(optimizer).numpy())
        return cls(
            model=dict(model_settings(model)),
            optimizer=dict(_settings("the optimizer's", config)),
            optimizer_context=[
                source.identity,
                devices,
                epochs if isinstance(config.get("learning_rate"), dict) else None,
                None if is_new else state,
            ],
            initial_epoch=int(initial_epoch),
            epochs=int(epochs),
            input_size=source.identity,
            data=batch_digest(source.peek()),
            state=state,
        )

    def conflict(self, saved: "FitIdentity") -> str | None:
        """Why this fit cannot continue the saved one, if it cannot."""
        ours, theirs = self.model, saved.model
        if self.optimizer_context == saved.optimizer_context:
            ours, theirs = ours | self.optimizer, theirs | saved.optimizer
        for key, value in ours.items():
            # A setting that only one has comes from another version of Keras or of the layer.
            if theirs.get(key, value) != value:
                return f"{key} is {theirs[key]} there and {value} here"
        return None

    def matching_fields(self, other: "FitIdentity") -> set[str]:
        names = ("initial_epoch", "epochs", "input_size", "data", "state")
        same = {name for name in names if getattr(self, name) == getattr(other, name)}
        return same if self.conflict(other) else same | {"model"}

    def abridged(self) -> "FitIdentity":
        """A small copy for lists of many fits. It can be compared only with other such copies."""
        return replace(self, model={"digest": digest([repr(self.model)])})

    def equals(self, other: "FitIdentity") -> bool:
        return self.matching_fields(other) == self.matching_fields(self)


def model_settings(model: keras.Model) -> Iterator[tuple[str, str]]:
    """Names layers by position, since Keras numbers their names across the whole process."""
    layers = all_layers(model)
    yield "the number of layers", str(len(layers))
    for index, layer in enumerate(layers):
        yield f"the class of layer {index}", type(layer).__name__
        config = _config(layer)
        if isinstance(layer, keras.Model) and isinstance(config.get("layers"), list):
            config = {"wiring": _wiring(config["layers"])}
        elif isinstance(layer, keras.layers.Lambda):
            config["calls"] = getattr(getattr(layer.function, "__code__", None), "co_names", ())
        yield from _settings(f"layer {index}", config)
    for index, optimizer in enumerate(all_optimizers(model)):
        yield f"optimizer {index}", type(inner_optimizer(optimizer)).__name__
    for index, loss in enumerate(keras.tree.flatten(getattr(model, "loss", None))):
        yield from _settings(f"loss {index}", loss)


def _config(part: Any) -> dict[str, Any]:
    # A user's class needs no working `get_config` to be trained.
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        return dict(part.get_config())
    return {}


def _wiring(layers: list) -> list[list[int]]:
    """For each layer of a functional model, those that it reads."""
    entries = [layer for layer in layers if isinstance(layer, dict) and "inbound_nodes" in layer]
    places = {entry["name"]: index for index, entry in enumerate(entries)}
    return [
        [
            places.get(value, -1)
            for path, value in keras.tree.flatten_with_path(entry["inbound_nodes"])
            if path[-2:] == ("keras_history", 0)
        ]
        for entry in entries
    ]


def _settings(where: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, keras.losses.Loss):
        value = {"class_name": type(value).__name__, **_config(value)}
    if isinstance(value, dict):
        yield where, str(value.get("class_name", "a dict"))
        for key, inner in value.items():
            if key not in _IGNORED_KEYS and _IGNORED_WORDS.isdisjoint(str(key).split("_")):
                yield from _settings(where if key == "config" else f"{where} {key}", inner)
    elif all(isinstance(x, bool | int | float | str | None) for x in keras.tree.flatten(value)):
        text = repr(keras.tree.flatten(value) if keras.tree.is_nested(value) else value)
        has_dicts = isinstance(value, list | tuple) and any(isinstance(x, dict) for x in value)
        if not has_dicts:  # those are layers, which have settings of their own
            yield where, text if len(text) <= _LONGEST_VALUE else digest([text])
    elif callable(value):
        yield where, getattr(value, "__name__", type(value).__name__)
