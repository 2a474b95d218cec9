"""ImageJ's and OME's calibration, from a source to its result."""

import numpy as np
import pytest
import tifffile

import fastdiff
from fastdiff.scans import Scan, align, read, to_stack, write
from tests.scans.formats.dicom.builders import upsample_slices

STACK = np.arange(5 * 6 * 7, dtype=np.uint16).reshape(5, 6, 7)


def read_ome_pixels(path):
    with tifffile.TiffFile(path) as file:
        return tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]


def save_imagej(path, **metadata):
    tifffile.imwrite(path, STACK, imagej=True, resolution=(1, 1), metadata={"axes": "ZYX"} | metadata)
    return path


@pytest.mark.parametrize(
    ("metadata", "has_geometry"),
    [({"unit": "mm", "spacing": 2}, True), ({"unit": "um"}, True), ({"unit": "inch"}, False), ({}, False)],
)
def test_calibrated_stack_has_geometry_and_pairs_by_shape(tmp_path, metadata, has_geometry):
    scan = read(save_imagej(tmp_path / "a.tif", **metadata))
    assert (
        scan.source.has_geometry == read(write(scan, tmp_path / "b.tif")).source.has_geometry == has_geometry
    )
    for other in (read(save_imagej(tmp_path / "c.tif", unit="cm")), Scan(STACK.T, np.diag([-3, -3, 3, 1]))):
        np.testing.assert_array_equal(align(other, scan).data, scan.data)


@pytest.mark.parametrize(("unit", "length"), [("mm", 1), ("um", 1e-3)])
def test_superres_makes_a_calibrated_stack_isotropic(rng, tmp_path, unit, length):
    pixels, metadata = (
        rng.integers(0, 999, (6, 48, 48), np.uint16),
        {"axes": "ZYX", "unit": unit, "spacing": 2},
    )
    tifffile.imwrite(tmp_path / "a.tif", pixels, imagej=True, resolution=(2, 2), metadata=metadata)
    result = read(write(fastdiff.superres(read(tmp_path / "a.tif"), iterations=2), tmp_path / "b.tif"))
    assert (result.shape, result.spacing) == ((48, 48, 21), pytest.approx([0.5 * length] * 3))


def test_isotropic_millimetre_result_stays_calibrated(tmp_path):
    result = upsample_slices(read(save_imagej(tmp_path / "a.tif", unit="mm", spacing=2)))
    with tifffile.TiffFile(write(result, tmp_path / "b.tif")) as file:
        assert (file.imagej_metadata["unit"], file.imagej_metadata["spacing"]) == ("mm", 1)


@pytest.mark.parametrize("name", ["b.ome.tif", "b.OME.TIFF"])
def test_ome_suffix_gives_ome_xml(tmp_path, name):
    scan = read(save_imagej(tmp_path / "a.tif", unit="um", spacing=3))
    pixels = read_ome_pixels(write(scan, tmp_path / name))
    assert (pixels["PhysicalSizeZ"], pixels["PhysicalSizeZUnit"]) == (3, "µm")
    assert "PhysicalSizeX" not in read_ome_pixels(write(Scan(STACK), tmp_path / f"array_{name}"))


def test_unknown_slice_spacing_is_not_invented(make_series, stored, tmp_path):
    metadata = {"axes": "ZYX", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
    tifffile.imwrite(tmp_path / "a.ome.tif", STACK, metadata=metadata)
    partial = read(tmp_path / "a.ome.tif")
    assert not partial.source.has_geometry
    uneven = read(make_series(stored, RescaleIntercept=0))
    uneven.slice_positions = np.array([0, 0.5, 1, 3])
    for index, scan in enumerate((partial, upsample_slices(partial), uneven)):
        pixels = read_ome_pixels(write(scan, tmp_path / f"{index}.tif"))
        assert pixels["PhysicalSizeY"] == 0.5 and "PhysicalSizeZ" not in pixels


def test_frame_interval_is_kept(tmp_path):
    scan = read(save_imagej(tmp_path / "a.tif", axes="TYX", finterval=250, tunit="ms"))
    ome_path = write(scan, tmp_path / "b.ome.tif")
    assert read_ome_pixels(write(read(ome_path), tmp_path / "c.tif"))["TimeIncrement"] == 0.25
    with tifffile.TiffFile(write(scan, tmp_path / "d.tif")) as file:
        assert file.imagej_metadata["finterval"] == 0.25


def test_directory_of_calibrated_slices_has_geometry(tmp_path):
    (tmp_path / "in").mkdir()
    for index, plane in enumerate(STACK):
        tifffile.imwrite(
            tmp_path / f"in/{index}.tif", plane, imagej=True, metadata={"unit": "mm", "spacing": 4}
        )
    result = read(write(upsample_slices(read(tmp_path / "in")), tmp_path / "out"))
    assert (result.source.has_geometry, result.spacing) == (True, (1, 1, 2))
    np.testing.assert_array_equal(to_stack(result, "axial")[0, ::2, 0], STACK)
