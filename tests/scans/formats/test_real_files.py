"""Files as scanners and tools save them, against the values of independent readers."""

import json
import shutil
import subprocess
from dataclasses import replace

import nibabel
import numpy as np
import pydicom
import pytest

from fastdiff.scans import align, choose_axis, choose_result_suffix, find, from_stack, read, to_stack, write
from tests.scans.formats.dicom.builders import run_dciodvfy

DICOM = [
    "dicom_ct_j2k_lossless.dcm",
    "dicom_ct_small.dcm",
    "dicom_enhanced_multiframe.dcm",
    "dicom_series_gantry_tilt/",
    "dicom_series_jpeg_lossless/",
    "dicom_series_rescale_slope/",
]
RADIOGRAPH = "dicom_monochrome1_j2k.dcm"
OTHERS = [
    "nifti_oblique_4d.nii.gz",
    "nifti_bigendian.nii",
    "nifti_scl_slope_4d.nii",
    "nifti2_4d.nii.gz",
    "nifti_qform_only_bigendian.nii.gz",
    "nifti_qform_only_4d_singleton.nii.gz",
    "analyze_pair/",
    "breast_mr.nrrd",
    "breast_mr_label.nrrd",
    "ct_head_2d.mha",
    "ct_16bit.png",
]


def require_tool(tool):
    return pytest.mark.skipif(not shutil.which(tool), reason=f"needs {tool}")


def read_entry(formats, entry):
    (path,) = find(formats / entry).values()
    return read(path)


def convert_via_stack(scan):
    axis = choose_axis(scan)
    return from_stack(to_stack(scan, axis).astype(np.float32), scan, axis)


def make_threshold_mask(scan):
    return scan.with_data(4 * (scan.data > scan.data.mean()) + (scan.data == scan.data.max()), mask=True)


@pytest.mark.parametrize("entry", [*DICOM, RADIOGRAPH, *OTHERS])
def test_reads_to_expected_values_and_writes_back_on_the_same_grid(formats, entry, tmp_path):
    readers = json.loads((formats / "expected.json").read_text())[entry]
    grid = readers.get("nibabel") or readers["simpleitk"]
    values = readers["pydicom"] if "mean" in readers.get("pydicom", {}) else grid
    scan = read_entry(formats, entry)
    assert [n for n in scan.shape if n > 1] == [n for n in grid["shape_xyz"] if n > 1]
    assert scan.spacing == pytest.approx(grid["spacing_xyz"][: len(scan.spacing)], abs=1e-4)
    actual = scan.data.min(), scan.data.max(), scan.data.mean(dtype=np.float64)
    assert actual == pytest.approx((values["min"], values["max"], values["mean"]), rel=1e-6, abs=1e-5)
    if "affine" in grid:
        np.testing.assert_allclose(scan.affine, grid["affine"], atol=1e-4)

    back = read(write(convert_via_stack(scan), tmp_path / f"out{choose_result_suffix(scan)}"))
    np.testing.assert_array_equal(back.data, scan.data)
    np.testing.assert_allclose(back.affine, scan.affine, atol=1e-6)
    assert (back.source.format, back.inverted) == (scan.source.format, entry == RADIOGRAPH)


def test_tilted_slices_keep_their_shear(formats):
    affine = read(formats / "dicom_series_gantry_tilt").affine
    normal = np.cross(affine[:3, 0], affine[:3, 1])
    assert affine[:3, 2] @ normal / np.linalg.norm(normal) == pytest.approx(4.0019, abs=1e-4)
    np.testing.assert_allclose(affine[:3, 2], [0, 0, 4.22], atol=1e-6)


@pytest.mark.parametrize("entry", [*DICOM, RADIOGRAPH])
def test_seg_reads_back_on_its_source(formats, entry, tmp_path):
    mask = make_threshold_mask(read(formats / entry))
    back = read(write(mask, tmp_path / "mask.dcm"))
    np.testing.assert_array_equal(align(back, mask).data, mask.data)


def test_enhanced_file_gains_slices(formats, tmp_path):
    scan = read(formats / "dicom_enhanced_multiframe.dcm")
    finer = from_stack(np.repeat(to_stack(scan, "axial"), 2, axis=1)[:, :-1] / 300, scan, "axial")
    back = read(write(finer, tmp_path / "finer.dcm"))
    assert back.spacing == pytest.approx((1.59, 1.61, 2.5))
    np.testing.assert_allclose(align(back, finer).data, finer.data, atol=1e-5)


def test_enhanced_frames_in_any_order(formats, tmp_path):
    scan, dataset = read(formats / DICOM[2]), pydicom.dcmread(formats / DICOM[2])
    order = [3, 0, 7, 1, 6, 2, 5, 4]
    dataset.PixelData = dataset.pixel_array[order].tobytes()
    dataset.PerFrameFunctionalGroupsSequence = [dataset.PerFrameFunctionalGroupsSequence[n] for n in order]
    dataset.save_as(tmp_path / "shuffled.dcm")
    shuffled = read(tmp_path / "shuffled.dcm")
    np.testing.assert_array_equal(shuffled.data, scan.data)
    for name, result in {"image.dcm": shuffled, "mask.dcm": make_threshold_mask(shuffled)}.items():
        np.testing.assert_array_equal(read(write(result, tmp_path / name)).data, result.data)


def run_dcm2niix(path, directory):
    directory.mkdir()
    alone = ["-s", "y"] if path.is_file() else []
    subprocess.run(["dcm2niix", "-f", "x", "-o", directory, *alone, path], check=True, capture_output=True)
    return nibabel.load(directory / "x.nii")


@require_tool("dcm2niix")
@pytest.mark.parametrize("entry", DICOM)
def test_dcm2niix_puts_a_result_on_its_sources_grid(formats, entry, tmp_path):
    scan = read(formats / entry)
    result = write(convert_via_stack(scan), tmp_path / f"out{choose_result_suffix(scan)}")
    before = run_dcm2niix(formats / entry, tmp_path / "before")
    after = run_dcm2niix(result, tmp_path / "after")
    assert np.abs((after.affine - before.affine) @ [*before.shape, 1]).max() < 1e-3
    np.testing.assert_allclose(after.get_fdata(), before.get_fdata(), atol=1e-4)


@require_tool("dcm2niix")
def test_dcm2niix_places_a_series_made_from_nifti(formats, tmp_path):
    scan = read(formats / "nifti_oblique_4d.nii.gz")
    image = run_dcm2niix(write(scan, tmp_path / "out"), tmp_path / "after")
    np.testing.assert_array_equal(align(read(image.get_filename()), scan).data, scan.data)


@require_tool("dciodvfy")
@pytest.mark.parametrize("entry", [*DICOM, RADIOGRAPH, "nifti_bigendian.nii"])
def test_results_add_no_validator_errors(formats, entry, tmp_path):
    scan = read(formats / entry)
    is_dicom = entry.startswith("dicom")
    translations = {name: replace(scan, modality=name, translated=True) for name in ("CT", "MR", "OT")}
    inherited = run_dciodvfy(formats / entry) if is_dicom else set()
    for name, result in {
        "image": convert_via_stack(scan),
        "mask": make_threshold_mask(scan),
        **translations,
    }.items():
        errors = run_dciodvfy(write(result, tmp_path / (name + choose_result_suffix(result) * is_dicom)))
        assert errors - inherited == set(), name
