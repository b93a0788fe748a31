"""Reads a result file into rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from kmgpu.results.errors import ResultsError
from kmgpu.results.numerals import decimal_mark_of, parse_number
from kmgpu.results.row import (
    COLUMNS,
    COUNT_COLUMNS,
    FORMAT_VERSION,
    MEASURE_COLUMNS,
    REQUIRED_COLUMNS,
    Row,
    check_format_version,
)
from kmgpu.results.sheet import read_sheet

_NUMBER_COLUMNS = COUNT_COLUMNS + MEASURE_COLUMNS


def read_rows(path: str | PathLike[str]) -> list[Row]:
    """The rows of a result file, in order.

    Raises:
        ResultsError: the file is missing, malformed or of a newer format version.
    """
    path = Path(path)
    sheet = read_sheet(path, frozenset(COLUMNS))
    decimal_mark = decimal_mark_of(
        (record.get(column, "") for record in sheet.records.values() for column in _NUMBER_COLUMNS),
        sheet.delimiter,
    )
    # A newer format may have other columns: its version is the cause to name, not their absence.
    for line, record in sheet.records.items():
        with _blaming(path, line):
            check_format_version(_number(record, "format_version", decimal_mark))
    if missing := [column for column in REQUIRED_COLUMNS if column not in sheet.columns]:
        cause = f"the header lacks the column{'s' * (len(missing) > 1)} {', '.join(missing)}"
        raise ResultsError.at(path, cause, sheet.header_line)
    rows = []
    for line, record in sheet.records.items():
        with _blaming(path, line):
            rows.append(_row(record, decimal_mark))
    return rows


@contextmanager
def _blaming(path: Path, line: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ResultsError.at(path, error, line) from None


def _row(record: dict[str, str], decimal_mark: str | None) -> Row:
    values: dict[str, Any] = {column: record.get(column, "") for column in COLUMNS}
    extra = {column: cell for column, cell in record.items() if column not in values}
    values |= {column: _number(record, column, decimal_mark) for column in _NUMBER_COLUMNS}
    if values["format_version"] is None:
        values["format_version"] = FORMAT_VERSION
    return Row(**values, extra=extra)


def _number(record: dict[str, str], column: str, decimal_mark: str | None) -> Any:
    try:
        number = parse_number(record.get(column, ""), decimal_mark)
    except ValueError as error:
        raise ValueError(f"{column}: {error}") from None
    is_count = column in COUNT_COLUMNS and number is not None and number.is_integer()
    return int(number or 0) if is_count else number
