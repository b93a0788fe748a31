"""Finds and reads suite files: what to measure, as TOML."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path

from kmgpu.bench.case import Schedule
from kmgpu.bench.errors import BenchError
from kmgpu.bench.implementations import IMPLEMENTATIONS, TECHNIQUES
from kmgpu.bench.toml_table import Table, suggest
from kmgpu.workloads import DATASETS, MODELS, Workload
from kmgpu.workloads.workload import DATA_FORMATS, PRECISIONS

FORMAT_VERSION = 1
# Suites and machines give their names to files, also on systems that ignore letter case.
NAME = re.compile(r"[a-z0-9][a-z0-9_.-]{0,99}")
NAME_RULE = "lower-case letters, digits, '.', '_' and '-', starting with a letter or a digit"

_SUITE_KEYS = ("format_version", "description", "device_kind", "devices", "defaults", "workload")
_WORKLOAD_KEYS = (*(key.name for key in fields(Workload) + fields(Schedule)), "implementations")
_KEYS_THAT_TAKE_LISTS = ("precision", "data_format", "batch_per_device")


@dataclass(frozen=True)
class Contender:
    """An implementation with the settings that the suite gives it."""

    implementation: str
    settings: Mapping[str, int | bool]


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """A `[[workload]]` table: one model and all that train it. Lists give several variants."""

    variants: tuple[tuple[Workload, Schedule], ...]
    contenders: tuple[Contender, ...]

    @property
    def model(self) -> str:
        return self.variants[0][0].model

    @property
    def batches(self) -> list[int]:
        return list(dict.fromkeys(schedule.batch_per_device for _, schedule in self.variants))

    @property
    def label(self) -> str:
        details = (
            "/".join(dict.fromkeys(getattr(workload, key) for workload, _ in self.variants))
            for key in ("dataset", "precision", "data_format")
        )
        return f"{self.model}:{'/'.join(map(str, self.batches))} ({', '.join(details)})"


@dataclass(frozen=True, kw_only=True)
class Suite:
    """`devices` is `None` for the counts that the machine has."""

    name: str
    description: str
    device_kind: str
    devices: tuple[int, ...] | None
    comparisons: tuple[Comparison, ...]


def built_in_suites() -> dict[str, Path]:
    """The wheel carries the suites inside the package; a checkout keeps them at its top."""
    here = Path(__file__).resolve().parent
    folder = (
        here / "suites" if (here / "suites").is_dir() else here.parents[2] / "benchmarks/suites"
    )
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def find_suite(name_or_path: str) -> Path:
    built_in = built_in_suites()
    if name_or_path in built_in:
        return built_in[name_or_path]
    path = Path(name_or_path)
    if not (path.suffix or path.is_file()):
        raise BenchError(f"no suite is called {name_or_path}; {suggest(name_or_path, built_in)}")
    return path


def read_suite(path: Path) -> Suite:
    """Raises `BenchError`, naming the file and the key, for any mistake."""
    top = Table.read(path)
    if (version := top.count("format_version")) > FORMAT_VERSION:
        top.fail("format_version", f"is {version}, newer than this kmgpu reads; upgrade kmgpu")
    top.allow_only(_SUITE_KEYS)
    name = path.stem.lower()
    if not NAME.fullmatch(name):
        raise BenchError(f"{path}: the file gives the suite its name, so use only {NAME_RULE}")
    device_kind = top.choice("device_kind", ("cpu", "gpu"))
    return Suite(
        name=name,
        description=top.get("description", str, ""),
        device_kind=device_kind,
        devices=_device_counts(top, device_kind),
        comparisons=_comparisons(top),
    )


def _device_counts(top: Table, device_kind: str) -> tuple[int, ...] | None:
    if "devices" not in top.values:
        return None if device_kind == "gpu" else (1,)
    counts = top.items("devices")
    if any(type(count) is not int or count < 1 for count in counts):
        top.fail("devices", f"must list device counts, such as [1, 2], not {counts!r}")
    return tuple(sorted(set(counts)))


def _comparisons(top: Table) -> tuple[Comparison, ...]:
    defaults = top.child("defaults", top.raw("defaults", {}), "[defaults]")
    defaults.allow_only(_WORKLOAD_KEYS)
    if isinstance(top.raw("workload"), dict):
        top.fail("workload", "needs double brackets: [[workload]]")
    comparisons, seen = [], set()
    for number, values in enumerate(top.items("workload"), start=1):
        table = top.child("workload", values, f"workload {number}", defaults)
        table.allow_only(_WORKLOAD_KEYS)
        tables = table.variants(_KEYS_THAT_TAKE_LISTS)
        variants = tuple((_workload(each), _schedule(each)) for each in tables)
        for workload, schedule in variants:
            identity = (replace(workload, data_dir=None), schedule.batch_per_device)
            if identity in seen:
                top.fail("workload", f"{number} repeats an earlier one, so rows would be mixed")
            seen.add(identity)
        comparisons.append(Comparison(variants=variants, contenders=_contenders(table, schedule)))
    return tuple(comparisons)


def _workload(table: Table) -> Workload:
    model = table.choice("model", MODELS)
    datasets = MODELS[model].datasets
    dataset = table.choice("dataset", datasets, datasets[0])
    data_dir = table.get("data_dir", str, "")
    if "data_dir" in table.values and DATASETS[dataset].load is None:
        table.fail("data_dir", f"is of no use to {dataset}; name a real `dataset` too")
    folder = table.path.parent / Path(data_dir).expanduser()
    return Workload(
        model=model,
        dataset=dataset,
        precision=table.choice("precision", PRECISIONS, Workload.precision),
        data_format=table.choice("data_format", DATA_FORMATS, Workload.data_format),
        data_dir=str(folder.resolve()) if data_dir else None,
    )


def _schedule(table: Table) -> Schedule:
    keys = (key.name for key in fields(Schedule))
    return Schedule(**{key: table.count(key, getattr(Schedule, key, None)) for key in keys})


def _contenders(table: Table, schedule: Schedule) -> tuple[Contender, ...]:
    contenders: list[Contender] = []
    for item in table.items("implementations"):
        values = {"name": item} if isinstance(item, str) else item
        entry = table.child("implementations", values, f"{table.place}, `implementations`")
        contender = _contender(entry)
        if schedule.steps_per_epoch % contender.settings.get("steps_per_execution", 1):
            entry.fail("steps_per_execution", f"must divide {schedule.steps_per_epoch} steps")
        if contender in contenders:
            table.fail("implementations", f"has {contender.implementation} twice, set alike")
        contenders.append(contender)
    return tuple(contenders)


def _contender(entry: Table) -> Contender:
    name = entry.choice("name", IMPLEMENTATIONS)
    defaults = IMPLEMENTATIONS[name].settings
    entry.allow_only(["name", *defaults])
    settings = {
        key: entry.get(key, bool) if isinstance(default, bool) else _amount(entry, key)
        for key, default in defaults.items()
        if key in entry.values
    }
    # One case has one spelling in the rows, whether or not the suite spells out a default.
    return Contender(
        name, {key: value for key, value in settings.items() if value != defaults[key]}
    )


def _amount(entry: Table, key: str) -> int:
    # Zero switches a technique off.
    return entry.count(key, least=0 if key in TECHNIQUES else 1)
