import numpy as np
import pytest
import torch
from scipy.fft import dctn, idctn

from fastdiff import ops
from fastdiff.errors import InputError
from tests.kernels.compare import assert_matches_reference


def blur_with_scipy(u, sigma):
    fy, fx = (np.pi * np.arange(size) / size for size in u.shape[2:])
    time = sigma.double().cpu().numpy()[:, None, None, None] ** 2 / 2
    spectrum = dctn(u.double().cpu().numpy(), axes=(2, 3), norm="ortho")
    return idctn(spectrum * np.exp(-(fy[:, None] ** 2 + fx**2) * time), axes=(2, 3), norm="ortho")


@pytest.mark.parametrize(
    ("shape", "sigmas"),
    [
        ((1, 1, 1), [0.0, 3.0]),
        ((2, 7, 19), [0.0, 0.5, 1.99, 2.0, 40.0]),
        ((1, 70, 131), [0.5, 2.0, -5.0]),
        ((1, 3, 515), [1.0, 2.0, 256.0]),
        pytest.param((2, 1024, 777), [0.0, 0.5, 2.0, 30.0, 512.0], marks=pytest.mark.gpu),
    ],
)
def test_heat_matches_scipy(shape, sigmas):
    u, sigma = torch.rand(len(sigmas), *shape), torch.tensor(sigmas)
    assert np.abs(ops.heat(u, sigma).cpu().numpy() - blur_with_scipy(u, sigma)).max() < 3e-6


def test_pixels_beyond_the_band_are_not_read():
    u = torch.ones(1, 1, 1, 200)
    u[..., 150:] = torch.nan
    assert (ops.heat(u, torch.tensor([2.0]))[..., :64] - 1).abs().max() < 1e-6


@pytest.mark.parametrize("sigma_gradient", [False, True])
def test_heat_gradients(sigma_gradient):
    u = torch.randn(2, 2, 21, 9).mT.requires_grad_()
    sigma = torch.tensor([0.7, 2.5], requires_grad=sigma_gradient)
    assert_matches_reference(ops.heat, u, sigma, tolerance=5e-6)


def test_heat_pair_reads_the_wider_of_its_two_bands():
    u, noise = (torch.randn(2, 1, 5, 101, requires_grad=True) for _ in range(2))
    sigma, sharper = torch.tensor([2.1, 9.0]), torch.tensor([0.6, 0.0])
    assert_matches_reference(ops.heat_pair, u, sigma, sharper, noise, 0.01, tolerance=2e-6)


def test_a_side_too_long_to_index_is_rejected():
    with pytest.raises(InputError, match="at most 32000, got 1×40000"):
        ops.heat(torch.zeros(1, 1, 1, 40_000), torch.ones(1))
