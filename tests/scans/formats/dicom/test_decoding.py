"""Every transfer syntax against pydicom's reading of it, whole and corrupt."""

import gzip
import importlib.util
from contextlib import suppress
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.encaps import encapsulate, generate_frames
from pydicom.pixels import apply_color_lut, apply_modality_lut

from fastdiff.errors import InputError
from fastdiff.scans import choose_result_suffix, read, write
from tests.scans.formats.dicom.builders import BUNDLED

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# Part of an error message, and the phrase with which the manual lists its cause.
CAUSES = {
    "no position for each": "several frames with no positions",
    "mosaic": "mosaics",
    "pip install '.[jpeg12]'": "pip install '.[jpeg12]'",
}


def iter_bundled_images():
    for root in (BUNDLED.parent, Path(nibabel.__file__).parent):
        for file in sorted(filter(Path.is_file, root.rglob("*"))):
            with file.open("rb") as stream:
                if ".dcm" in file.name or stream.read(132).endswith(b"DICM"):
                    yield file


def test_every_bundled_image_is_read_as_pydicom_reads_it_or_rejected_for_a_listed_cause(tmp_path):
    manual = " ".join((Path(__file__).parents[4] / "docs" / "formats.md").read_text().split())
    match_count = 0
    for number, file in enumerate(iter_bundled_images()):
        if file.suffix == ".gz":
            (tmp_path / file.stem).write_bytes(gzip.decompress(file.read_bytes()))
            file = tmp_path / file.stem
        try:
            dataset = pydicom.dcmread(file, force=True)
            expected = dataset.pixel_array
        except Exception:
            with pytest.raises(InputError):
                read(file)
            continue
        try:
            scan = read(file)
        except InputError as error:
            assert any(message in str(error) and listed in manual for message, listed in CAUSES.items()), (
                error
            )
            continue
        if groups := dataset.get("PerFrameFunctionalGroupsSequence"):
            dataset.update((groups[0].get("PixelValueTransformationSequence") or [{}])[0])
        expected = apply_modality_lut(expected, dataset) * float(dataset.get("DoseGridScaling", 1))
        if dataset.PhotometricInterpretation == "PALETTE COLOR":
            expected = apply_color_lut(dataset.pixel_array, dataset) >> 8
        actual = scan.voxels.transpose((3, 2, 1, 0, 4) if scan.source.has_geometry else (3, 2, 0, 1, 4))
        np.testing.assert_allclose(actual.squeeze(), expected, rtol=1e-6, err_msg=file.name)
        if np.prod(scan.shape) < 1e5 and (not scan.colour or scan.data.max() < 256):
            back = read(write(scan, tmp_path / f"{number}{choose_result_suffix(scan)}"))
            np.testing.assert_array_equal(back.data, scan.data, err_msg=file.name)
        match_count += 1
    assert match_count >= 90


@pytest.mark.skipif(bool(importlib.util.find_spec("libjpeg")), reason="the jpeg12 extra is installed")
def test_12_bit_jpeg_names_its_extra():
    with pytest.raises(InputError, match=r"GPL.*pip install '\.\[jpeg12\]'"):
        read(BUNDLED / "JPGExtended.dcm")


@pytest.mark.parametrize("bits", [12, 16])
@pytest.mark.parametrize("syntax", [uid.JPEG2000Lossless, uid.JPEGLSLossless, uid.RLELossless])
def test_signed_compressed_pixels(make_series, rng, syntax, bits):
    pixels = rng.integers(-2000, 2000, (1, 40, 40)).astype(np.int16)
    file = make_series(pixels, BitsStored=bits, HighBit=bits - 1) / "0.dcm"
    dataset = pydicom.dcmread(file)
    dataset.compress(syntax)
    dataset.save_as(file)
    np.testing.assert_array_equal(read(file).data.T, pixels - 1024)


def corrupt_bytes(content, rng, start=0, stop=None):
    """One flipped bit, a run of noise, or a run left out."""
    content, offset = bytearray(content), rng.integers(start, stop or len(content))
    match rng.integers(3):
        case 0:
            content[offset] ^= 1 << rng.integers(8)
        case 1:
            content[offset : offset + 16] = rng.bytes(16)
        case 2:
            del content[offset : offset + 16]
    return bytes(content)


def test_corrupt_deflate_with_a_checksum_is_never_misread(rng, tmp_path):
    source, file = BUNDLED / "image_dfl.dcm", tmp_path / "a.dcm"
    content, expected = source.read_bytes(), read(source).data
    for _ in range(200):
        file.write_bytes(corrupt_bytes(content, rng, start=400))
        with suppress(InputError):
            np.testing.assert_array_equal(read(file).data, expected)


def with_stream(name, change, directory):
    dataset = pydicom.dcmread(BUNDLED / name)
    dataset.PixelData = encapsulate([change(next(generate_frames(dataset.PixelData, number_of_frames=1)))])
    dataset.save_as(directory / name)
    return directory / name


COMPRESSED = [
    "MR_small_RLE.dcm",
    "MR_small_jpeg_ls_lossless.dcm",
    "MR_small_jp2klossless.dcm",
    "SC_rgb_jpeg_gdcm.dcm",
    "SC_rgb_jpeg_dcmtk.dcm",
]


@pytest.mark.parametrize("name", COMPRESSED)
def test_a_stream_that_is_truncated_is_rejected(name, rng, tmp_path):
    for fraction in rng.uniform(0.02, 0.98, 20):
        with pytest.raises(InputError, match=name):
            read(
                with_stream(
                    name, lambda stream, fraction=fraction: stream[: int(fraction * len(stream))], tmp_path
                )
            )


@pytest.mark.parametrize("name", COMPRESSED)
def test_corruption_gives_an_error_or_a_complete_image_but_no_crash(name, rng, tmp_path):
    """These have no checksum, so corruption that leaves valid codes cannot be seen."""
    shape, rejected_count = read(BUNDLED / name).shape, 0
    for stop in [100, None] * 100:
        file = with_stream(name, lambda stream, stop=stop: corrupt_bytes(stream, rng, stop=stop), tmp_path)
        try:
            assert read(file).shape == shape
        except InputError:
            rejected_count += 1
    assert rejected_count > 50


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("MR_small_RLE.dcm", lambda stream: stream + b"\x81\0" * 2),
        ("SC_rgb_jpeg_dcmtk.dcm", lambda stream: stream[:-300] + b"\xff\xd9"),
        ("SC_rgb_jpeg_gdcm.dcm", lambda stream: stream[:-300] + b"\xff\xd9"),
        ("MR_small_jpeg_ls_lossless.dcm", lambda stream: stream[:-300] + b"\xff\xd9"),
        ("MR_small_jp2klossless.dcm", lambda stream: stream[:-300] + b"\xff\xd9"),
    ],
)
def test_streams_of_the_wrong_decoded_length_are_rejected(name, change, tmp_path):
    with pytest.raises(InputError):
        read(with_stream(name, change, tmp_path))


@pytest.mark.parametrize("marker", [b"\xff\xd3", b"\xff\x00", b"\x7f\xdb"])
def test_a_broken_marker_does_not_abort_the_process(marker, tmp_path):
    file = with_stream(
        "SC_rgb_jpeg_dcmtk.dcm", lambda stream: stream.replace(b"\xff\xdb", marker, 1), tmp_path
    )
    with pytest.raises(InputError, match="a marker is missing"):
        read(file)


def test_zeros_before_the_end_of_a_jpeg_are_no_corruption(tmp_path):
    name = "SC_rgb_jpeg_dcmtk.dcm"
    file = with_stream(name, lambda stream: stream.replace(b"\xff\xd9", bytes(20) + b"\xff\xd9"), tmp_path)
    np.testing.assert_array_equal(read(file).data, read(BUNDLED / name).data)
