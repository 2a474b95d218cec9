"""Images as cameras, painting programs, ImageJ and tifffile save them."""

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from fastdiff.errors import InputError
from fastdiff.scans import as_mask, describe_scan, from_stack, read, to_stack, write


@pytest.fixture
def tiff(tmp_path):
    def save_and_read(data, name="a.tif", **options):
        tifffile.imwrite(tmp_path / name, data, **options)
        return read(tmp_path / name)

    return save_and_read


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_image_is_read_as_it_is_displayed(rng, tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(rng.integers(0, 256, (8, 16, 3), np.uint8)).save(
        path := tmp_path / f"a{suffix}", exif=exif
    )
    with Image.open(path) as image:
        displayed = np.array(ImageOps.exif_transpose(image))
    np.testing.assert_array_equal(read(path).data, displayed)


@pytest.mark.parametrize("dtype", ["i1", "i2", ">i2", "u4", "i4", "f2", "f4", "f8"])
@pytest.mark.parametrize("compression", [None, "lzw", "deflate", "packbits"])
def test_tiff_of_every_number_type(tiff, rng, tmp_path, dtype, compression):
    values = (rng.integers(0, 200, (5, 6, 7)) - (0 if dtype == "u4" else 100)).astype(dtype)
    scan = tiff(values, compression=compression, rowsperstrip=4)
    np.testing.assert_array_equal(scan.data, np.moveaxis(values, 0, 2))
    np.testing.assert_array_equal(tifffile.imread(write(scan, tmp_path / "b.tif")), values)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_white_is_zero_is_kept_as_stored(tiff, rng, tmp_path, dtype):
    values = rng.integers(0, 256, (6, 7)).astype(dtype)
    with tifffile.TiffFile(write(tiff(values, photometric="miniswhite"), tmp_path / "b.tif")) as result:
        assert result.pages[0].photometric == tifffile.PHOTOMETRIC.MINISWHITE
        np.testing.assert_array_equal(result.asarray(), values, strict=True)
    np.testing.assert_array_equal(as_mask(tiff(values > 200)).data, values > 200)


@pytest.mark.parametrize("variant", ["imagej", "ome"])
@pytest.mark.parametrize(
    ("axes", "shape", "order"),
    [
        ("ZYX", (3, 6, 7), (1, 2, 0)),
        ("ZCYX", (5, 2, 6, 7), (2, 3, 0, 1)),
        ("TZYX", (2, 5, 6, 7), (2, 3, 1, 0)),
        ("TYX", (5, 6, 7), (1, 2, 0)),
        ("ZYXS", (5, 6, 7, 3), (1, 2, 0, 3)),
    ],
)
def test_named_axes_are_read_and_written_back(tiff, rng, tmp_path, variant, axes, shape, order):
    values = rng.integers(0, 256, shape, np.uint8)
    scan = tiff(values, metadata={"axes": axes}, **{variant: True})
    expected = values.transpose(order)
    np.testing.assert_array_equal(scan.data, expected if "Z" in axes else expected[:, :, None])
    with tifffile.TiffFile(write(scan, tmp_path / "b.tif")) as result:
        assert result.series[0].axes == axes
        np.testing.assert_array_equal(result.asarray(), values)


@pytest.mark.parametrize(
    "options",
    [
        {"imagej": True, "resolution": (4, 2), "metadata": {"unit": "micron", "spacing": 3}},
        {"ome": True, "metadata": {"PhysicalSizeX": 0.25, "PhysicalSizeY": 0.5, "PhysicalSizeZ": 3}},
    ],
)
def test_spacing_is_read_and_follows_added_slices(tiff, tmp_path, options):
    options = options | {"metadata": options["metadata"] | {"axes": "ZYX"}}
    scan = tiff(np.zeros((5, 6, 7), np.uint16), **options)
    assert describe_scan(scan)["spacing"] == "0.0005 × 0.00025 × 0.003 mm"
    finer = from_stack(np.repeat(to_stack(scan, "axial"), 2, 1)[:, :-1], scan, "axial")
    assert read(write(finer, tmp_path / "b.tif")).spacing == pytest.approx((0.5e-3, 0.25e-3, 1.5e-3))
    assert tiff(np.zeros((6, 7), np.uint8), resolution=(72, 72), resolutionunit="inch").spacing == (1, 1)


def test_imagej_calibration_and_lookup_table(tiff):
    def read_calibrated(function):
        text = f"ImageJ=1.54f\ncf={function}\nc0=-32768.0\nc1=1.0\n"
        return tiff(np.array([[31768, 33000]], np.uint16), description=text, metadata=None)

    np.testing.assert_array_equal(read_calibrated(0).data, np.array([[-1000, 232]], np.int16), strict=True)
    with pytest.raises(InputError, match="not a straight line"):
        read_calibrated(4)
    values, table = np.array([[0, 1, 200]], np.uint8), np.zeros((3, 256), np.uint16)
    table[0] = np.arange(256) * 257
    assert tiff(values, imagej=True, colormap=table).data.tolist() == values.tolist()
    red = tiff(values, colormap=table)
    assert (red.data[0, 2].tolist(), as_mask(red).data.tolist()) == ([200, 0, 0], values.tolist())


def test_stacks_of_every_layout(tiff, rng, tmp_path):
    values = rng.integers(0, 256, (5, 6, 7), np.uint8)
    for page in values:
        appended = tiff(page, "appended.tif", append=True)
    with_preview = tiff(values[0, ::2, ::2], "appended.tif", append=True, subfiletype=1)
    one_directory = tiff(values, imagej=True, truncate=True, metadata={"axes": "ZYX"})
    for scan in (appended, with_preview, one_directory):
        np.testing.assert_array_equal(scan.data, np.moveaxis(values, 0, 2))
    with pytest.raises(InputError, match="pages of equal shape"):
        tiff(values[0, :3], "appended.tif", append=True)
    with pytest.raises(InputError, match="at most one axis besides"):
        tiff(np.zeros((2, 2, 2, 6, 7), np.uint8), imagej=True)
    with pytest.raises(InputError, match="8-bit colour"):
        tiff(np.zeros((6, 7, 3), np.uint16), photometric="rgb")


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize(
    ("paint", "canvas", "label"),
    [
        ([0, 0, 0, 255], [0, 0, 0, 0], 255),
        ([255, 0, 0, 100], [0, 0, 0, 0], 255),
        ([255, 255, 255, 255], [255, 255, 255, 0], 255),
        ([2, 2, 2, 255], [255, 255, 255, 0], 2),
        ([0, 255], [255, 0], 255),
        ([1, 1, 1, 0], [0, 0, 0, 0], 1),
    ],
)
def test_a_mask_painted_on_a_transparent_layer(tmp_path, suffix, paint, canvas, label):
    inside = np.eye(4, 5, dtype=bool)
    (tmp_path / "stack").mkdir()
    for number, painted in enumerate([inside, inside & False]):
        pixels = np.where(painted[..., None], paint, canvas).astype(np.uint8)
        Image.fromarray(pixels).save(tmp_path / "stack" / f"{number}{suffix}")
    np.testing.assert_array_equal(as_mask(read(tmp_path / "stack" / f"0{suffix}")).data, inside * label)
    np.testing.assert_array_equal(
        as_mask(read(tmp_path / "stack")).data, np.dstack([inside * label, 0 * inside])
    )


def test_an_image_under_another_formats_suffix(rng, tmp_path):
    values = rng.integers(0, 256, (6, 7), np.uint8)
    for name, image_format in (("a.png", "TIFF"), ("a.tif", "PNG"), ("a.jpg", "PNG")):
        Image.fromarray(values).save(tmp_path / name, image_format)
        np.testing.assert_array_equal(read(tmp_path / name).data, values)
