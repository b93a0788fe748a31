"""One result file, read and ready to be shown."""

from dataclasses import dataclass
from pathlib import Path

from kmgpu.report import wording
from kmgpu.report.captions import origin, suite_command
from kmgpu.report.comparisons import Comparison, Entry, comparisons_in
from kmgpu.report.unchanged import read_rows
from kmgpu.results import ResultsError, Row


@dataclass(frozen=True, kw_only=True)
class Measurements:
    """The comparisons in `<machine>/<suite>.csv`."""

    path: Path
    comparisons: list[Comparison]

    @classmethod
    def read(cls, path: Path) -> "Measurements":
        return cls(path=path, comparisons=comparisons_in(read_rows(path)))

    def where(self, **values: object) -> "Measurements":
        """The comparisons that have a row with these column values. There must be one."""
        chosen = [
            comparison
            for comparison in self.comparisons
            if any(
                all(getattr(entry.row, column) == value for column, value in values.items())
                for entry in comparison.entries
            )
        ]
        if not chosen:
            wanted = " and ".join(f"{column}={value}" for column, value in values.items())
            raise ResultsError.at(self.path, wording.listed(["no rows", wanted], " with "))
        return Measurements(path=self.path, comparisons=chosen)

    @property
    def rows(self) -> list[Row]:
        return [entry.row for comparison in self.comparisons for entry in comparison.entries]

    @property
    def command(self) -> str:
        is_imported = all(row.source for row in self.rows)
        return "kmgpu import FILE" if is_imported else suite_command(self.path)

    @property
    def origin(self) -> str:
        """A sentence on where these rows were measured."""
        return origin((row.machine, row.device_name, row.backend) for row in self.rows)

    def entries_of(self, implementation: str) -> list[Entry]:
        entries = (entry for comparison in self.comparisons for entry in comparison.entries)
        return [entry for entry in entries if entry.row.implementation == implementation]

    def shares_of_no_feeding(self, implementation: str) -> list[float]:
        """One for each comparison that has it. There must be one."""
        shares = [
            entry.share_of_no_feeding
            for entry in self.entries_of(implementation)
            if entry.share_of_no_feeding
        ]
        if not shares:
            cause = f"no run has a rate for both {implementation} and keras_no_feeding"
            raise ResultsError.at(self.path, cause)
        return shares
