import pytest
import torch

from fastdiff import ops
from tests.kernels.compare import DTYPES, TOLERANCE, assert_matches_reference

SHAPE = 3, 2, 23, 29  # a sample is one whole block and a ragged one


@pytest.mark.parametrize("prediction", ["noise", "v", "x0"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_ddim_step_takes_a_reduced_precision_strided_output(prediction, dtype):
    x = torch.randn(SHAPE, requires_grad=True)
    output = torch.randn(SHAPE).to(dtype, memory_format=torch.channels_last).requires_grad_()
    result = assert_matches_reference(
        ops.ddim_step, x, output, 4e-5, 0.3, prediction, tolerance=TOLERANCE[dtype]
    )
    assert result.dtype == torch.float32


@pytest.mark.parametrize("prediction", ["noise", "v", "x0"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_add_noise(prediction, dtype):
    clean, noise = (torch.randn(SHAPE, dtype=dtype, requires_grad=True) for _ in range(2))
    alpha2 = torch.tensor([0.9999, 0.5, 4e-5])
    noisy, _ = assert_matches_reference(
        ops.add_noise, clean, noise, alpha2, prediction, tolerance=TOLERANCE[dtype]
    )
    assert noisy.dtype == torch.float32


def test_add_noise_is_differentiable_in_the_level():
    alpha2 = torch.tensor([0.9, 0.5, 0.1], requires_grad=True)
    assert_matches_reference(ops.add_noise, torch.randn(3, 5), torch.randn(3, 5), alpha2, "v", tolerance=2e-6)


def test_float64_keeps_its_digits():
    x, output = torch.randn(2, 7, dtype=torch.float64)
    assert_matches_reference(ops.ddim_step, x, output, 0.2, 0.3, tolerance=0)
