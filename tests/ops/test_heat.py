import numpy as np
import pytest
import torch
from scipy import fft

from fastdiff import ops


def blur_with_scipy(u, sigma):
    fy, fx = (np.pi * np.arange(size) / size for size in u.shape[2:])
    decay = np.exp(-(fy[:, None] ** 2 + fx**2) * sigma[:, None, None, None] ** 2 / 2)
    return fft.idctn(decay * fft.dctn(u, axes=(2, 3), norm="ortho"), axes=(2, 3), norm="ortho")


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("size", [(1, 1), (1, 9), (31, 64), (181, 217), (605, 700), (1024, 1531)])
def test_it_matches_scipy_and_keeps_the_mean(size, backend):
    torch.manual_seed(0)
    u, sigma = torch.rand(4, 1 if size[0] > 600 else 2, *size), torch.tensor([0, 0.5, 2.5, 300])
    with ops.using(backend):
        blurred = ops.heat(u, sigma)
    np.testing.assert_allclose(
        blurred, blur_with_scipy(u.double().numpy(), sigma.double().numpy()), atol=1e-5, rtol=0
    )
    torch.testing.assert_close(blurred.mean((2, 3)), u.mean((2, 3)))


def test_it_is_differentiable_in_both_arguments():
    u = torch.rand(2, 1, 5, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(
        ops.heat, (u, torch.tensor([0.5, 1.2], dtype=torch.float64).requires_grad_())
    )


def test_the_cpu_path_has_the_references_gradient():
    u, sigma, weights = (
        torch.rand(2, 1, 9, 6, requires_grad=True),
        torch.tensor([0.5, 2]),
        torch.rand(2, 1, 9, 6),
    )
    (actual,) = torch.autograd.grad(ops.heat(u, sigma), u, weights)
    with ops.using("torch"):
        torch.testing.assert_close(actual, torch.autograd.grad(ops.heat(u, sigma), u, weights)[0])


def test_it_compiles_whole():
    u, sigma = torch.rand(2, 3, 9, 14), torch.tensor([0.7, 3])
    torch.testing.assert_close(torch.compile(ops.heat, fullgraph=True)(u, sigma), ops.heat(u, sigma))


def test_one_sigma_a_sample_is_required():
    with pytest.raises(ValueError, match="sigma"):
        ops.heat(torch.rand(2, 1, 4, 4), torch.ones(3))
