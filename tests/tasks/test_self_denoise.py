"""`denoise`, from a scan alone."""

import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

import fastdiff
from fastdiff import InputError, Scan
from fastdiff.tasks import TASKS
from fastdiff.tasks.parts.self_denoising import denoiser

OBLIQUE = np.array([[0.96, -0.28, 0, 5], [0.28, 0.96, 0, -7], [0, 0, 3, 11], [0, 0, 0, 1]])
SHAPE = 64, 64, 6
DISK = np.hypot(*np.ogrid[-32:32, -32:32])[..., None].repeat(SHAPE[2], 2) < 24
INTERIOR = ndimage.binary_erosion(DISK, np.ones((9, 9, 1)))


def make_blobs(shape, seed=0, sigma=8):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).standard_normal(shape), sigma)
    return 100 * (1 + np.tanh(5 * field / field.std()))


def make_noise(shape, seed=1):
    return np.random.default_rng(seed).standard_normal(shape)


def compute_gain_db(before, after, truth, mask=Ellipsis):
    return 10 * np.log10(np.mean((before - truth)[mask] ** 2) / np.mean((after - truth)[mask] ** 2))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The network works in units of the noise, so one model serves scans of any noise level."""
    scan = Scan(make_blobs(SHAPE) + 100 + 10 * make_noise(SHAPE))
    return fastdiff.train(
        "denoise", input=scan, out=tmp_path_factory.mktemp("run"), iterations=60, device="cpu"
    )


def predict_values(model, values, modality=None, **options):
    return model.predict(Scan(values, modality=modality), unchecked=True, **options)


def test_correlated_noise_is_removed_and_a_small_lesion_is_kept(cli, tmp_path):
    clean = make_blobs((80, 80, 6)) + 300
    clean[20:60, 20:60] = 400
    lesion = np.hypot(*np.ogrid[-40:40, -40:40]) <= 2
    clean[lesion, 3] += 60
    added = ndimage.gaussian_filter(make_noise(clean.shape), (0.7, 0.5, 0))
    scan = Scan(clean + 15 * added / added.std(), OBLIQUE)
    fastdiff.write(scan, tmp_path / "scan.nii")
    options = "--iterations", 60, "--removed", "--noise-map", "--report", tmp_path / "report.html"
    status, output, _ = cli("denoise", tmp_path / "scan.nii", "--out", tmp_path / "clean.nii", *options)
    assert status == 0 and "the mean was kept" in output
    result, removed, sigma = (fastdiff.read(tmp_path / f"clean{x}.nii") for x in ("", "_removed", "_sigma"))
    gain = compute_gain_db(scan.data, result.data, clean)
    printed_score = int(re.search(r"in the anatomy: about (\d+)%", output)[1])
    assert gain > 3 and printed_score == pytest.approx(100 * (1 - 10 ** (-gain / 10)), abs=15)
    assert result.data[lesion, 3].mean() - 400 > 0.8 * (scan.data[lesion, 3].mean() - 400)
    assert np.median(sigma.data) == pytest.approx(15, rel=0.15)
    np.testing.assert_allclose(result.data + removed.data, scan.data, atol=1e-3)
    np.testing.assert_allclose(result.affine, scan.affine, atol=1e-6)
    report = (tmp_path / "report.html").read_text()
    assert report.count('alt="removed noise"') == report.count('alt="noise level"') == 3
    assert f"about {printed_score}%" in report and len(list(tmp_path.iterdir())) == 5


@pytest.mark.parametrize("sigma", [0.5, 30])
def test_each_scan_is_denoised_at_its_own_level(model, sigma):
    clean = make_blobs(SHAPE, 3) + 100
    noisy = clean + sigma * make_noise(SHAPE)
    assert compute_gain_db(noisy, predict_values(model, noisy).data, clean) > (4 if sigma > 1 else 0)


def test_quiet_air_does_not_weaken_the_denoising_of_the_anatomy(model):
    clean, sigma = (make_blobs(SHAPE) + 100) * DISK, np.where(DISK, 12, 2)
    noisy = np.hypot(clean + sigma * make_noise(SHAPE), sigma * make_noise(SHAPE, 2))
    gain, expected = (
        compute_gain_db(noisy, predict_values(model, x).data, clean, INTERIOR) for x in (noisy, noisy * DISK)
    )
    assert gain > 3 and gain == pytest.approx(expected, abs=0.3)


def test_only_magnitude_mri_loses_its_rician_bias(model):
    clean = np.where(make_blobs(SHAPE) > 100, 100.0, 10.0)
    noisy = np.hypot(clean + 10 * make_noise(SHAPE), 10 * make_noise(SHAPE, 2))
    dark = ndimage.maximum_filter(clean, 3) == 10
    assert noisy[dark].mean() > 15
    for options in ({"modality": "MR"}, {"noise": "rician"}):
        assert predict_values(model, noisy, **options).data[dark].mean() == pytest.approx(10, abs=1.5)
    for options in ({"modality": "PT"}, {"modality": "MR", "noise": "gaussian"}):
        assert predict_values(model, noisy, **options).data[dark].mean() == pytest.approx(
            noisy[dark].mean(), rel=0.05
        )


def test_low_counts_keep_their_mean(model):
    counts = np.random.default_rng(0).poisson(np.where(DISK, 40, 5)).astype(np.float32)
    result, dark = predict_values(model, counts).data, ~ndimage.binary_dilation(DISK, np.ones((9, 9, 1)))
    assert result[dark].mean() == pytest.approx(counts[dark].mean(), rel=0.05) and result.min() >= 0


def test_series_gains_from_its_other_volumes_and_keeps_a_transient(model):
    texture = 200 + 30 * make_noise((32, 32, 4, 1), 5)  # white, so no spatial filter can tell it from noise
    clean = texture + 0.2 * make_blobs((32, 32, 4))[..., None] * np.sin(np.arange(30))
    box = np.s_[8:11, 20:23, 1:3, 12:15]
    clean[box] += 20
    noisy = clean + 5 * make_noise(clean.shape)
    result, sigma = predict_values(model, noisy, noise_map=True)
    assert compute_gain_db(noisy, result.data, clean) > 5
    assert abs((result.data - clean)[box].mean()) < 0.3 * 20
    assert sigma.shape == clean.shape and np.median(sigma.data) == pytest.approx(5, rel=0.1)


def test_strength_scales_what_is_removed(model, caplog):
    noisy = (make_blobs(SHAPE) + 100 + 10 * make_noise(SHAPE)).astype(np.float32)
    full, half = predict_values(model, noisy).data, predict_values(model, noisy, strength=0.5).data
    np.testing.assert_allclose(half, (noisy + full) / 2, atol=1e-3)
    with caplog.at_level("INFO", "fastdiff"):
        np.testing.assert_array_equal(predict_values(model, noisy, strength=0).data, noisy)
    assert "Almost nothing was removed" in caplog.text


def test_sigma_and_region_replace_the_estimate():
    levels = np.where(DISK, 20, 4).astype(np.float32)
    scan = Scan(300 + levels * make_noise(SHAPE))

    def compute_noise_map(**options):
        return fastdiff.denoise(scan, iterations=1, noise_map=True, **options)[1].data

    np.testing.assert_allclose(compute_noise_map(sigma=7), 7)
    np.testing.assert_allclose(compute_noise_map(sigma=Scan(levels)), levels)
    region = Scan(ndimage.binary_erosion(DISK, np.ones((15, 15, 1))).astype(np.uint8))
    np.testing.assert_allclose(compute_noise_map(region=region), 20, rtol=0.15)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"sigma": -1}, "sigma: expected a positive number"),
        ({"sigma": Scan(-np.ones(SHAPE))}, "none negative"),
        ({"sigma": Scan(np.ones((5, 5, 5)))}, "expected"),
        ({"strength": 2}, "strength"),
        ({"noise": "pink"}, "noise"),
        ({"region": Scan(np.zeros(SHAPE, np.uint8))}, "voxels in the region"),
    ],
)
def test_invalid_options_are_rejected(options, cause):
    with pytest.raises(InputError, match=cause):
        fastdiff.denoise(Scan(make_noise(SHAPE)), **options)


def test_label_map_is_rejected():
    with pytest.raises(InputError, match="got a label map"):
        fastdiff.denoise(Scan((DISK * (1 + 3 * (make_blobs(SHAPE) > 100))).astype(np.uint8)))


def test_model_without_a_noise_level_channel_still_works(monkeypatch):
    """Models of format 3 have none."""
    recipes = TASKS["self-denoise"].recipes
    context = recipes["fast"].context.replace(noise_level=False)
    monkeypatch.setitem(recipes, "fast", replace(recipes["fast"], context=context))
    clean = make_blobs((40, 40, 4)) + 100
    noisy = clean + 10 * make_noise(clean.shape)
    assert compute_gain_db(noisy, fastdiff.denoise(Scan(noisy), iterations=30).data, clean) > 1


def test_tiles_leave_no_seam(model, monkeypatch):
    noisy = make_blobs((150, 70, 3)) + 100 + 10 * make_noise((150, 70, 3))
    expected = predict_values(model, noisy).data
    monkeypatch.setattr(denoiser, "_TILE_SIDE", 50)
    np.testing.assert_allclose(predict_values(model, noisy).data, expected, atol=0.5)


@pytest.mark.parametrize("channels", [(), (3,)])
def test_one_image_is_enough(tmp_path, channels):
    clean = np.multiply.outer(make_blobs((90, 70)), [0.9, 0.7, 0.5] if channels else 0.8) + 40
    noisy = (clean + 10 * make_noise(clean.shape)).clip(0, 255).round().astype(np.uint8)
    Image.fromarray(noisy).save(tmp_path / "a.png")
    result, sigma = fastdiff.denoise(tmp_path / "a.png", iterations=40, device="cpu", noise_map=True)
    assert compute_gain_db(noisy, result.data, clean) > 3
    assert np.median(sigma.data) == pytest.approx(10, rel=0.15)


def test_clean_scan_and_masked_background_are_unchanged(model):
    clean = make_blobs((48, 48, 6), sigma=6)
    assert abs(predict_values(model, clean).data - clean).mean() < 0.2
    masked = np.where(clean > 100, clean + 5 * make_noise(clean.shape), 0)
    outside = ndimage.binary_opening(masked == 0, np.ones((3, 3, 1)))
    assert not predict_values(model, masked).data[outside].any()


@pytest.mark.parametrize(
    "values", [np.full((20, 20, 3), 7.0), make_noise((5, 3)), make_noise((1, 70)), make_noise((9, 30, 2, 2))]
)
def test_degenerate_scans_keep_their_shape(values):
    result = fastdiff.denoise(Scan(values), iterations=2).data
    assert result.shape == values.shape and abs(result - values).max() < 1
