"""Spares `mkdocs serve` from working through a file again, unless its bytes have changed."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

from kmgpu import results

Reader = TypeVar("Reader", bound=Callable[..., Any])


def once_while_unchanged(reader: Reader) -> Reader:
    """`reader` takes only files and folders. Its result is shared, so no caller may alter it."""
    latest: dict[tuple[Path, ...], tuple[dict[Path, bytes], object]] = {}

    @functools.wraps(reader)
    def read(*paths: Path) -> object:
        try:
            contents = {file: file.read_bytes() for path in paths for file in _files(path)}
        except OSError:
            return reader(*paths)  # which has the better message
        if paths not in latest or latest[paths][0] != contents:
            latest[paths] = contents, reader(*paths)
        return latest[paths][1]

    return cast(Reader, read)


def _files(path: Path) -> list[Path]:
    return [it for it in path.rglob("*") if it.is_file()] if path.is_dir() else [path]


read_rows = once_while_unchanged(results.read_rows)
