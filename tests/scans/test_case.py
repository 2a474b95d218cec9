from dataclasses import replace

import nibabel
import numpy as np
import pytest

from fastdiff import InputError, Scan, read, write
from fastdiff.scans.case import load_case, summarise_notes
from fastdiff.scans.pairing import pair_cases
from tests.scans.synthetic import make_affine, make_anatomy, make_pair, make_ramp


@pytest.mark.parametrize("seed", range(6))
def test_resampling_puts_each_value_at_its_position_in_the_patient(seed):
    rng = np.random.default_rng(seed)
    uneven = [np.array([0, 0.6, 1.2, 2.6, 4.0]) if seed % 3 == 1 else None]
    uneven.append(np.r_[np.arange(10) * 0.5, np.linspace(6, 19, 10)] if seed % 3 == 2 else None)
    grid = make_ramp(
        (9, 8, 5), make_affine(rng.uniform(0.9, 1.2, 3), (4, 4, 4), rng.uniform(-8, 8, 3)), uneven[0]
    )
    case = load_case(
        {"a": grid, "b": make_ramp((24, 22, 20), make_affine((1, 1.1, 0.9)), uneven[1])}, (), "header"
    )
    np.testing.assert_allclose(case.scans["b"].data, grid.data, atol=0.02)
    assert case.valid_mask is None and "resampled b" in case.notes[0]


def test_resampling_keeps_detail_and_adds_no_ringing():
    """Linear interpolation at half a voxel keeps 71% of a wave that is four voxels long."""
    values = np.r_[np.sin(np.pi / 2 * np.arange(40)) + 1, np.zeros(20)][:, None, None] * np.ones((1, 4, 4))
    grid = Scan(values[1:], make_affine(1, (0.5, 0, 0)))
    actual = load_case({"a": grid, "b": Scan(values, make_affine(1))}, (), "header").scans["b"].data
    assert actual[8:32].std() > 0.95 * values[8:32].std()
    assert actual.min() == 0 and not actual[42:].any()


def test_scans_on_one_grid_are_unchanged_even_if_one_moved():
    first = make_anatomy((40, 40, 12), make_affine((2, 2, 3)))
    moved = first.with_data(np.roll(first.data, 2, 0))
    case = load_case({"input": first, "target": moved}, (), "auto")
    assert np.array_equal(case.scans["target"].data, moved.data) and not case.notes


def test_a_mask_keeps_its_labels_and_moves_with_the_image_that_it_was_drawn_on():
    grid, other = make_pair(make_affine(1, (5, -3, 0)))
    mask = other.with_data(np.where(other.data < 1, 7, 0))
    case = load_case({"a": grid, "mask": mask, "b": other}, ["mask"], "rigid")
    labels, inside = case.scans["mask"].data, case.coverage_mask[..., 0, 0]
    assert np.unique(labels).tolist() == [0, 7] and ((labels > 0) == (grid.data > 500))[inside].mean() > 0.92
    assert all("moved it by 5." in note or "moved it by 6." in note for note in case.notes[:2])


@pytest.mark.parametrize("diagonal", [(1, 1, 1), (-1, -1, 1), (0.8, 1.1, 2.5)])
def test_a_mask_saved_without_its_position_pairs_by_index_or_is_rejected(volume, tmp_path, diagonal):
    labels, default = volume.data > 500, make_affine(diagonal)
    case = load_case({"a": volume, "mask": Scan(labels, default)}, ["mask"], "rigid")
    assert np.array_equal(case.scans["mask"].data, labels) and "by voxel index" in case.notes[0]
    for image, data in [
        (volume, labels.T),
        (read(write(volume, tmp_path / "dicom")), labels),
        (Scan(volume.data, make_affine(diagonal, (1, 0, 0))), labels),
    ]:
        with pytest.raises(InputError, match="affine is a default one"):
            load_case({"a": image, "mask": Scan(data, default)}, ["mask"], "header")


def test_voxels_outside_a_field_of_view_or_in_a_slice_that_only_one_lacks_are_invalid():
    whole = make_ramp((8, 8, 6), make_affine(1))
    whole.data[..., 0] = 0
    part = Scan(whole.data[2:].copy(), make_affine(1, (2, 0, 0)))
    part.data[..., 3] = 0
    expected = np.ones((8, 8, 6), bool)
    expected[:2] = expected[..., 3] = False
    assert np.array_equal(load_case({"a": whole, "b": part}, (), "header").valid_mask[..., 0, 0], expected)


def test_padding_is_invalid():
    first = make_ramp((8, 8, 3), make_affine(1))
    padded = replace(first, data=np.where(first.data < 9, -3024, first.data), padding=(-3024, -3024))
    assert np.array_equal(
        load_case({"a": first, "b": padded}, (), "exact").valid_mask[..., 0, 0], first.data >= 9
    )


def test_an_alignment_error_names_both_files(tmp_path):
    for name, shift in {"a": 0, "far": 7.5, "near": 1}.items():
        image = nibabel.Nifti1Image(np.ones((8, 8, 8), np.int16), make_affine(1, (shift, 0, 0)))
        nibabel.save(image, tmp_path / f"{name}.nii")
    nibabel.save(nibabel.AnalyzeImage(np.ones((9, 8, 8), np.int16), None), tmp_path / "analyze.hdr")
    for name, alignment, cause in [
        ("far.nii", "header", "overlap"),
        ("far.nii", "rigid", "overlap"),
        ("near.nii", "exact", "apart"),
        ("analyze.hdr", "header", "position"),
    ]:
        with pytest.raises(InputError, match=cause) as raised:
            load_case({"a": tmp_path / "a.nii", "b": tmp_path / name}, (), alignment)
        assert name in str(raised.value) and "a.nii" in str(raised.value)


@pytest.mark.parametrize("alignment", ["exact", "header", "rigid"])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"PatientID": "SECRET-8"}),
        ({"PatientID": ""}, {"PatientName": "Secretother"}),
        ({"PatientBirthDate": "19510203"}, {"PatientBirthDate": "19620304"}),
        ({"PatientSex": "F"}, {"PatientSex": "M"}),
    ],
)
def test_series_of_two_patients_are_rejected_without_showing_identifiers(
    make_series, stored, first, second, alignment
):
    sources = {"a": make_series(stored, "a", **first), "b": make_series(stored, "b", **second)}
    with pytest.raises(
        InputError, match=rf"expected the same patient.*{next(iter(second))} differs"
    ) as raised:
        load_case(sources, (), alignment)
    assert not any(word in str(raised.value).lower() for word in ("secret", "1951", "1962"))


@pytest.mark.parametrize("tags", [{"PatientName": "Married"}, {"PatientID": "", "PatientName": "Anonymous^"}])
def test_a_changed_or_removed_name_is_the_same_patient(make_series, stored, tags):
    sources = {"a": make_series(stored, "a"), "b": make_series(stored, "b", **tags)}
    assert not load_case(sources, (), "header").notes


def test_positions_in_another_frame_of_reference_are_registered_or_rejected(tmp_path):
    """Each series that is written from an array gets a new FrameOfReferenceUID."""
    fixed = make_anatomy((44, 44, 14), make_affine((2, 2, 3)))
    scans = {
        "fixed": fixed,
        "shifted": replace(fixed, affine=make_affine((2, 2, 3), (0, 8, 0))),
        "same grid": make_anatomy(fixed.shape, fixed.affine, make_affine(1, (6, 0, 0))),
    }
    paths = {name: write(scan, tmp_path / name) for name, scan in scans.items()}
    for name in ("shifted", "same grid"):
        case = load_case({"a": paths["fixed"], "b": paths[name]}, (), "rigid")
        valid = True if case.valid_mask is None else case.valid_mask
        assert abs(case.scans["a"].voxels - case.scans["b"].voxels).mean(where=valid) < 5
    with pytest.raises(InputError, match="FrameOfReferenceUID"):
        load_case({"a": paths["fixed"], "b": paths["shifted"]}, (), "header")


def test_notes_that_differ_only_in_numbers_are_one_line():
    notes = {f"p{n}": [f"moved input 2 by {1.5 * n:.1f} mm", "kept target"] for n in range(25)}
    notes["p3"].append("deformed by 2.0 mm")
    assert summarise_notes(notes) == [
        "25 cases: moved input 2 by 0.0–36.0 mm (largest in p24)",
        "25 cases: kept target",
        "p3: deformed by 2.0 mm",
    ]


def test_lists_pair_by_name_if_they_can_and_else_in_order(tmp_path):
    def pair_names(first, second):
        lists = {"a": [tmp_path / name for name in first], "b": [tmp_path / name for name in second]}
        cases = pair_cases(lists)[0].values()
        return [[path.relative_to(tmp_path).as_posix() for path in case.values()] for case in cases]

    assert pair_names(["p/t1.nii", "q/t1.nii"], ["q/t2.nii", "p/t2.nii"])[0] == ["p/t1.nii", "p/t2.nii"]
    assert pair_names(["x/q.nii", "x/p.nii"], ["y/p.nii", "y/q.nii"])[0] == ["x/q.nii", "y/q.nii"]
    assert pair_names(["q_ld.nii", "p_ld.nii"], ["q_fd.nii", "p_fd.nii"])[1] == ["p_ld.nii", "p_fd.nii"]
