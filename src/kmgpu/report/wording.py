"""Formats names and numbers for display. A name that is not listed here is shown as it is."""

import html
import re
from collections.abc import Callable, Iterable, Sequence

from kmgpu.results import Row, grouped

# In the order in which they are shown.
_IMPLEMENTATIONS = {
    "keras_fit": "Keras fit",
    "keras_fit_tuned": "Keras fit, tuned",
    "keras_fit_tf_data": "Keras fit, tf.data",
    "keras_fit_grain": "Keras fit, Grain",
    "keras_fit_uint8": "Keras fit, uint8",
    "kuza55": "kuza55",
    "avolkov1": "avolkov1",
    "multi_gpu_model": "multi_gpu_model",
    "gradient_averaging": "Gradient averaging",
    "tf_cnn_benchmarks": "tf_cnn_benchmarks",
    "horovod": "Horovod",
    "tensorpack": "tensorpack",
    "pytorch_ddp": "PyTorch DDP",
    "pytorch_fsdp2": "PyTorch FSDP2",
    "pytorch_eager": "PyTorch, eager",
    "pytorch_tuned": "PyTorch, tuned",
    "kmgpu": "kmgpu",
    "keras_no_feeding": "No feeding",
}
_BACKENDS = {"jax": "JAX", "tensorflow": "TensorFlow", "torch": "PyTorch", "pytorch": "PyTorch"}
_MODELS = {
    "alexnet": "AlexNet",
    "bert_base": "BERT-base",
    "bert_large": "BERT-large",
    "cifar_alexnet": "CIFAR AlexNet",
    "cifar_cnn": "CIFAR CNN",
    "cifar_lstm": "CIFAR LSTM",
    "cifar_mlp": "CIFAR MLP",
    "densenet40_k12": "DenseNet-40",
    "densenet100_k12": "DenseNet-100",
    "googlenet": "GoogLeNet",
    "gpt2_124m": "GPT-2 124M",
    "gpt2_124m_dropout": "GPT-2 124M with dropout",
    "inception3": "InceptionV3",
    "inception4": "InceptionV4",
    "inception_v3": "InceptionV3",
    "lenet5": "LeNet-5",
    "llama_200m": "Llama 200M",
    "llama_7b": "Llama 7B",
    "residual_mlp": "Residual MLP",
    "mlp": "Large MLP",
    "overfeat": "OverFeat",
    **{f"resnet{depth}": f"ResNet-{depth}" for depth in (20, 32, 44, 50, 56, 110, 152)},
    "resnet50_v1.5": "ResNet-50 v1.5",
    "sweep_256k": "Sweep, 256k parameters",
    "sweep_1m": "Sweep, 1M parameters",
    "sweep_4m": "Sweep, 4M parameters",
    "transformer": "Transformer",
    "vgg16": "VGG16",
    "vit_b16": "ViT-B/16",
}
# Gradient exchange methods, by their names in settings, convergence.csv and ranks.csv.
_METHODS = {
    "baseline": "baseline",
    "all_reduce": "exact, all-reduce",
    "copies": "exact, copies",
    "1bit": "1-bit",
    "powersgd": "PowerSGD",
    "local_sgd": "local SGD",
    "custom_step": "custom step",
    "fused_steps": "fused steps",
    "collectives_in_graphs": "collectives in CUDA graphs",
    "shard_optimizer": "sharded optimizer",
    "shard_weights": "sharded weights",
    "local_batch_norm": "local batch statistics",
    "large_batch": "large batch, warm-up",
    "large_batch_no_warmup": "large batch, no warm-up",
}
_PANEL_FACTS: list[Callable[[Sequence[Row]], str]] = [
    lambda rows: rows[0].dataset,
    lambda rows: backends(rows),
    lambda rows: joined(row.data_format for row in rows),
    lambda rows: joined(implementation(row.implementation) for row in rows),
    lambda rows: f"run {rows[0].run_id}",
]
_DEVICE_NOUNS = {"gpu": "GPU", "cpu": "logical CPU device", "": "device"}


def implementation(name: str) -> str:
    return _IMPLEMENTATIONS.get(name, name)


def display_order(implementation_name: str) -> int:
    order = [*_IMPLEMENTATIONS, implementation_name]
    return order.index(implementation_name)


def model(name: str) -> str:
    return _MODELS.get(name, name)


def method(name: str) -> str:
    return _METHODS.get(name, name)


def backend(name: str) -> str:
    return _BACKENDS.get(name, name)


def batch(row: Row) -> str:
    """The batch size that stays fixed as the number of devices grows."""
    if row.global_batch:
        return f"global batch {row.global_batch:,}"
    each = "worker" if is_on_link(row) else "device"
    return f"batch {row.batch_per_device:,} per {each}" if row.batch_per_device else ""


def is_on_link(row: Row) -> bool:
    """Whether the row is from a link suite, where `devices` counts worker processes."""
    return "link_mbit" in row.options


def workload(*rows: Row) -> str:
    """The model of `rows`, and the batch and the precision if they share them."""
    batches = set(map(batch, rows))
    precisions = {row.precision.replace("_", " ") for row in rows}
    shared = (words.pop() for words in (batches, precisions) if len(words) == 1)
    return joined([model(rows[0].model), *shared])


def panel_titles(panels: Sequence[tuple[Sequence[Row], str]]) -> list[str]:
    """The title of each panel's rows. Equal titles get the first facts that tell them apart."""
    titles = [title for _, title in panels]
    for fact in _PANEL_FACTS:
        for same in grouped(range(len(titles)), titles.__getitem__):
            facts = [fact(panels[index][0]) for index in same]
            if len(set(facts)) > 1:
                for index, text in zip(same, facts, strict=True):
                    titles[index] = joined([titles[index], text])
    return titles


def differences(descriptions: Sequence[Sequence[str]]) -> list[str]:
    """Of each list of words, those that not all the lists share."""
    common = set.intersection(*map(set, descriptions))
    return [joined((word for word in words if word not in common), " ") for words in descriptions]


def hardware(rows: Sequence[Row]) -> str:
    """The devices and back ends of rows that ran on the same devices."""
    return joined([devices(rows[0]), backends(rows)])


def devices(row: Row) -> str:
    noun = _DEVICE_NOUNS[row.device_kind]
    if is_on_link(row):
        noun = f"{row.device_kind.upper()} worker".strip()
    return f"{row.devices} {noun}{'s' * (row.devices > 1)}" if row.devices else ""


def backends(rows: Iterable[Row]) -> str:
    return joined_with_and(backend(row.backend) for row in rows)


def origin(machine: str, backend_names: Iterable[str], device_names: Iterable[str] = ()) -> str:
    """A sentence on where something was measured."""
    names = joined(device_names)
    software = joined_with_and(map(backend, backend_names)) or "a back end that was not recorded"
    return f"Measured on {machine}{f' ({names})' if names else ''} with {software}."


def suite_command(suite: str) -> str:
    return f"nox -s benchmarks -- {suite}"


def status(row: Row) -> str:
    return row.status.replace("_", " ")


def failure(row: Row) -> str:
    return joined([status(row), row.detail], ": ")


def joined(parts: Iterable[str], separator: str = ", ") -> str:
    """Joins `parts`, without the empty and the repeated ones."""
    return separator.join(dict.fromkeys(filter(None, parts)))


def joined_with_and(parts: Iterable[str]) -> str:
    names = list(dict.fromkeys(filter(None, parts)))
    return joined([joined(names[:-1]), *names[-1:]], " and ")


def rate(samples_per_sec: float | None) -> str:
    if samples_per_sec is None:
        return ""
    return f"{samples_per_sec:,.0f}" if samples_per_sec >= 100 else f"{samples_per_sec:.3g}"


def seconds(value: float) -> str:
    return f"{value:,.1f}" if value >= 10 else f"{value:.2f}"


def gigabytes(size_bytes: int | None) -> str:
    return "" if size_bytes is None else f"{size_bytes / 1e9:,.2f}"


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"


def value_range(values: Iterable[float], spec: str | Callable[[float], str]) -> str:
    """`1.6 to 3.4`, or one figure if both ends read the same. `spec` formats a number."""
    ordered = sorted(values)
    ends = ordered[0], ordered[-1]
    return joined((format(it, spec) if isinstance(spec, str) else spec(it) for it in ends), " to ")


def shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def escaped(text: str) -> str:
    """Escapes every character that has a meaning in HTML, Markdown or Jinja."""
    return re.sub(r"[\\`*_{}\[\]|~$^\n]", lambda mark: f"&#{ord(mark[0])};", html.escape(text))
