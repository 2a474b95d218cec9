from dataclasses import replace

import numpy as np
import pytest

from benchmarks.quality.alignment import draw_motion, iterate_pairs, measure_error
from fastdiff import InputError, Scan, evaluate, read
from fastdiff.scans.case import load_case
from fastdiff.scans.deformable import compute_jacobians, register_deformable
from fastdiff.scans.registration import measure_displacement, register_rigid
from fastdiff.scans.transforms import load_transforms, save_transforms, use_transform_cache
from tests.scans.synthetic import make_affine, make_anatomy, make_pair


@pytest.mark.parametrize("seed", range(3))
def test_motion_is_found_across_contrasts_from_any_origin(seed):
    rng = np.random.default_rng(seed)
    motion = make_affine(1, rng.uniform(-4, 4, 3), rng.uniform(-2, 2, 3))
    fixed, moving = make_pair(motion)
    header_error = make_affine(1, rng.normal(0, 30**seed, 3), rng.uniform(-10, 10, 3))
    moving = replace(moving, affine=header_error @ moving.affine)
    actual = register_rigid(moving, fixed)
    assert measure_displacement(np.linalg.solve(header_error @ motion, actual), fixed) < 0.6
    assert np.array_equal(actual, register_rigid(moving, fixed))


def test_a_correct_header_is_kept():
    fixed, moving = make_pair()
    assert register_rigid(moving, fixed) is None and register_rigid(fixed, moving) is None


def test_a_failure_names_its_cause():
    fixed, moving = make_pair(patient=1)
    periodic = Scan(np.tile(fixed.data[:8, :, :], (5, 1, 1)), fixed.affine)
    for scan, grid, cause in [
        (moving, fixed, "different patients"),
        (moving.with_data(np.zeros(moving.shape)), fixed, "a single value"),
        (Scan(periodic.data[:16], make_affine((2, 2, 3), (500, 0, 0))), periodic, "several positions"),
    ]:
        with pytest.raises(InputError, match=cause):
            register_rigid(scan, grid)


def test_moved_real_scans_are_registered_within_2_mm(shared):
    """`benchmarks.quality.alignment` has more motions of more scans."""
    rng, errors = np.random.default_rng(0), []
    pairs = list(iterate_pairs(shared / "data", "train"))
    for *paths, true_motion in pairs[2:4] + pairs[6:13] + pairs[-1:]:
        moving, fixed = map(read, paths)
        errors.append(measure_error(moving, fixed, true_motion, draw_motion(moving, rng)))
    assert len(errors) == 10 and np.isnan(errors).sum() <= 1 and np.nanmax(errors) < 2


def test_real_heads_of_two_patients_are_rejected_without_identifiers(shared):
    first, second = (read(shared / f"data/clinical/train/patient{n}/flair.nii.gz") for n in ("01", "03"))
    with pytest.raises(InputError, match="two patients"):
        register_rigid(*(replace(scan, data=scan.data[..., 4:12]) for scan in (first, second)))


def test_rigid_anatomy_is_not_deformed():
    fixed, moving = make_pair()
    assert register_deformable(moving, fixed, np.eye(4)) is None


def test_auto_deforms_only_the_target_without_folding_and_a_cache_repeats_it(tmp_path, monkeypatch):
    fixed, moving = make_pair(bend_mm=3)
    sources = {"input": fixed, "target": moving, "mask": moving.with_data(moving.data < 1)}
    with use_transform_cache(cache := {}):
        case = load_case(sources, ["mask"], "auto")
        rigid = load_case({"input": fixed, "input 2": moving}, (), "auto")
    save_transforms(tmp_path / "cache", cache)
    monkeypatch.delattr("fastdiff.scans.registration._Registration")
    with use_transform_cache(load_transforms(tmp_path / "cache")):
        cached = load_case(sources, ["mask"], "auto")
    assert compute_jacobians(next(iter(cache.values())).deformation.field).min() > 0.2
    assert "deformed it by" in case.notes[0] and "deformed" not in rigid.notes[0]
    agreements = [
        np.mean((x == 1) == (fixed.data > 500))
        for x in (case.scans["mask"].data, rigid.scans["input 2"].data < 1)
    ]
    assert 1 - agreements[0] < 0.6 * (1 - agreements[1])
    assert (
        np.array_equal(cached.scans["target"].data, case.scans["target"].data) and cached.notes == case.notes
    )


def test_evaluation_excuses_the_voxels_that_motion_costs_but_not_a_truncation():
    truth = make_anatomy((44, 44, 14), make_affine((2, 2, 3)))
    moved = make_anatomy((44, 44, 14), make_affine((2, 2, 3), (1, 0, 0)), make_affine(1, (4, 0, 0)))
    assert evaluate(moved, truth, align="rigid", intensity="shared")["mean"]["mae"] < 5
    with pytest.raises(InputError, match="--region overlap"):
        evaluate(replace(moved, data=moved.data[..., :8]), truth, align="rigid")


def test_evaluation_takes_the_deformation_from_the_image_and_not_from_the_result(tmp_path):
    image, truth = make_pair(bend_mm=3)
    correct = image.with_data(1 - np.tanh(image.data / 200 - 2.5))
    bent = make_anatomy(image.shape, image.affine, bend_mm=3)
    options = {"align": "deformable", "image": image, "intensity": "0:2", "report": tmp_path / "report.html"}
    scores = evaluate(correct, truth, baseline=bent.with_data(1 - np.tanh(bent.data / 200 - 2.5)), **options)
    by_header = evaluate(correct, truth, intensity="0:2", region="overlap")["mean"]["mae"]
    assert scores["mean"]["mae"] < 0.5 * min(by_header, scores["mean"]["baseline"]["mae"])
