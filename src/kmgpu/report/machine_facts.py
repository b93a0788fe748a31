"""A machine's `machine.json` as a folded list."""

import json
from collections.abc import Iterator
from pathlib import Path

from kmgpu.report.wording import as_text
from kmgpu.results import ResultsError

_BOOKKEEPING = ("format_version", "fingerprint")


def machine_facts(path: Path) -> str:
    """Shows whatever the file holds, so that a new fact needs no change here. It may be absent."""
    if not path.exists():
        return ""
    try:
        facts = json.loads(path.read_bytes())
    except json.JSONDecodeError as error:
        raise ResultsError.at(path, f"not valid JSON: {error.msg}", error.lineno) from None
    except (OSError, UnicodeDecodeError) as error:
        raise ResultsError.at(path, f"cannot be read: {error}") from None
    items = "".join(
        f"<dt>{as_text(name)}</dt><dd>{as_text(value)}</dd>" for name, value in _leaves("", facts)
    )
    summary = "<summary>About this machine</summary>"
    return f'\n<details class="info kmgpu-facts">{summary}<dl>{items}</dl></details>\n'


def _leaves(name: str, value: object) -> Iterator[tuple[str, str]]:
    if isinstance(value, list):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, inner in value.items():
            if key not in _BOOKKEEPING:
                yield from _leaves(f"{name} {key}".replace("_", " ").strip(), inner)
    elif value is not None:
        yield name, str(value)
