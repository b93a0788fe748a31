import os

import pytest

from kmgpu.report.unchanged import once_while_unchanged, read_rows
from kmgpu.results import ResultsError


def test_a_file_is_read_again_only_after_an_edit_even_one_of_the_same_size_and_time(tmp_path):
    read = once_while_unchanged(lambda path: [path.read_text()])
    (path := tmp_path / "rows.csv").write_text("1")
    first, stat = read(path), path.stat()
    assert read(path) is first
    path.write_text("2")
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert read(path) == ["2"]


def test_a_folder_changes_with_any_file_below_it(tmp_path):
    read = once_while_unchanged(lambda folder: [it.read_text() for it in folder.rglob("*.csv")])
    assert read(tmp_path) == []
    (tmp_path / "2017").mkdir()
    for text in "12":
        (tmp_path / "2017" / "rows.csv").write_text(text)
        assert read(tmp_path) == [text]
    (tmp_path / "2017" / "rows.csv").unlink()
    assert read(tmp_path) == []


def test_a_missing_file_gets_the_readers_own_error(tmp_path):
    with pytest.raises(ResultsError, match=r"absent\.csv"):
        read_rows(tmp_path / "absent.csv")
