import json
import subprocess
import sys

import numpy as np
import pytest
from medpy.metric import binary
from skimage.metrics import structural_similarity

from fastdiff.errors import InputError
from fastdiff.evaluation import evaluate


def to_expected_psnr(span, error):
    return pytest.approx(20 * np.log10(span / error), abs=1e-3)


def test_ct_scores_by_case_as_a_mean_and_for_the_baseline(save, tmp_path, ct):
    for name, error in [("a", 10), ("b", 40)]:
        save(f"truth/{name}.nii", ct)
        save(f"out/{name}.nii.gz", ct + error)
        save(f"low/{name}.nii", ct + 100)
    summary = evaluate(tmp_path / "out", tmp_path / "truth", baseline=tmp_path / "low")

    scaled = (ct + 1024) / 4095
    ssim = np.mean([structural_similarity(s + 10 / 4095, s, data_range=1) for s in np.moveaxis(scaled, 2, 0)])
    first, mean = summary["cases"]["a"], summary["mean"]
    assert (first["psnr"], first["ssim"], first["mae"]) == (
        to_expected_psnr(4095, 10),
        pytest.approx(ssim, abs=1e-5),
        10,
    )
    assert (mean["psnr"], mean["mae"]) == (to_expected_psnr(4095, 20), 25)
    assert (mean["baseline"]["psnr"], first["baseline"]["mae"]) == (to_expected_psnr(4095, 100), 100)
    assert summary["settings"] == {"masks": False, "intensity": "ct", "axis": "axial"}
    assert json.loads(json.dumps(summary, allow_nan=False)) == summary


def test_scans_are_compared_in_world_space(save, ct):
    swapped_and_flipped = np.array([[0, -1, 0, 23], [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1.0]])
    result = save("result.nii", ct[::-1].transpose(1, 0, 2), affine=swapped_and_flipped)
    assert evaluate(result, save("truth.nii", ct))["mean"] == {"psnr": 100, "ssim": 1, "mae": 0}


def test_slices_follow_the_axis(save, ct):
    result = ct.copy()
    result[..., 0] += 60
    paths = save("result.nii", result), save("truth.nii", ct)
    assert evaluate(*paths)["mean"]["psnr"] == to_expected_psnr(4095, 60)
    assert evaluate(*paths, axis="coronal")["mean"]["psnr"] == to_expected_psnr(4095, 60 / 6**0.5)


def test_relative_ignores_a_gain_and_shared_does_not(save, ct):
    mri = np.where(ct > -1000, 400, 0)
    paths = save("result.nii", mri / 2), save("truth.nii", mri)
    relative, shared = evaluate(*paths), evaluate(*paths, intensity="shared")
    assert (relative["settings"]["intensity"], relative["mean"]["psnr"], relative["mean"]["mae"]) == (
        "relative",
        100,
        0,
    )
    assert shared["settings"]["intensity"] == "shared"
    assert shared["mean"]["psnr"] == to_expected_psnr(400, 200 * np.mean(mri > 0) ** 0.5)
    assert shared["mean"]["mae"] == pytest.approx(mri.mean() / 2)


def test_a_later_case_can_change_the_intensity_of_all(save, tmp_path, ct):
    for name, truth in [("a", ct), ("b", ct + 1000)]:
        save(f"truth/{name}.nii", truth)
        save(f"out/{name}.nii", truth + 30)
    directories = tmp_path / "out", tmp_path / "truth"
    assert evaluate(*directories) == evaluate(*directories, intensity="relative")


def test_each_volume_of_a_series_has_its_own_scale(save, ct):
    series = np.stack([ct + 1000, 5 * (ct + 1000)], -1)
    paths = save("result.nii", series * [2, 0.25]), save("truth.nii", series)
    assert evaluate(*paths)["mean"]["psnr"] == 100
    assert evaluate(*paths, intensity="0:1")["mean"]["mae"] == pytest.approx(np.mean(series * [1, 0.75]))


def test_colour_images_do_not_overflow(save):
    truth = np.full((12, 16, 3), 100)
    mean = evaluate(save("result.png", truth - [5, 10, 20]), save("truth.png", truth))["mean"]
    assert (mean["psnr"], mean["mae"]) == (to_expected_psnr(255, 10), pytest.approx(35 / 3))
    with pytest.raises(InputError, match=r"grey\.png: expected a colour image"):
        evaluate(save("grey.png", truth[..., 0]), save("truth.png", truth))


def test_every_bad_case_is_listed_at_once(save, tmp_path, ct):
    for name in ["good", "unpaired", "moved", "nan", "short", "truncated"]:
        save(f"truth/{name}.nii", ct)
    save("out/good.nii", ct)
    save("out/moved.nii", ct, spacing=(1, 1, 2))
    save("out/nan.nii", ct * np.nan)
    save("out/short.nii", ct[1:])
    truncated = save("out/truncated.nii", ct)
    truncated.write_bytes(truncated.read_bytes()[:1000])
    with pytest.raises(InputError, match=r"(?s)5 problems.*unpaired.*moved.*nan\.nii.*short.*truncated"):
        evaluate(tmp_path / "out", tmp_path / "truth", report=tmp_path / "report.html", align="exact")
    assert not (tmp_path / "report.html").exists()


def make_block(label=1, shift=0):
    mask = np.zeros((20, 16, 10))
    mask[4:12, 4:12, 2 + shift : 6 + shift] = label
    return mask


def test_masks_score_by_label_in_millimetres(save):
    truth, result, spacing = make_block(), make_block(shift=1), (0.5, 0.8, 3)
    truth[15:, :3] = 4
    summary = evaluate(save("a.nii", result, spacing), save("b.nii", truth, spacing), masks=True)
    case = summary["cases"]["a"]
    distance = binary.hd95(result == 1, truth == 1, spacing)
    diagonal = np.linalg.norm(np.multiply(truth.shape, spacing))
    assert case["labels"]["1"] == pytest.approx({"dice": 0.75, "iou": 0.6, "hd95": distance})
    assert case["labels"]["4"] == pytest.approx({"dice": 0, "iou": 0, "hd95": diagonal})
    assert (case["dice"], case["hd95"]) == pytest.approx((0.375, (distance + diagonal) / 2))
    assert summary["settings"]["hd95_units"] == "mm"
    json.dumps(summary, allow_nan=False)


def score_masks(save, cases):
    for name, (result, truth) in cases.items():
        paths = save(f"out/{name}.png", result[..., 3]), save(f"truth/{name}.png", truth[..., 3])
    return evaluate(paths[0].parent, paths[1].parent, masks=True)


def test_binary_masks_match_whatever_stands_for_true_and_missed_cases_count(save):
    cases = {
        "a_empty": (make_block(0), make_block(0)),
        "b_invented": (make_block(1), make_block(0)),
        "c_found": (make_block(1), make_block(255)),
        "d_missed": (make_block(0), make_block(255)),
    }
    summary = score_masks(save, cases)
    assert [case["dice"] for case in summary["cases"].values()] == [1, 0, 1, 0]
    assert summary["mean"]["hd95"] == pytest.approx(np.hypot(20, 16) / 2)
    assert list(summary["mean"]["labels"]) == ["255"]
    assert (summary["settings"]["binary"], summary["settings"]["hd95_units"]) == (True, "pixels")


def test_a_wrong_class_is_wrong_even_when_it_is_alone_in_its_case(save):
    summary = score_masks(save, {"a": (make_block(1), make_block(2)), "b": (make_block(1), make_block(1))})
    assert [case["dice"] for case in summary["cases"].values()] == [0, 1]


def test_datasets_with_no_common_label_are_rejected(save):
    with pytest.raises(InputError, match=r"a\.png: expected the truth's labels, \[1, 2\]"):
        score_masks(save, {"a": (make_block(255), make_block(2)), "b": (make_block(255), make_block(1))})


def test_a_probability_map_is_not_a_mask(save):
    with pytest.raises(InputError, match=r"soft\.nii: expected a mask of integer labels"):
        evaluate(save("soft.nii", make_block(0.7)), save("truth.nii", make_block()), masks=True)


def test_real_low_dose_ct(shared):
    mean = evaluate(shared / "data/ct/test/low", shared / "data/ct/test/full")["mean"]
    assert mean["psnr"] == pytest.approx(42.19955, abs=1e-4)  # from nibabel and scikit-image alone


def test_importing_loads_neither_torch_nor_matplotlib():
    code = "import sys, fastdiff.evaluation; sys.exit('torch' in sys.modules or 'matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
