"""The files of a scan, and which files a result may replace."""

import shutil

import numpy as np
import pytest
from PIL import Image

from fastdiff.errors import InputError
from fastdiff.scans import check_replaceable, list_source_files, read, write


@pytest.fixture
def stack(tmp_path, rng):
    (tmp_path / "stack").mkdir()
    for number in range(3):
        Image.fromarray(rng.integers(0, 256, (4, 5), np.uint8)).save(tmp_path / "stack" / f"{number}.png")
    return tmp_path / "stack"


def assert_not_replaced(scan, directory):
    before = {file: file.read_bytes() for file in directory.iterdir()}
    for attempt in (lambda: check_replaceable(directory), lambda: write(scan, directory, overwrite=True)):
        with pytest.raises(InputError, match="not overwritten"):
            attempt()
    assert {file: file.read_bytes() for file in directory.iterdir()} == before


@pytest.mark.parametrize(
    "name", ["a.nii", "a.hdr", "a.IMG", "a.hdr.gz", "a.nrrd", "a.nhdr", "a.mha", "a.mhd", "a.npy", "a"]
)
def test_source_files_are_all_that_was_written(volume, tmp_path, name):
    path = write(volume, tmp_path / name)
    written = sorted(filter(lambda file: file.is_file(), tmp_path.rglob("*")))
    (tmp_path / "a.txt").write_text("notes")
    assert sorted(list_source_files(path)) == written


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.nhdr", "NRRD0004\ndata file: s%02d.raw 1 2 1\n"),
        ("a.nhdr", "NRRD0004\ndatafile: LIST\ns01.raw\ns02.raw\n"),
        ("a.mhd", "NDims = 3\r\nElementDataFile = s%02d.raw 1 2 1\r\n"),
        ("a.mhd", "NDims = 3\nElementDataFile = LIST 2D\ns01.raw\ns02.raw\n"),
    ],
)
def test_source_files_of_a_header_with_a_file_for_each_slice(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert [file.name for file in list_source_files(tmp_path / name)] == [name, "s01.raw", "s02.raw"]


def test_only_a_fastdiff_series_is_replaced(make_series, stored, tmp_path):
    original = make_series(stored)
    scan = read(original)
    assert_not_replaced(scan, original)
    result_path = write(scan, tmp_path / "out")
    (result_path / ".DS_Store").touch()
    write(scan, result_path, overwrite=True)
    shutil.copy(original / "0.dcm", result_path / "theirs.dcm")
    assert_not_replaced(scan, result_path)


@pytest.mark.parametrize("scale", [1, 1e-3])
def test_only_a_fastdiff_stack_is_replaced(stack, tmp_path, scale):
    scan = read(stack)
    assert list_source_files(stack) == sorted(stack.iterdir())
    assert_not_replaced(scan, stack)
    result_path = write(scan.with_data(scan.data * scale), tmp_path / "out")
    np.testing.assert_array_equal(read(write(scan, result_path, overwrite=True)).data, scan.data)
    write(read(stack / "0.png"), result_path / "3.png")  # a case of its own
    assert_not_replaced(scan, result_path)


def test_another_headers_data_is_never_replaced(volume, tmp_path):
    header = write(volume, tmp_path / "a.mhd")
    result = volume.with_data(volume.data + 1)
    for overwrite in (False, True):
        with pytest.raises(InputError, match=r"a\.raw"):
            write(result, tmp_path / "a.nhdr", overwrite=overwrite)
    np.testing.assert_array_equal(read(header).data, volume.data)
    np.testing.assert_array_equal(read(write(result, header, overwrite=True)).data, result.data)


def test_an_output_directory_may_be_a_link(make_series, stored, volume, tmp_path):
    (tmp_path / "scratch").mkdir()
    link = tmp_path / "out"
    link.symlink_to("scratch")
    write(read(make_series(stored)), link)
    write(read(make_series(stored[:2], "shorter")), link, overwrite=True)
    write(volume, link / "a.mhd")
    assert link.is_symlink()
    assert len(list((tmp_path / "scratch").iterdir())) == 4
