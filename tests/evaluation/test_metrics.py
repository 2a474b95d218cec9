import numpy as np
import pytest
from scipy import ndimage
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from fastdiff.evaluation import psnr, seam_ratio, ssim, texture_distance


def make_noisy_pair(shape, noise=0.05):
    rng = np.random.default_rng(0)
    truth = ndimage.uniform_filter(rng.random(shape), 3)
    return (truth + noise * rng.standard_normal(shape) * rng.random((*shape[:-2], 1, 1))).clip(0, 1), truth


@pytest.mark.parametrize("shape", [(7, 7), (3, 33, 20), (2, 2, 3, 16, 41)])
@pytest.mark.parametrize("noise", [0.002, 0.3])
def test_psnr_and_ssim_are_scikit_images_means_over_slices(shape, noise):
    result, truth = make_noisy_pair(shape, noise)
    slices = list(zip(result.reshape(-1, *shape[-2:]), truth.reshape(-1, *shape[-2:]), strict=True))
    for actual_score, reference_score, tolerance in [
        (psnr, peak_signal_noise_ratio, 1e-4),
        (ssim, structural_similarity, 1e-5),
    ]:
        expected = np.mean([reference_score(*pair, data_range=1) for pair in slices])
        assert actual_score(result, truth) == pytest.approx(expected, abs=tolerance)


def test_identical_slices_are_excluded_from_psnr():
    truth = np.zeros((4, 8, 8))
    result = truth + np.array([0, 0.1, 0.01, 1e-7])[:, None, None]
    assert psnr(result, truth) == pytest.approx(30)
    assert psnr(truth, truth) == 100
    assert ssim(truth, truth) == 1


def test_a_broken_image_never_counts_as_identical():
    assert np.isnan(psnr(np.full((8, 8), np.nan), np.zeros((8, 8))))


@pytest.mark.parametrize("shape", [(1, 1), (3, 20)])
def test_ssim_window_shrinks_to_a_small_slice(shape):
    luminance = (2 * 0.2 * 0.4 + 1e-4) / (0.2**2 + 0.4**2 + 1e-4)
    assert ssim(np.full(shape, 0.2), np.full(shape, 0.4)) == pytest.approx(luminance, abs=1e-4)


@pytest.mark.parametrize("score", [psnr, ssim, seam_ratio, texture_distance])
def test_shapes_are_not_broadcast(score):
    with pytest.raises(ValueError, match="one shape"):
        score(np.zeros((1, 8, 8)), np.zeros((2, 8, 8)))


def test_seam_ratio_grows_with_flicker_between_slices():
    noise = np.random.default_rng(0).normal(0, 0.01, (20, 1, 48, 48))
    truth = np.full_like(noise, 0.5)
    flicker = 0.01 * (-1) ** np.arange(20).reshape(-1, 1, 1, 1)
    assert seam_ratio(truth + noise, truth) == pytest.approx(1, abs=0.02)
    assert seam_ratio(truth + noise + flicker, truth) == pytest.approx(3**0.5, abs=0.03)  # √((2 + 4) / 2)
    assert seam_ratio(truth + noise[:1], truth) < 0.01
    assert seam_ratio(truth, truth) == 1


def test_texture_distance_depends_on_noise_amplitude_and_not_on_its_realisation():
    first, second = np.random.default_rng(0).normal(0, 0.02, (2, 16, 64, 48))
    anatomy = np.linspace(0.2, 0.8, 48)
    assert texture_distance(anatomy + first, anatomy + second) < 0.5
    for noise in (first, first / 10):  # weak noise shows any leakage of the anatomy
        assert texture_distance(anatomy + noise / 2, anatomy + noise) == pytest.approx(6.02, abs=0.02)
    assert texture_distance(np.zeros((8, 8)), np.ones((8, 8))) == 0
