"""`python -m kmgpu.report README.md` brings the file's generated figures up to date."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from kmgpu.report.readme import with_current_figures
from kmgpu.results import ResultsError


def refresh(readme: Annotated[Path, typer.Argument(exists=True, dir_okay=False)]) -> None:
    """Rewrite the figures between the markers in README from the CSV that they name."""
    try:
        text = with_current_figures(readme)
    except ResultsError as error:
        sys.exit(str(error))
    readme.write_text(text, encoding="utf-8", newline="\n")


if __name__ == "__main__":
    typer.run(refresh)
