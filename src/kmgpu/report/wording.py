"""How names and numbers from a row are put into words. A name unknown here is shown as it is."""

import html
import re
from collections.abc import Iterable, Sequence

from kmgpu.results import Row

# In the order in which they are shown.
_IMPLEMENTATIONS = {
    "keras_fit": "Keras fit",
    "keras_fit_tuned": "Keras fit, tuned",
    "pytorch_eager": "PyTorch, eager",
    "pytorch_tuned": "PyTorch, tuned",
    "kmgpu": "kmgpu",
    "keras_no_feeding": "No feeding",
}
_BACKENDS = {"jax": "JAX", "tensorflow": "TensorFlow", "torch": "PyTorch", "pytorch": "PyTorch"}
_MODELS = {
    "cifar_cnn": "CIFAR CNN",
    "inception_v3": "InceptionV3",
    "resnet50": "ResNet-50",
    "resnet56": "ResNet-56",
    "transformer": "Transformer",
}
_DEVICE_NOUNS = {"gpu": "GPU", "cpu": "logical CPU device", "": "device"}


def implementation(name: str) -> str:
    return _IMPLEMENTATIONS.get(name, name)


def rank_of(implementation_name: str) -> int:
    order = [*_IMPLEMENTATIONS, implementation_name]
    return order.index(implementation_name)


def model(row: Row) -> str:
    return _MODELS.get(row.model, row.model)


def workload(*rows: Row) -> str:
    """The model of `rows`, and the batch and the precision if they share them."""
    batches = {f"batch {row.batch_per_device:,} per device" for row in rows}
    precisions = {row.precision.replace("_", " ") for row in rows}
    shared = (words.pop() for words in (batches, precisions) if len(words) == 1)
    return listed([model(rows[0]), *shared])


def hardware(rows: Sequence[Row]) -> str:
    """The devices and back ends of rows that ran on the same devices."""
    count, noun = rows[0].devices, _DEVICE_NOUNS[rows[0].device_kind]
    return listed([f"{count} {noun}{'s' * (count > 1)}", backends(rows)])


def backends(rows: Iterable[Row]) -> str:
    return listed((_BACKENDS.get(row.backend, row.backend) for row in rows), " and ")


def options(row: Row) -> list[str]:
    """What may differ between two rows of one implementation."""
    work = f"{row.data_format} {row.precision} batch_per_device={row.batch_per_device}"
    return [*row.settings.split(), *work.split()]


def failure(row: Row) -> str:
    return listed([row.status.replace("_", " "), row.detail], ": ")


def listed(parts: Iterable[str], separator: str = ", ") -> str:
    """Joins `parts`, without the empty and the repeated ones."""
    return separator.join(dict.fromkeys(filter(None, parts)))


def rate(samples_per_sec: float | None) -> str:
    if samples_per_sec is None:
        return ""
    return f"{samples_per_sec:,.0f}" if samples_per_sec >= 100 else f"{samples_per_sec:.3g}"


def seconds(value: float) -> str:
    return f"{value:,.1f}" if value >= 10 else f"{value:.2f}"


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"


def shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def as_text(text: str) -> str:
    """`text` with no meaning left in it for HTML, Markdown or Jinja."""
    return re.sub(r"[\\`*_{}\[\]|~$^\n]", lambda mark: f"&#{ord(mark[0])};", html.escape(text))
