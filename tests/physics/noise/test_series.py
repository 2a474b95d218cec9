import numpy as np
import pytest
import torch
from scipy import ndimage

from fastdiff.physics.noise import NoisePrior
from fastdiff.physics.noise.restoration import extract_blobs, extract_local_dynamics
from fastdiff.physics.noise.series import MIN_COMPONENT_COUNT, fit_series


def make_maps(count, rng):
    maps = ndimage.gaussian_filter(rng.standard_normal((count, 4, 40, 44)), (0, 1, 2, 2))
    return maps / maps.std()


def make_series(rank, levels):
    rng = np.random.default_rng(0)
    clean = 500 + 30 * np.tensordot(rng.standard_normal((len(levels), rank)), make_maps(rank, rng), 1)
    return clean + levels[:, None, None, None] * rng.standard_normal(clean.shape), clean


def test_each_volume_has_its_own_noise_level():
    levels = np.geomspace(8, 1, 40)
    model = fit_series(make_series(2, levels)[0], NoisePrior())
    np.testing.assert_allclose(model.scales * np.median(model.noise.levels), levels, rtol=0.25)


def test_every_signal_component_is_kept():
    series, clean = make_series(11, np.full(60, 4))
    model = fit_series(series, NoisePrior())
    assert model.basis.shape == (60, 12)
    assert (model.synthesise_series(model.project(series)) - clean).std() < 0.5 * (series - clean).std()


def test_no_component_is_discarded_if_all_are_signal():
    rng, count = np.random.default_rng(1), MIN_COMPONENT_COUNT + 4
    series = 500 + 30 * make_maps(count, rng) + rng.standard_normal((count, 4, 40, 44))
    model = fit_series(series, NoisePrior())
    np.testing.assert_allclose(model.synthesise_series(model.project(series)), series, atol=0.01)


def test_brief_and_weak_local_changes_are_restored_without_the_noise():
    noise = torch.randn(60, 2, 30, 33, generator=torch.Generator().manual_seed(0))
    signal, blocks = torch.zeros_like(noise), torch.arange(60) // 10 % 2 - 0.5
    signal[20:23, :, 5:8, 6:9] = 4
    signal[:, :, 18:24, 20:26] = 1.5 * blocks[:, None, None, None]
    restored = extract_local_dynamics(noise + signal)
    for part in (np.s_[:, :, :12], np.s_[:, :, 12:]):
        assert (restored * signal)[part].sum() / signal[part].square().sum() == pytest.approx(1, abs=0.2)
    assert extract_local_dynamics(noise).std() < 0.02


def test_a_faded_lesion_is_restored_and_blobs_of_noise_are_not():
    noise = torch.randn(4, 1, 128, 128, generator=torch.Generator().manual_seed(1))
    lesion = torch.from_numpy(np.hypot(*np.ogrid[-64:64, -64:64]) <= 2).float().expand_as(noise)
    restored = extract_blobs(noise + 1.5 * lesion, 1.5 * lesion, torch.ones_like(noise))
    assert restored[lesion > 0].mean() > 0.8 * (noise + 1.5 * lesion)[lesion > 0].mean()
    assert extract_blobs(noise, torch.zeros_like(noise), torch.ones_like(noise)).abs().gt(0.5).sum() < 20
