"""The one error that a result file can raise."""

from pathlib import Path


class ResultsError(ValueError):
    """A result file cannot be read or written. The message names the file, line and cause."""

    @classmethod
    def at(cls, path: Path, cause: object, line: int | None = None) -> "ResultsError":
        place = f"{path}, line {line}" if line else f"{path}"
        return cls(f"{place}: {cause}")
