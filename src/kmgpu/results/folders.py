"""Where result files lie: `<results folder>/<machine>/<suite>.csv`."""

from pathlib import Path


def suite_path(results_folder: Path, machine: str, suite: str) -> Path:
    """The file that holds one machine's rows of one suite."""
    return results_folder / machine / f"{suite}.csv"


def machines_with(results_folder: Path, suite: str) -> list[str]:
    """The machines that have a file for `suite`, in alphabetical order."""
    return sorted(path.parent.name for path in results_folder.glob(f"*/{suite}.csv"))
