"""Which voxels are scored, and on which grid."""

from dataclasses import replace

import numpy as np
import pytest

from fastdiff import InputError, Scan, evaluate
from fastdiff.scans.formats.detection import Format
from fastdiff.scans.scan import Source


@pytest.fixture
def score(tmp_path):
    """With a report, which must handle every case too."""
    return lambda *collections, **options: evaluate(
        *collections, **options, report=tmp_path / "r.html", overwrite=True
    )


def make_scan(data, spacing=(1, 1, 1), origin=(0, 0, 0), **fields):
    affine = np.diag([*spacing, 1.0])
    affine[:3, 3] = origin
    return Scan(np.asarray(data, np.float32), affine, **fields)


def to_expected_psnr(span, errors):
    """Of errors shaped (I, J, slices)."""
    return pytest.approx(np.mean(10 * np.log10(span**2 / np.square(errors).mean((0, 1)))), abs=1e-3)


@pytest.mark.parametrize("intensity", [None, "shared"])
def test_a_pet_with_its_lesions_cut_off(score, intensity):
    truth = np.full((40, 40, 4), 2.0)
    truth[5:7, 5] = 30
    mean = score(make_scan(truth.clip(0, 2)), make_scan(truth), intensity=intensity)["mean"]
    assert (mean["psnr"], mean["mae"]) == (to_expected_psnr(2, truth - 2), pytest.approx(28 * 2 / 1600))


@pytest.mark.parametrize("intensity", [None, "shared"])
def test_a_z_scored_scan_with_wrong_negatives(score, intensity):
    truth = np.random.default_rng(0).standard_normal((20, 20, 4))
    result = np.where(truth < 0, 3 * truth, truth)
    mean = score(make_scan(result), make_scan(truth), intensity=intensity)["mean"]
    assert mean["psnr"] == to_expected_psnr(np.percentile(truth, 99.5), result - truth)


def test_a_fixed_range_clips_all_but_the_mae(score, ct):
    mean = score(
        make_scan(np.where(ct < -900, -3024, ct)), make_scan(np.where(ct < -900, -1024, ct)), intensity="ct"
    )
    assert (mean["mean"]["psnr"], mean["mean"]["mae"]) == (100, pytest.approx(2000 * np.mean(ct < -900)))


def test_a_result_on_another_grid_is_resampled_unless_that_is_forbidden(score):
    def make_ramp(shape, spacing, origin):
        x, y, z = (o + s * np.arange(n) for n, s, o in zip(shape, spacing, origin, strict=True))
        return make_scan(100 + 3 * x[:, None, None] + 2 * y[:, None] + 5 * z, spacing, origin)

    result, truth = (
        make_ramp((12, 12, 6), (2, 2, 2), (-2.5, -1, -1)),
        make_ramp((16, 16, 6), (1, 1, 1), (0, 0, 0)),
    )
    scores = score(result.with_data(result.data + 4), truth, intensity="0:1000")
    assert scores["mean"]["mae"] == pytest.approx(4, abs=1e-3)
    assert "resampled result onto the grid of truth by its header" in scores["notes"][0]
    with pytest.raises(InputError, match="expected the shape"):
        score(result, truth, align="exact")
    with pytest.raises(InputError, match="expected to overlap"):
        score(make_ramp((12, 12, 6), (2, 2, 2), (90, 0, 0)), truth)


def test_a_smaller_field_of_view_is_rejected_unless_the_region_excludes_the_rest(score, ct):
    part, truth, whole = make_scan(ct[6:18] + 10, origin=(6, 0, 0)), make_scan(ct), make_scan(ct + 30)
    for result, baseline, align in [(part, None, "header"), (part, None, "rigid"), (whole, part, "header")]:
        with pytest.raises(InputError, match=r"50.00% of the scored voxels.*--region overlap"):
            score(result, truth, baseline=baseline, align=align)
    scores = score(part, truth, baseline=whole, region="overlap")
    assert (scores["mean"]["mae"], scores["mean"]["baseline"]["mae"]) == pytest.approx((10, 30))
    assert scores["mean"]["psnr"] == to_expected_psnr(4095, np.full((1, 1, 1), 10))
    assert "50.0% of the voxels" in scores["notes"][1]
    assert score(part, truth, region=part.with_data(np.ones(part.shape)))["mean"]["mae"] == 10


def test_a_smaller_field_of_view_does_not_change_the_gain(score):
    truth = np.random.default_rng(0).uniform(1, 2, (16, 16, 4)) * np.arange(1, 17)[:, None, None]
    assert score(make_scan(3 * truth[:8]), make_scan(truth), region="overlap")["mean"]["psnr"] == 100


def test_what_a_mask_lacks_is_background(score):
    coarse = np.zeros((8, 8, 4))
    coarse[1:3, 2:6], coarse[3:7, 2:6] = 1, 4
    pair = make_scan(coarse[:4], (2, 2, 1), (0.5, 0.5, 0)), make_scan(coarse.repeat(2, 0).repeat(2, 1))
    for region, expected in [(None, {"1": 1, "4": 0.4}), ("overlap", {"1": 1, "4": 1})]:
        scores = score(*pair, masks=True, region=region)
        assert {name: one["dice"] for name, one in scores["mean"]["labels"].items()} == expected
    assert "50.0% of the truth's labelled voxels" in scores["notes"][2]


def test_frames_that_a_seg_omits_are_background_in_the_truth_too(score):
    labels = np.zeros((8, 8, 10))
    labels[2:6, 2:6] = 1
    truth = make_scan(labels[..., :6], source=Source(Format.DICOM_SEG))
    for source in (Source(), truth.source):
        result = make_scan(labels[..., 3:], origin=(0, 0, 3), source=source)
        assert score(result, truth, masks=True)["mean"]["dice"] == pytest.approx(2 * 3 / (6 + 7))


def test_blank_slices_are_excluded_in_the_truth_and_rejected_in_a_result(score, ct):
    result, truth = ct + 10, ct.copy()
    truth[..., :2] = 0
    scores = score(make_scan(result), make_scan(truth))
    assert scores["mean"]["mae"] == 10 and "33.3% of the voxels" in scores["notes"][0]
    result[..., :2] = 0
    assert score(make_scan(result), make_scan(truth))["mean"]["mae"] == 10
    with pytest.raises(InputError, match=r"is blank in slices that hold 33\.3% of the anatomy"):
        score(make_scan(result), make_scan(ct))
    assert score(make_scan(result), make_scan(ct), region="overlap")["mean"]["mae"] == 10
    assert score(make_scan(truth > 0), make_scan(ct > 0), masks=True)["mean"]["dice"] == pytest.approx(
        0.8, 0.01
    )


def test_padding_in_a_result_is_scored(score, ct):
    result = ct.copy()
    result[:2] = -2000
    scores = score(make_scan(result, padding=(-2000, -2000)), make_scan(ct))
    assert scores["mean"]["mae"] == pytest.approx(1000 * 2 / 24)


@pytest.mark.parametrize("seed", range(40))
def test_deleting_or_blanking_part_of_a_result_never_improves_its_score(seed):
    """The removed part has the largest error. A mask's errors are misses: erasing a false label is a gain."""
    rng, shape = np.random.default_rng(seed), (16, 14, 10)
    masks, axis = bool(seed % 2), rng.integers(3)
    length = rng.integers(1, shape[axis] // 2)
    part = (slice(None),) * axis + (
        slice(length) if (is_start := rng.random() < 0.5) else slice(-length, None),
    )
    is_removed = np.zeros(shape, bool)
    is_removed[part] = True
    truth = 500 + 100 * rng.random(shape)
    result = truth + rng.normal(0, np.where(is_removed, 30, 3))
    if masks:
        truth = (truth > 520) * rng.choice([1, 4], shape)
        result = truth * (rng.random(shape) > np.where(is_removed, 0.6, 0.05))
    kept = result[~is_removed].reshape(np.subtract(shape, length * np.eye(3, dtype=int)[axis]))
    damaged = [
        make_scan(kept, origin=is_start * length * np.eye(3)[axis]),
        make_scan(np.where(is_removed, 0, result)),
        make_scan(np.where(is_removed, 0, result), padding=(0, 0)),
    ]
    options = {"masks": True} if masks else {"intensity": rng.choice(["relative", "shared", "ct"])}
    before = evaluate(make_scan(result), make_scan(truth), **options)["mean"]
    signs = {"dice": 1, "iou": 1, "hd95": -1} if masks else {"psnr": 1, "ssim": 1, "mae": -1}
    for scan in damaged:
        try:
            after = evaluate(scan, make_scan(truth), **options)["mean"]
        except InputError as error:
            assert not masks and "--region overlap" in str(error)
        else:
            assert all(sign * after[key] <= sign * before[key] for key, sign in signs.items())


def test_padding_in_the_truth_is_not_scored(score, ct):
    truth = ct.copy()
    truth[:2] = -2000
    assert score(make_scan(ct + 10), make_scan(truth, padding=(-2000, -2000)))["mean"]["mae"] == 10


def test_a_region_narrows_images_and_masks(score, ct):
    region = np.zeros(ct.shape)
    region[4:10, :, 1:4] = 3
    scores = score(make_scan(ct + np.where(region, 10, 500)), make_scan(ct), region=make_scan(region))
    assert (scores["mean"]["mae"], scores["settings"]["region"]) == (10, "masks")
    assert scores["mean"]["psnr"] == to_expected_psnr(4095, np.full((1, 1, 1), 10))
    masks = make_scan((ct > -900) | (region == 0)), make_scan(ct > -900)
    assert score(*masks, masks=True, region=make_scan(region))["mean"]["dice"] == 1
    with pytest.raises(InputError, match="none of its voxels lies in the region"):
        score(make_scan(ct), make_scan(ct), region=make_scan(0 * ct))


def test_the_body_has_its_lungs_and_not_the_couch(score):
    truth, errors = np.full((48, 48, 3), -1000.0), np.full((48, 48, 3), 300.0)
    truth[8:40, 8:40], truth[16:32, 16:32], truth[:, 44:46] = 40, -850, 200
    errors[8:40, 8:40], errors[16:32, 16:32] = 0, 100
    scores = score(make_scan(truth + errors), make_scan(truth), region="body")
    assert scores["mean"]["mae"] == pytest.approx(100 * 16**2 / (32**2 - 4 * 3))  # opening rounds the corners
    with pytest.raises(InputError, match="needs a CT"):
        score(make_scan(truth), make_scan(truth, modality="MR"), region="body")


def test_a_series_takes_one_region_or_one_for_each_volume(score, tmp_path, ct):
    truth, inside = np.stack([ct] * 3, -1), ct > -900
    collections = make_scan(truth + np.where(inside[..., None], [10, 20, 60], 900)), make_scan(truth)
    assert score(*collections, region=make_scan(inside))["mean"]["mae"] == 30
    assert score(*collections, region=make_scan(inside[..., None] * [0, 1, 1]))["mean"]["mae"] == 40
    assert "Volume 3 " in (tmp_path / "r.html").read_text(encoding="utf-8")
    assert score(*collections, region=make_scan(inside[4:16], origin=(4, 0, 0)))["mean"]["mae"] == 30


def test_a_colour_image_takes_a_grey_region(score, save):
    truth, inside = np.full((12, 16, 3), 100), np.tri(12, 16, dtype=bool)
    result = save("a.png", truth + np.where(inside[..., None], [3, 6, 9], 90))
    assert score(result, save("b.png", truth), region=save("r.png", 255 * inside))["mean"]["mae"] == 6


def test_uneven_slices_are_compared_at_their_positions(score):
    heights = np.array([0, 4, 8, 12, 19, 26, 33])
    plane = np.add.outer(np.arange(8), np.arange(8))[..., None]
    truth = make_scan(plane + 10 * heights, (1, 1, 5.5), slice_positions=heights / 5.5)
    result = make_scan(plane + 10 * np.linspace(0, 33, 7) + 2, (1, 1, 5.5))
    assert score(result, truth, intensity="0:400")["mean"]["mae"] == pytest.approx(2, abs=1e-3)


@pytest.mark.parametrize(("first", "tilt", "distance"), [(0, 0, 4), (4, 0, 7), (0, 0.75, 5)])
def test_hd95_follows_uneven_and_tilted_slices(score, first, tilt, distance):
    grid = make_scan(
        np.zeros((4, 4, 7)), (1, 1, 5.5), slice_positions=np.array([0, 4, 8, 12, 19, 26, 33]) / 5.5
    )
    grid.affine[1, 2] = 5.5 * tilt
    result, truth = (replace(grid, data=np.zeros(grid.shape)) for _ in range(2))
    result.data[2, 2, first] = truth.data[2, 2, first + 1] = 1
    assert score(result, truth, masks=True)["mean"]["hd95"] == pytest.approx(distance)
