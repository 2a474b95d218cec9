"""Atomic writes, and the aggregation of error messages."""

import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from fastdiff.errors import InputError, raise_all
from fastdiff.files import clear_drafts, require_writable, stage_output

# Writes a header with its data, or a directory, and exits just before its nth rename.
KILLED_WRITER = """
import itertools, os, sys
from pathlib import Path
from fastdiff.files import stage_output

path, last, count = Path(sys.argv[1]), int(sys.argv[2]), itertools.count()
sys.addaudithook(lambda event, _: event == "os.rename" and next(count) == last and os._exit(9))
with stage_output(path, replace_directory=path.is_dir()) as staging_path:
    if path.is_dir():
        staging_path.mkdir()
    for file in [staging_path / "1"] if path.is_dir() else [staging_path, staging_path.with_suffix(".raw")]:
        file.write_text("new")
"""


def read_contents(directory):
    return {
        str(path.relative_to(directory)): path.is_file() and path.read_text() for path in directory.rglob("*")
    }


def run_killed_writer(path, renames):
    return subprocess.run([sys.executable, "-c", KILLED_WRITER, path, str(renames)]).returncode


@pytest.mark.parametrize(
    ("name", "files", "renames"), [("a.mhd", ["a.mhd", "a.raw"], 4), ("series", ["series/1"], 2)]
)
def test_a_kill_at_any_rename_keeps_the_old_result(tmp_path, name, files, renames):
    for file in files:
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_text("old")
    before = read_contents(tmp_path)
    for last in range(renames):
        assert run_killed_writer(tmp_path / name, last) == 9
        assert not (tmp_path / name).exists() or {(tmp_path / file).read_text() for file in files} == {"old"}
        clear_drafts(tmp_path)
        assert read_contents(tmp_path) == before
    assert run_killed_writer(tmp_path / name, renames) == 0
    assert read_contents(tmp_path) == before | dict.fromkeys(files, "new")


def test_clearing_keeps_a_later_result_and_a_locked_staging_directory(tmp_path):
    for name in ("a.mhd", "a.raw"):
        (tmp_path / name).write_text("old")
    run_killed_writer(tmp_path / "a.mhd", 2)
    run_killed_writer(tmp_path / "a.mhd", 9)
    with stage_output(tmp_path / "b") as staging_path:
        staging_path.write_text("live")
        clear_drafts(tmp_path)
    assert read_contents(tmp_path) == {"a.mhd": "new", "a.raw": "new", "b": "live"}
    clear_drafts(tmp_path / "absent")


def test_writing_needs_no_file_locks(tmp_path, monkeypatch):
    monkeypatch.setattr("filelock.FileLock.acquire", Mock(side_effect=OSError("no locks available")))
    with stage_output(tmp_path / "a") as staging_path:
        staging_path.write_text("new")
    assert read_contents(tmp_path) == {"a": "new"}


def test_require_writable_leaves_nothing(tmp_path):
    (tmp_path / "file").write_text("mine")
    (tmp_path / "link").symlink_to("nowhere")
    before = read_contents(tmp_path)
    for name in (".", "file", "new/deep/a.nii", "new/../../a.nii"):
        require_writable(tmp_path / name)
    for name in ("file/out", "file/deep/out", "link/out", "x" * 300, f"new/{'x' * 300}/a.nii"):
        with pytest.raises(InputError, match="cannot be written"):
            require_writable(tmp_path / name)
    assert read_contents(tmp_path) == before


def test_a_failed_rename_restores_the_old_pair(tmp_path, monkeypatch):
    for name in ("a.mhd", "a.raw"):
        (tmp_path / name).write_text("old")
    replace = Path.replace

    def raise_disk_full(self, target):
        if self.match("new/a.mhd"):
            raise OSError("no space")
        return replace(self, target)

    monkeypatch.setattr(Path, "replace", raise_disk_full)
    with pytest.raises(InputError, match="no space"), stage_output(tmp_path / "a.mhd") as staging_path:
        staging_path.write_text("new")
        staging_path.with_suffix(".raw").write_text("new")
    assert read_contents(tmp_path) == {"a.mhd": "old", "a.raw": "old"}


def test_thousands_of_similar_errors_are_truncated_without_hiding_a_rare_one():
    messages = [f"x/p{n}.png: case 'p{n}' has no match in y" for n in range(5000)] + ["z.png: is damaged"]
    with pytest.raises(InputError) as raised:
        raise_all(messages)
    lines = str(raised.value).split("\n  ")
    assert lines == ["5,001 problems:", *messages[:19], "z.png: is damaged", "and 4,981 more"]
