"""The `kmgpu` command. Each subcommand has a module here, which only handles its arguments."""

import io
import sys

import typer

from kmgpu.cli.bench import bench

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(bench)


# Without a callback, typer would make a lone subcommand the whole program.
@app.callback()
def kmgpu() -> None:
    """Train Keras models on many devices, and measure how fast."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A character that the terminal lacks, say in a progress bar's log, must not end a run.
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="kmgpu")
