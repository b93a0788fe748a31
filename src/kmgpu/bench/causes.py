"""Turns an error into a status and a line that is fit to publish."""

import re

from kmgpu.bench.case import FAILED, OUT_OF_MEMORY, Outcome

_MAX_CHARACTERS = 300
_OUT_OF_MEMORY = re.compile(
    r"MemoryError|out.of.memory|RESOURCE_?EXHAUSTED|bad_alloc|can(no|')t allocate memory", re.I
)
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# An absolute path. A folder inside it may have a blank in its name, as home folders do.
_PATH = re.compile(
    r"(?<![\w./:])(?:[A-Za-z]:|~)?[/\\](?:[^\s/\\'\":]+(?: [^\s/\\'\":]+)?[/\\])+([^\s/\\'\"]*)"
)


def is_out_of_memory(message: str) -> bool:
    return bool(_OUT_OF_MEMORY.search(message))


def outcome_of(error: Exception) -> Outcome:
    message = f"{type(error).__name__}: {error}"
    status = OUT_OF_MEMORY if is_out_of_memory(message) else FAILED
    # TensorFlow puts a Python traceback, indented, between the error's name and its cause.
    first, *rest = message.splitlines()
    lines = [first, *(line for line in rest if not line.startswith(("  File ", "    ")))]
    return Outcome(status=status, detail=one_line(" ".join(lines)))


def one_line(message: str) -> str:
    """`message` on one short line. Paths may hold a user's name: only their last part stays."""
    text = _PATH.sub(r".../\1", " ".join(_COLOUR.sub("", message).split()))
    return text if len(text) <= _MAX_CHARACTERS else f"{text[: _MAX_CHARACTERS - 3]}..."
