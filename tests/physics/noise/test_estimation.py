import numpy as np
import pytest
from scipy import ndimage

import fastdiff
from fastdiff.physics.noise import Indices, estimate_noise

SHAPE = 10, 96, 112
RADIUS = np.hypot(*np.ogrid[-48:48, -56:56])
HEAD = np.broadcast_to(RADIUS < 36, SHAPE)


def make_anatomy(rng, shape=SHAPE):
    """Flat regions with sharp edges, which move from slice to slice."""
    return 200.0 * (ndimage.gaussian_filter(rng.standard_normal(shape), (2, 9, 9)) > 0) + 300


def make_coloured_noise(rng, sigmas):
    noise = ndimage.gaussian_filter(rng.standard_normal(SHAPE), sigmas)
    noise -= ndimage.gaussian_filter(noise, (0, 2, 2))  # a CT's noise has no coarse part
    return noise / noise.std()


def add_complex_noise(signal, sigma, rng):
    return signal + sigma * (rng.standard_normal(signal.shape) + 1j * rng.standard_normal(signal.shape))


def compute_correlations(noise):
    return [np.mean(noise * np.roll(noise, 1, axis)) / noise.var() for axis in (1, 2, 0)]


def estimate_sigma(volume, **options):
    model = estimate_noise(volume, **options)
    return model, model.compute_sigma(volume, Indices.from_shape(volume.shape))


def sample_unit_noise(volume, rng):
    return estimate_noise(volume).sample_unit_noise(Indices.from_shape(volume.shape), rng)


@pytest.mark.parametrize("sigmas", [(0, 0, 0), (0, 0.9, 0.9), (0, 0.3, 1.2), (0.45, 0.8, 0.4)])
def test_level_and_correlations_are_estimated_and_simulated(sigmas):
    rng = np.random.default_rng(0)
    noise = 20 * make_coloured_noise(rng, sigmas)
    model, sigma = estimate_sigma(make_anatomy(rng) + noise)
    assert np.median(sigma) == pytest.approx(20, rel=0.08) and model.distribution == "gaussian"
    np.testing.assert_allclose(model.correlations, compute_correlations(noise), atol=0.1)
    simulated = sigma * model.sample_unit_noise(Indices.from_shape(SHAPE), rng)
    assert simulated.std() == pytest.approx(20, rel=0.08)
    np.testing.assert_allclose(compute_correlations(simulated), compute_correlations(noise), atol=0.1)


@pytest.mark.parametrize("slice_count", [1, 2, 10])
def test_level_follows_position(slice_count):
    rng, expected = np.random.default_rng(1), np.linspace(10, 25, SHAPE[2])
    _, sigma = estimate_sigma((make_anatomy(rng) + expected * rng.standard_normal(SHAPE))[:slice_count])
    np.testing.assert_allclose(sigma.mean((0, 1))[10:-10], expected[10:-10], rtol=0.17)


def test_white_noise_in_one_slice_keeps_its_low_frequencies():
    model, sigma = estimate_sigma(15 * np.random.default_rng(4).standard_normal((1, 256, 256)))
    assert np.median(sigma) == pytest.approx(15, rel=0.03)
    np.testing.assert_allclose(model.spectra.mean((0, 1))[0], 1, atol=0.25)


def test_streaks_keep_their_local_direction():
    rng = np.random.default_rng(2)
    halves = make_coloured_noise(rng, (0, 1.2, 0)), make_coloured_noise(rng, (0, 0, 1.2))
    simulated = sample_unit_noise(np.where(np.arange(SHAPE[2]) < 56, *halves), rng)
    left, right = compute_correlations(simulated[..., :32]), compute_correlations(simulated[..., 80:])
    assert left[0] > 0.5 > left[1] + 0.3 and right[1] > 0.5 > right[0] + 0.3


def test_long_streaks_are_simulated_where_they_were_found():
    rng = np.random.default_rng(7)
    noise = 20 * rng.standard_normal(SHAPE)
    noise[:, 48:] += 20 * rng.standard_normal((SHAPE[0], 48, 1))
    simulated = sample_unit_noise(make_anatomy(rng) + noise, rng)
    plain, streaked = (
        np.mean(x[..., 8:] * x[..., :-8]) / x.var() for x in (simulated[:, :32], simulated[:, 64:])
    )
    assert streaked > 0.1 > 3 * abs(plain)


def test_level_in_anatomy_does_not_depend_on_air_or_padding():
    rng = np.random.default_rng(8)
    wide_head = np.pad(HEAD, ((0, 0), (48, 48), (48, 48)))
    signal = wide_head * make_anatomy(rng, wide_head.shape)
    wide = abs(add_complex_noise(signal, np.where(wide_head, 15, 3), rng))
    cropped = wide[:, 48:-48, 48:-48]
    for volume, head in ((wide, wide_head), (cropped, HEAD), (cropped * HEAD, HEAD)):
        assert np.median(estimate_sigma(volume)[1][head]) == pytest.approx(15, rel=0.06)
    assert estimate_sigma(wide)[1][:, :40].mean() == pytest.approx(3, rel=0.06)


def test_zero_filling_in_three_axes_is_measured():
    rng = np.random.default_rng(9)
    signal = (make_anatomy(rng) * HEAD)[:8, ::2, ::2]

    def zero_fill(volume):
        padded = np.pad(np.fft.fftshift(np.fft.fftn(volume)), [(n // 2, n // 2) for n in volume.shape])
        return 8 * abs(np.fft.ifftn(np.fft.ifftshift(padded)))

    model, sigma = estimate_sigma(zero_fill(add_complex_noise(signal, 40, rng)))
    assert np.median(sigma[:, RADIUS < 30]) == pytest.approx(40, rel=0.12)
    np.testing.assert_allclose(model.correlations, 2 / np.pi, atol=0.08)


def test_level_follows_photon_counts():
    rng = np.random.default_rng(10)
    photons = HEAD * (make_anatomy(rng) - 280) / 4
    model, sigma = estimate_sigma(10 * rng.poisson(photons) + rng.normal(100, 5, SHAPE))
    assert model.distribution == "poisson"
    for count in (0, 5, 55):
        inside = ndimage.binary_erosion(photons == count, np.ones((1, 5, 5)))
        assert np.median(sigma[inside]) == pytest.approx(np.hypot(10 * count**0.5, 5), rel=0.2)


def test_smooth_texture_is_not_taken_for_correlated_noise():
    rng = np.random.default_rng(11)
    texture = ndimage.gaussian_filter(rng.standard_normal(SHAPE), 1.5)
    _, sigma = estimate_sigma(300 + 25 * texture / texture.std() + 2 * rng.standard_normal(SHAPE))
    assert np.median(sigma) == pytest.approx(2, rel=0.1)


def test_only_magnitudes_are_rician():
    rng = np.random.default_rng(3)
    signal = make_anatomy(rng) * HEAD / 2
    noisy = add_complex_noise(signal, 10, rng)
    model, sigma = estimate_sigma(abs(noisy).round())
    assert model.distribution == "rician"
    assert np.percentile(sigma, [10, 90]) == pytest.approx([10, 10], rel=0.1)
    gamma = (signal + 10) * rng.gamma(3.66, 1 / 3.66, SHAPE)  # its mean over its std is a Rayleigh's
    counts = [rng.poisson(signal / 5 + background) for background in (1, 3.66, 5)]
    for other in (noisy.real, noisy.real.clip(0), noisy.real + 100, gamma, *counts):
        assert estimate_noise(other).distribution != "rician"


@pytest.mark.parametrize(("modality", "expected"), [("MR", "rician"), ("PT", "poisson"), ("CT", "gaussian")])
def test_modality_decides_the_distribution(modality, expected):
    rng = np.random.default_rng(12)
    volume = abs(add_complex_noise(make_anatomy(rng) * HEAD, 10, rng))[:4]
    assert estimate_noise(volume, modality=modality).distribution == expected


@pytest.mark.parametrize("unit", [2.0**-60, 2.0**50])
def test_estimate_does_not_depend_on_units(unit):
    rng = np.random.default_rng(13)
    volume = (make_anatomy(rng) + 20 * rng.standard_normal(SHAPE))[:4]
    np.testing.assert_allclose(estimate_sigma(unit * volume)[1] / unit, estimate_sigma(volume)[1], rtol=1e-3)


def test_large_image_is_sampled_over_its_whole_width():
    expected = np.linspace(10, 20, 2000)
    _, sigma = estimate_sigma(500 + expected * np.random.default_rng(14).standard_normal((1, 80, 2000)))
    np.testing.assert_allclose(sigma.mean((0, 1)), expected, rtol=0.17)


def test_volume_without_noise_has_no_model():
    for clean in (np.repeat(make_anatomy(np.random.default_rng(5))[:1], 4, 0), np.zeros((1, 3, 2))):
        assert estimate_noise(clean) is None
    assert estimate_noise(make_anatomy(np.random.default_rng(5))) is None


@pytest.mark.parametrize(("name", "period"), [("train/asl_series", 12), ("asl_series", 2)])
def test_anatomy_in_large_voxels_is_not_taken_for_noise(shared, name, period):
    series = fastdiff.read(shared / f"data/real/{name}.nii.gz").data.astype(np.float32).T
    volume, repeat = series[9], series[9 + period]
    temporal_std = (volume - repeat)[volume > volume.mean()].std() / np.sqrt(2)
    assert np.median(estimate_noise(volume).levels) < temporal_std
