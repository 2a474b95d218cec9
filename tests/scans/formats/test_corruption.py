"""Corrupt files, full disks and special characters in names, in every format."""

import os
import resource
from contextlib import contextmanager

import numpy as np
import pytest
import SimpleITK
import tifffile
from PIL import Image

from fastdiff.errors import InputError
from fastdiff.scans import Scan, find, list_source_files, read, to_stack, write

FILE_SUFFIXES = [
    ".nii",
    ".nii.gz",
    ".hdr",
    ".img.gz",
    ".mgz",
    ".nrrd",
    ".nhdr",
    ".mha",
    ".mhd",
    ".npy",
    ".png",
    ".tif",
]


@pytest.fixture
def pixels(rng):
    """They compress, but not to nothing."""
    return (rng.integers(0, 16, (48, 40)) + np.arange(40) * 4).astype(np.uint8)


def iter_corruptions(raw, rng, start=0, stop=None, count=200):
    """A flipped bit, zeros, noise, a deleted run, a repeated run and a truncation, at seeded offsets."""
    for n in range(count):
        offset, length = int(rng.integers(start, stop or len(raw))), int(rng.integers(1, 64))
        head, run, tail = raw[:offset], raw[offset : offset + length], raw[offset + length :]
        flipped = bytes([run[0] ^ 1 << int(rng.integers(8))]) + run[1:]
        runs = [flipped, bytes(len(run)), rng.bytes(len(run)), b"", run * 2]
        yield head + runs[n % 6] + tail if n % 6 < 5 else head


def count_silent_misreads(path, file, versions):
    """How many of the versions of one of a scan's files are read with other voxels."""
    expected, misread_count = read(path).data, 0
    for raw in versions:
        file.write_bytes(raw)
        try:
            misread_count += not np.array_equal(read(path).data, expected)
        except InputError as error:
            assert path.stem in str(error)
    return misread_count


@pytest.mark.parametrize(
    "names",
    [
        "a.nii.gz",
        "a.mgz",
        "a.hdr.gz",
        "a.hdr.gz a.img.gz",
        "a.nrrd",
        "a.nhdr a.raw.gz",
        "a.mha",
        "a.mhd a.zraw",
        "a.png",
    ],
)
def test_no_corrupt_compressed_file_is_read_with_wrong_voxels(pixels, rng, tmp_path, names):
    path, file = tmp_path / names.split()[0], tmp_path / names.split()[-1]
    if path.suffix in (".gz", ".mgz", ".png"):
        write(Scan(pixels), path)
    else:
        volume = pixels.reshape(4, 12, 40).astype(np.int16) - 50
        SimpleITK.WriteImage(SimpleITK.GetImageFromArray(volume), path, useCompression=True)
    assert count_silent_misreads(path, file, iter_corruptions(file.read_bytes(), rng)) == 0


@pytest.mark.parametrize("options", [{"rowsperstrip": 5}, {"tile": (16, 16)}, {"predictor": True}])
def test_no_corrupt_deflate_tiff_is_read_with_wrong_voxels(pixels, rng, tmp_path, options):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, np.stack([pixels, ~pixels]), compression="deflate", **options)
    assert count_silent_misreads(path, path, iter_corruptions(path.read_bytes(), rng)) == 0


@pytest.mark.parametrize(("name", "options"), [("a.jpg", {}), ("a.tif", {"compression": "tiff_lzw"})])
def test_most_corruption_is_noticed_where_there_is_no_checksum(pixels, rng, tmp_path, name, options):
    Image.fromarray(pixels).save(path := tmp_path / name, **options)
    assert count_silent_misreads(path, path, iter_corruptions(path.read_bytes(), rng)) < 50


def test_a_tiff_whose_chain_of_pages_is_cut(pixels, tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", np.stack([pixels] * 2), compression="deflate", metadata=None)
    with tifffile.TiffFile(path) as file:
        link = file.pages[0].offset + 2 + 12 * len(file.pages[0].tags)
    raw = path.read_bytes()
    assert (
        count_silent_misreads(path, path, [raw[:link] + bytes(4) + raw[link + 4 :], raw[: link + 900]]) == 0
    )


def test_a_short_metaimage_or_one_without_its_compressed_size(pixels, tmp_path):
    header = write(Scan(pixels), tmp_path / "a.mhd")
    assert count_silent_misreads(header, tmp_path / "a.raw", [pixels.tobytes()[:-1]]) == 0
    mask = write(Scan(pixels, is_mask=True), tmp_path / "a.mha")
    assert count_silent_misreads(mask, mask, [mask.read_bytes().replace(b"DataSize", b"DataSise")]) == 0


def test_padding_is_not_corruption(pixels, tmp_path):
    nifti = write(Scan(pixels), tmp_path / "a.nii.gz")
    nifti.write_bytes(nifti.read_bytes() + b"trailer")
    np.testing.assert_array_equal(read(nifti).data[..., 0], pixels)
    Image.fromarray(pixels).save(jpeg := tmp_path / "a.jpg")
    raw, expected = jpeg.read_bytes(), read(jpeg).data
    padded = [raw[:-2] + bytes(40) + raw[-2:], raw + b"trailer", raw.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1)]
    for version in padded:
        jpeg.write_bytes(version)
        np.testing.assert_array_equal(read(jpeg).data, expected)


@contextmanager
def limit_file_size(size):
    """No file may grow past this size. Python ignores the signal, so writes fail as on a full disk."""
    original = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, original[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original)


def read_directory_bytes(directory):
    return {file: file.is_file() and file.read_bytes() for file in directory.rglob("*")}


@pytest.fixture
def source(make_series, pixels, tmp_path):
    """A source for each output name: "series" and "stack" are directories, and "seg.dcm" holds a mask."""

    def make_source(name):
        if name == "stack":
            for number in range(2):
                write(Scan(pixels), tmp_path / "in" / f"{number}.png")
            return read(tmp_path / "in")
        return read(make_series(np.stack([pixels.astype(np.int16)] * 2)[: 1 if "." in name else 2], "in",
                                RescaleIntercept=0))  # fmt: skip

    return make_source


@pytest.mark.parametrize("mask", [False, True])
@pytest.mark.parametrize("name", [*(f"a{suffix}" for suffix in FILE_SUFFIXES), "a.dcm", "series", "stack"])
def test_a_full_disk_keeps_the_old_result(source, tmp_path, name, mask):
    scan = source(name)
    result = scan.with_data(scan.data % 2 if mask else scan.data, mask=mask)  # as .dcm, a mask is a SEG
    size = max(file.stat().st_size for file in list_source_files(write(result, tmp_path / "sizes" / name)))
    path = write(scan.with_data(scan.data // 2), tmp_path / "out" / name)
    before = read_directory_bytes(tmp_path / "out")
    margin = 40 if name in ("a.dcm", "series") else 1  # new UIDs vary in length
    for limit in {*np.linspace(0, size - margin, 7).astype(int).tolist(), min(100, size // 2)}:
        with pytest.raises(InputError, match="cannot be written"), limit_file_size(limit):
            write(result, path, overwrite=True)
        assert read_directory_bytes(tmp_path / "out") == before


@pytest.mark.parametrize("name", [*(f"a{suffix}" for suffix in FILE_SUFFIXES), "a.dcm", "series", "seg.dcm"])
def test_a_full_disk_gives_status_2(cli, trained, source, tmp_path, name):
    model = trained("segment" if name == "seg.dcm" else "denoise")
    command = "predict", model, source(name).path / "0.dcm", "--out", tmp_path / "out" / name, "--overwrite"
    assert cli(*command)[0] == 0
    before = read_directory_bytes(tmp_path / "out")
    with limit_file_size(100):
        status, output, errors = cli(*command)
    assert (status, "cannot be written" in errors, "Wrote" in output + errors) == (2, True, False)
    assert read_directory_bytes(tmp_path / "out") == before


@pytest.mark.parametrize("stem", ["dose25%", "%s%03d 1 2 1", os.fsdecode(b"caf\xe9"), "LIST", " c:é\\"])
@pytest.mark.parametrize("suffix", [*FILE_SUFFIXES, ".dcm"])
def test_special_characters_in_names(pixels, tmp_path, stem, suffix):
    for mask in (False, True):
        directory = tmp_path / f"{stem}{mask}"
        path = write(Scan(pixels, is_mask=mask), directory / f"{stem}{suffix}")
        assert sorted(list_source_files(path)) == sorted(directory.iterdir())
        (case_path,) = find(directory).values()
        np.testing.assert_array_equal(to_stack(read(case_path), "axial").squeeze(), pixels)


def test_another_tools_header_that_names_a_percent_sign(pixels, tmp_path):
    header = write(Scan(pixels), tmp_path / "a.mhd")
    (tmp_path / "a.raw").rename(tmp_path / "25%.raw")
    header.write_text(header.read_text().replace("a.raw", "25%.raw"))
    np.testing.assert_array_equal(read(header).data, pixels)
