"""Through-plane super-resolution, of one stack and of several."""

import re
from dataclasses import replace

import numpy as np
import pydicom
import pytest
from PIL import Image
from scipy import ndimage
from scipy.interpolate import CubicSpline

import fastdiff
from fastdiff import InputError, Scan
from fastdiff.inference.model import Model
from fastdiff.scans.geometry import reorient_voxels
from tests.phantoms import read_contents
from tests.thick_slices import (
    OBLIQUE,
    compute_gain_db,
    interpolate_cubic,
    make_blobs,
    make_pose,
    make_stack,
    make_thick_scan,
    thicken,
)

QUICK = {"iterations": 100, "device": "cpu"}
SHAPE = (49, 49, 49)
THIN = make_blobs(SHAPE)
AXIAL = make_thick_scan(THIN)
CORONAL_POSE, SAGITTAL_POSE = make_pose(SHAPE, (90, 0, 0)), make_pose(SHAPE, (0, 90, 0))
MOTION = make_pose(SHAPE, (2, -3, 1), (1.5, -2, 1))
CORONAL = make_stack(1.3 * THIN, CORONAL_POSE, MOTION)
SMALL_AXIAL = make_thick_scan(THIN[:25, :25, :25])
SMALL_CORONAL = make_stack(THIN[:25, :25, :25], make_pose((25, 25, 25), (90, 0, 0)))
INTERIOR = np.s_[6:-6, 6:-6, 6:-6]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return fastdiff.train("superres", input=AXIAL, out=tmp_path_factory.mktemp("superres") / "run", **QUICK)


@pytest.fixture(scope="module")
def single(model):
    return model.predict(AXIAL)


@pytest.fixture(scope="module")
def fused(model):
    return model.predict(AXIAL, CORONAL, fuse=True)


def compare_results(before, after):
    return compute_gain_db(before.data[INTERIOR], after.data[INTERIOR], THIN[INTERIOR])


def test_thin_slices_beat_cubic_evenly_and_explain_the_thick_ones(single):
    np.testing.assert_allclose(single.affine, OBLIQUE, atol=1e-6)
    assert compute_gain_db(interpolate_cubic(AXIAL.data), single.data, THIN) > 3
    assert (thicken(single.data) - AXIAL.data).std() < 0.02 * AXIAL.data.std()
    sharpness = np.diff(single.data, axis=0).std((0, 1)) / np.diff(THIN, axis=0).std((0, 1))
    assert np.ptp(sharpness[4:44].reshape(-1, 4).mean(0)) < 0.08


@pytest.mark.parametrize(("axes", "sign"), [((0, 1, 2), -1), ((2, 0, 1), 1), ((2, 0, 1), -1)])
def test_any_spacing_starts_at_the_first_stored_slice(model, single, axes, sign):
    voxels, affine = reorient_voxels(AXIAL, (AXIAL.affine * (1, 1, sign, 1))[:, [*axes, 3]])
    result = model.predict(Scan(voxels[..., 0, 0], affine), spacing=1.3)
    np.testing.assert_allclose(result.affine, affine * np.where(np.r_[axes, 3] == 2, 1.3 / 4, 1), atol=1e-6)
    expected = CubicSpline(np.arange(49), single.data[..., ::sign], 2)(1.3 * np.arange(37))
    assert abs(result.data.transpose(np.argsort(axes)) - expected)[..., 3:-3].mean() < 0.5


def test_gap_is_found_and_specified_thickness_overrides_it(model, caplog):
    thick = make_thick_scan(THIN, thickness=2, exponent=8)
    with caplog.at_level("INFO", "fastdiff"):
        estimated, specified = (model.predict(thick, thickness=x).data for x in (None, 6))
    (first, first_source), second = re.findall(r"([\d.]+) mm thick .*thickness (\w+)", caplog.text)
    assert float(first) < 3 and first_source == "estimated" and second == ("6", "specified")
    assert compute_gain_db(specified, estimated, THIN) > 2


def test_model_without_a_reconstruction_version_assumes_a_gaussian(model):
    stored = model.spec.task_config.model_dump(exclude={"reconstruction_version"})
    older = Model(model.spec.replace(task_config=type(model.spec.task_config)(**stored)), model.net)
    thick = make_thick_scan(THIN[:20, :20] - 100, thickness=2, exponent=8)
    np.testing.assert_allclose(thicken(older.predict(thick, unchecked=True).data), thick.data, atol=0.01)


def test_validation_does_not_adopt_a_contradicted_thickness(caplog):
    with caplog.at_level("INFO", "fastdiff"):
        fastdiff.superres(make_thick_scan(THIN, thickness=2, exponent=8), thickness=8, iterations=30)
    score, baseline = map(float, re.findall(r"([\d.]+) dB \(deconvolved input ([\d.]+) dB", caplog.text)[-1])
    assert "its edges suggest" in caplog.text and score < baseline


def test_non_negative_scan_stays_so_and_keeps_its_last_slice(model):
    activity = np.full((24, 24, 9), 0.01, np.float32)
    activity[9:14, 9:14, 4:6] = 30
    result = model.predict(Scan(activity, np.diag([1, 1, 4.999973, 1])), spacing=1, unchecked=True)
    assert result.shape[2] == 41 and result.data.min() >= 0


def test_label_map_gives_labels_without_a_minute_of_training(caplog):
    labels = np.array([0, 1, 4], np.uint8)[np.digitize(ndimage.gaussian_filter(THIN, 2), [110, 170])]
    with caplog.at_level("INFO", "fastdiff"):
        result = fastdiff.superres(Scan(labels[..., ::4], AXIAL.affine))
    assert result.data.dtype == np.uint8 and set(np.unique(result.data)) == {0, 1, 4}
    assert (result.data == labels).mean() > 0.9 and re.findall(r"Iteration (\d+)", caplog.text) == ["1"]


def test_real_thin_scans_can_be_the_target(tmp_path):
    thins = [make_blobs((40, 36, 41), seed) for seed in range(3)]
    inputs = [*map(make_thick_scan, thins[:2])]
    targets = [Scan(x[:, 2:, 1:], OBLIQUE @ make_pose(SHAPE, shift=(0, 2, 1))) for x in thins[:2]]
    model = fastdiff.train(
        "superres", input=inputs, target=targets, out=tmp_path / "a", align="header", **QUICK
    )
    thick = make_thick_scan(thins[2])
    assert compute_gain_db(interpolate_cubic(thick.data), model.predict(thick).data, thins[2]) > 3
    with pytest.raises(InputError, match="expected thinner slices"):
        fastdiff.train("superres", input=inputs, target=inputs, out=tmp_path / "b")


def test_each_further_stack_gains_despite_motion_and_gain(model, single, fused, caplog):
    np.testing.assert_allclose(fused.affine, single.affine)
    assert compare_results(single, fused) > 2
    sagittal = make_stack(1e-3 * THIN, SAGITTAL_POSE, np.linalg.inv(MOTION), exponent=8)
    with caplog.at_level("INFO", "fastdiff"):
        assert compare_results(fused, model.predict(AXIAL, CORONAL, sagittal, fuse=True)) > 1.5
    std, gain = map(float, re.findall(r"deviation ([\d.]+) mm, and a gain of ([\d.e-]+)", caplog.text)[1])
    assert (std, gain) == pytest.approx((1.22, 1e-3), rel=0.07)


@pytest.mark.parametrize(
    ("geometry", "min_gain"),
    [
        ({"pose": make_pose(SHAPE, (45, 20, 0))}, 1.2),
        ({"pose": make_pose(SHAPE, shift=(0, 0, 2))}, 0.8),
        ({"pose": CORONAL_POSE, "pixel_size": 1.6, "shape": (31, 31, 49)}, 0.2),
        ({"pose": CORONAL_POSE, "pixel_size": 0.7, "shape": (70, 70, 49)}, 2),
    ],
    ids=["oblique", "parallel", "coarse pixels", "fine pixels"],
)
def test_any_geometry_is_fused(model, single, geometry, min_gain):
    stack = make_stack(THIN, motion=make_pose(SHAPE, shift=(1, -0.5, 0.3)), **geometry)
    assert compare_results(single, model.predict(AXIAL, stack, fuse=True)) > min_gain


def test_unrelated_origin_is_registered(model, fused):
    far = replace(CORONAL, affine=make_pose(SHAPE, shift=(200, -90, 30)) @ CORONAL.affine)
    assert abs(compare_results(fused, model.predict(AXIAL, far, fuse=True))) < 0.1


def test_result_beyond_the_other_stacks_is_that_of_the_first_alone(model, single):
    result = model.predict(AXIAL, make_stack(THIN, CORONAL_POSE, shape=(24, 49, 49)), fuse=True)
    np.testing.assert_allclose(result.data[25:], single.data[25:], atol=1e-3)
    assert compute_gain_db(*(x[4:20] for x in (single.data, result.data, THIN))) > 2


@pytest.mark.parametrize("stack_index", [0, 1])
def test_displaced_slice_is_found_and_costs_little(model, fused, caplog, stack_index):
    stacks, jerk = [AXIAL, CORONAL], make_pose(SHAPE, (0, 3, 2), (2, -2, 1))
    moved = (
        make_stack(1.3 * THIN, CORONAL_POSE, jerk @ MOTION)
        if stack_index
        else make_stack(THIN, np.eye(4), jerk)
    )
    stacks[stack_index] = moved.with_data(np.where(np.arange(13) == 6, moved.data, stacks[stack_index].data))
    with caplog.at_level("INFO", "fastdiff"):
        assert compare_results(fused, model.predict(*stacks, fuse=True)) > -0.5
    assert re.findall(r"stack (\d) has slices.*less weight: .*\b7\b", caplog.text) == [str(stack_index + 1)]


def write_dicom(scan, directory, **attributes):
    fastdiff.write(replace(scan, data=scan.data.round(), modality="MR"), directory)
    for path in directory.iterdir():
        header = pydicom.dcmread(path)
        header.update({"SliceThickness": 3.5, "PatientID": "1"} | attributes)
        header.save_as(path)
    return directory


def test_dicom_is_fused_for_one_patient_only(cli, tmp_path):
    first, options = write_dicom(SMALL_AXIAL, tmp_path / "axial"), ("--fuse", "--out", tmp_path / "out")
    status, _, errors = cli(
        "superres", first, write_dicom(SMALL_CORONAL, tmp_path / "other", PatientID="2"), *options
    )
    assert status == 2 and "PatientID differs" in errors
    second = write_dicom(SMALL_CORONAL, tmp_path / "coronal")
    status, output, _ = cli("superres", first, second, *options, "--spacing", 2, "--iterations", 2)
    assert status == 0 and "3.5 mm thick and 4 mm apart (thickness from the header)" in output
    assert [pydicom.dcmread(path).SliceThickness for path in (tmp_path / "out").rglob("*.dcm")] == [2] * 13


def test_directories_are_paired_resumed_and_reported(cli, tmp_path):
    for name in ("<b>a", "b"):
        for directory, scan in (("axial", SMALL_AXIAL), ("coronal", SMALL_CORONAL)):
            fastdiff.write(scan, tmp_path / directory / f"{name}.nii")
    command = "superres", tmp_path / "axial", tmp_path / "coronal", "--fuse", "--out", tmp_path / "out"
    command += "--iterations", 1, "--spacing", 2, "--report", tmp_path / "report.html"
    assert cli(*command)[0] == 0
    page = (tmp_path / "report.html").read_text()
    assert page.count("<img") == 18 and "&lt;b&gt;a" in page and "stack 2 has moved by" in page
    (tmp_path / "out/b.nii").unlink()
    status, output, _ = cli(*command, "--resume")
    assert status == 0 and "Keeping 1 finished case" in output
    results = fastdiff.superres(
        [tmp_path / "axial", tmp_path / "coronal"], fuse=True, iterations=1, spacing=2
    )
    np.testing.assert_array_equal(fastdiff.read(tmp_path / "out/b.nii").data, results[1].data)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["a.nii", "--spacing", 4], "below the 4 mm"),
        (["a.nii", "--spacing", 0], "greater than 0"),
        (["a.nii", "--spacing", 1e-9], "limit"),
        (["a.nii", "--thickness", 40], "--thickness"),
        (["a.nii", "--report", "a.nii"], "ends in .html"),
        (["thin.nii"], "--spacing"),
        (["a.png"], "two or more slices"),
        (["a.nii", "--fuse"], "two or more stacks"),
        (["a.nii", "a.nii"], "--fuse"),
        (["a.nii", "contrast.nii", "--fuse"], "another contrast"),
        (["a.nii", "patient.nii", "--fuse"], "another patient"),
        (["a.nii", "series.nii", "--fuse"], "a series of 2 volumes"),
    ],
)
def test_errors_are_raised_before_training(cli, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    scans = {
        "a": AXIAL,
        "thin": Scan(THIN[:9, :9, :9]),
        "contrast": CORONAL.with_data(400 - CORONAL.data),
        "patient": Scan(thicken(make_blobs(SHAPE, 1)), CORONAL.affine),
        "series": Scan(np.stack([AXIAL.data] * 2, -1), AXIAL.affine),
    }
    for name, scan in scans.items():
        fastdiff.write(scan, f"{name}.nii")
    Image.new("L", (20, 20)).save("a.png")
    before = read_contents(tmp_path)
    status, output, errors = cli("superres", *arguments, "--out", "result.nii")
    assert status == 2 and cause in errors and "Training" not in output and read_contents(tmp_path) == before
