"""JSON sidecars and gradient tables beside a volume."""

import json
from dataclasses import replace

import pytest

from fastdiff.errors import InputError
from fastdiff.scans import read, write


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b'{"SliceThickness": 2, "Modality": "MR"}', (2, "MR")),
        (b'\xef\xbb\xbf{"SliceThickness": "1.5", "Modality": "PET", "Note": "caf\xe9\t"}', (1.5, "PT")),
        (b'{"SliceThickness": "n/a", "Modality": ["CT"]}', (None, None)),
        (b'{"SliceThickness": NaN}', (None, None)),
        (b"[1, 2]", (None, None)),
    ],
)
def test_sidecar_gives_thickness_and_modality(volume, tmp_path, content, expected):
    (tmp_path / "a.json").write_bytes(content)
    scan = read(write(volume, tmp_path / "a.nii.gz"))
    assert (scan.slice_thickness, scan.modality) == expected


def test_truncated_sidecar_is_named_in_the_error(volume, tmp_path):
    (tmp_path / "a.json").write_text('{"SliceThickness": ')
    with pytest.raises(InputError, match=r"a\.json: expected valid JSON"):
        read(write(volume, tmp_path / "a.nii"))


def test_dicom_gives_thickness_until_super_resolved(make_series, stored):
    scan = read(make_series(stored))
    assert (scan.slice_thickness, replace(scan, super_resolved=True).slice_thickness) == (5, None)


def test_most_specific_applicable_bids_sidecar_takes_precedence(volume, tmp_path):
    path = write(volume, tmp_path / "sub-1/ses-a/anat/sub-1_ses-a_acq-fast_T1w.nii")
    (tmp_path / "dataset_description.json").write_text("{}")
    for name, thickness, expected in [
        ("T2w", 9, None),
        ("T1w", 1, 1),
        ("acq-slow_T1w", 9, 1),
        ("sub-1/sub-1_acq-fast_T1w", 2, 2),
        ("sub-1/ses-a/anat/sub-1_ses-a_acq-fast_T1w", 3, 3),
    ]:
        (tmp_path / f"{name}.json").write_text(json.dumps({"SliceThickness": thickness}))
        assert (read(path).slice_thickness, read(path).modality) == (expected, "MR")
