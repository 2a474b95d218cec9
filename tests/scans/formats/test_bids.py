"""A BIDS dataset as input, and a derivative as output."""

import json
import shutil
import subprocess

import nibabel
import numpy as np
import pytest

from fastdiff.errors import InputError
from fastdiff.scans import Scan, align, find, read, write
from fastdiff.scans.formats.bids import prepare_derivative
from tests.scans.formats.dicom.builders import make_translation

BVAL, BVEC = "0 1000 1000\n", "0 1 0\n0 0 1\n0 0 0\n"
CASES = ["sub-1_T1w", "sub-1_dwi", "sub-1_task-rest_bold", "sub-2_ses-a_T1w", "sub-2_ses-a_asl"]
ASL = {
    "ArterialSpinLabelingType": "PCASL",
    "PostLabelingDelay": 2,
    "LabelingDuration": 1.8,
    "BackgroundSuppression": False,
    "M0Type": "Absent",
    "TotalAcquiredPairs": 1,
    "RepetitionTimePreparation": 4,
    "MagneticFieldStrength": 3,
    "MRAcquisitionType": "3D",
    "EchoTime": 0.01,
}


@pytest.fixture
def dataset(tmp_path, rng):
    root = tmp_path / "dataset"
    volumes = {
        "sub-1/anat/sub-1_T1w": (),
        "sub-1/anat/sub-1_mod-T1w_defacemask": (),
        "sub-1/anat/sub-1_part-phase_T2starw": (),
        "sub-1/dwi/sub-1_dwi": (3,),
        "sub-1/func/sub-1_task-rest_bold": (2,),
        "sub-2/ses-a/anat/sub-2_ses-a_T1w": (),
        "sub-2/ses-a/perf/sub-2_ses-a_asl": (2,),
    }
    for name, volume_axis in volumes.items():
        image = nibabel.Nifti1Image(
            rng.normal(300, 20, (24, 24, 6, *volume_axis)).astype("f4"), np.diag([1, 1, 3, 1])
        )
        image.header.set_xyzt_units("mm", "sec")
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        image.to_filename(root / f"{name}.nii.gz")
    sidecars = {
        "dataset_description": {"Name": "Test", "BIDSVersion": "1.10.0"},
        "T1w": {"SliceThickness": 2.5, "EchoTime": 0.003},
        "sub-1/anat/sub-1_T1w": {"PatientName": "Secret", "FlipAngle": 9},
        "sub-1/anat/sub-1_part-phase_T2starw": {"Units": "arbitrary"},
        "task-rest_bold": {"TaskName": "rest", "RepetitionTime": 1, "SliceTiming": [n / 6 for n in range(6)]},
        "sub-2/ses-a/perf/sub-2_ses-a_asl": ASL,
    }
    for name, content in sidecars.items():
        (root / f"{name}.json").write_text(json.dumps(content))
    (root / "dwi.bval").write_text(BVAL)
    (root / "sub-1/dwi/sub-1_dwi.bvec").write_text(BVEC)
    (root / "sub-2/ses-a/perf/sub-2_ses-a_aslcontext.tsv").write_text("volume_type\ncontrol\nlabel\n")
    return root


def read_json(path):
    return json.loads(path.read_text())


def assert_valid(root):
    """The validator is PyPI's bids-validator-deno. Without it, only the tests' own assertions apply."""
    if validator := shutil.which("bids-validator-deno"):
        process = subprocess.run([validator, root], capture_output=True, text=True)
        assert process.returncode == 0, process.stdout


def test_denoising_a_dataset_writes_a_derivative(cli, trained, dataset):
    out = dataset / "derivatives/fastdiff"
    command = "predict", trained("denoise"), dataset, "--out", out, "--unchecked", "--removed"
    assert cli(*command)[0] == 0
    assert list(find(dataset)) == list(find(out)) == CASES
    description = read_json(out / "dataset_description.json")
    assert (description["DatasetType"], description["DatasetLinks"]) == ("derivative", {"source": "../.."})
    assert read_json(out / "sub-1/anat/sub-1_desc-denoise_T1w.json") == {
        "SliceThickness": 2.5,
        "EchoTime": 0.003,
        "FlipAngle": 9,
        "SkullStripped": False,
        "Description": "Made by a fastdiff model; not acquired",
        "Sources": ["bids:source:sub-1/anat/sub-1_T1w.nii.gz"],
    }
    assert [(out / f"sub-1/dwi/sub-1_dwi.{x}").read_text() for x in ("bval", "bvec")] == [
        BVAL,
        BVEC,
    ]
    assert (out / "sub-2/ses-a/perf/sub-2_ses-a_aslcontext.tsv").is_file()
    assert read(find(out)["sub-1_dwi"]).source.sidecars.gradient_files[".bval"] == BVAL.encode()
    assert_valid(out)
    assert "Keeping 5 finished" in "".join(cli(*command, "--resume")[1:])
    assert cli(*command, "--overwrite")[0] == 0


def test_superres_updates_the_slice_metadata(cli, dataset):
    out = dataset / "derivatives/thin"
    assert cli("superres", dataset / "sub-1/func", "--out", out, "--iterations", 2)[0] == 0
    metadata = read_json(out / "sub-1/func/sub-1_task-rest_desc-superres_bold.json")
    assert (metadata["SliceThickness"], metadata["RepetitionTime"], "SliceTiming" in metadata) == (
        1,
        1,
        False,
    )
    assert_valid(out)


def test_only_a_whole_dataset_or_a_derivatives_directory_selects_the_layout(dataset, tmp_path):
    cases = find(dataset)
    assert prepare_derivative(find(dataset / "sub-1/anat"), tmp_path / "flat", "denoise", "maps") == {}
    assert not (tmp_path / "flat").exists()
    bases = prepare_derivative(cases, tmp_path / "first", "denoise", "maps")
    write(read(cases["sub-1_T1w"]), f"{bases['sub-1_T1w']}.nii.gz")
    (chained,) = prepare_derivative(
        find(tmp_path / "first"), tmp_path / "second", "superres", "maps"
    ).values()
    assert chained == tmp_path / "second/sub-1/anat/sub-1_desc-denoiseSuperres_T1w"
    for other_dataset in (dataset, tmp_path / "second"):
        with pytest.raises(InputError, match="another BIDS dataset"):
            prepare_derivative(cases, other_dataset, "denoise", "maps")


def test_gradient_table_follows_only_the_same_volumes_and_axes(dataset, tmp_path):
    scan = read(dataset / "sub-1/dwi/sub-1_dwi.nii.gz")
    results = {
        "same": scan.with_data(scan.data + 1),
        "translated": make_translation(scan, "MR"),
        "mask": scan.with_data(scan.data > 300, mask=True),
        "first": scan.with_voxels(scan.voxels[..., :1, :], scan.affine, axes=3),
        "transposed": align(scan, Scan(scan.data.swapaxes(0, 1), scan.affine[:, [1, 0, 2, 3]])),
    }
    for name, result in results.items():
        write(result, tmp_path / f"out/{name}.nii")
    assert {file.name for file in (tmp_path / "out").iterdir() if file.suffix != ".nii"} == {
        "same.bval",
        "same.bvec",
    }


def test_gradient_table_of_another_scan_is_never_replaced(dataset, tmp_path):
    scan = read(dataset / "sub-1/dwi/sub-1_dwi.nii.gz")
    write(scan, tmp_path / "a.nii")
    write(scan, tmp_path / "a.nii.gz")
    (tmp_path / "a.bval").write_text("0 500 500\n")
    with pytest.raises(InputError, match=r"a\.bval, which belongs to a\.nii$"):
        write(scan, tmp_path / "a.nii.gz", overwrite=True)
