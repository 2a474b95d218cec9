"""Comparing a kernel with its reference, which runs in float64 on the same values."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from fastdiff import ops
from fastdiff.ops import reference

DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]

# The largest error, as a fraction of the largest value. In 16 bits it is three roundings of that value.
TOLERANCE = {torch.float32: 2e-6, torch.float16: 3 * 2**-11, torch.bfloat16: 3 * 2**-8}


def assert_near(actual, expected, tolerance):
    assert actual.shape == expected.shape
    assert (actual.double() - expected).abs().max() <= tolerance * expected.abs().max()


def _list_outputs(result):
    return [result.data] if isinstance(result, ops.Feature) else tree_leaves(result)


def _list_differentiable(arguments):
    return [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor) and x.requires_grad]


def assert_matches_reference(op, *arguments, tolerance):
    """Compare the op's results, and the gradient of every argument that requires one. Returns the result."""
    float64_arguments = tree_map_only(
        torch.Tensor, lambda x: x.detach().double().requires_grad_(x.requires_grad), arguments
    )
    result = op(*arguments)
    with ops.using("torch"):
        actual, expected = _list_outputs(result), _list_outputs(op(*float64_arguments))
    if _list_differentiable(arguments):
        output_gradients = [torch.randn_like(x) for x in actual]
        actual += torch.autograd.grad(actual, _list_differentiable(arguments), output_gradients)
        expected += torch.autograd.grad(
            expected, _list_differentiable(float64_arguments), [x.double() for x in output_gradients]
        )
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert_near(actual_tensor, expected_tensor, tolerance)
    return result


def make_features(pixels, channels, dtype=torch.float32, gradients=False):
    """One feature for each channel count, with a mean and a standard deviation that a norm must remove."""
    return [
        ops.Feature((2 * torch.randn(*pixels, c) + 1).to(dtype).requires_grad_(gradients)) for c in channels
    ]


def make_norm(channels, groups, gradients=False):
    weight, bias = 1 + torch.randn(channels) / 4, torch.randn(channels) / 4
    return ops.Norm(weight.requires_grad_(gradients), bias.requires_grad_(gradients), groups)


def make_weight(*shape, gradients=False):
    weight = torch.randn(shape)
    return (weight * (shape[-1] / weight.numel()) ** 0.5).requires_grad_(gradients)


def assert_sums_describe(sums, x):
    """The sums give each channel's mean to float32's precision, and its variance whatever the mean."""
    mean, square = (sums.sum(1) / (x.shape[1] * x.shape[2])).unbind(-1)
    variance, true_mean = torch.var_mean(x.double(), (1, 2), correction=0)
    assert (mean - true_mean).abs().max() <= 5e-7 * x.abs().max()
    assert_near(square - mean**2, variance, 1e-4)


def make_layer(pixels, channels, outputs, dtype, groups=None, residual=None, resample="none"):
    """The arguments of norm_conv. `residual` is "residual", or the channels of a shortcut's inputs."""
    inputs = make_features(pixels, channels, dtype)
    norm = None if groups is None else make_norm(sum(channels), groups)
    weight, bias = make_weight(3, 3, sum(channels), outputs), torch.randn(pixels[0], outputs)
    shape = reference.convolve_3x3(reference.concatenate_features(inputs).float(), weight, resample).shape
    if residual == "residual":
        residual = torch.randn(shape).to(dtype)
    elif residual is not None:
        residual = ops.Shortcut(
            make_features(shape[:3], residual, dtype), make_weight(sum(residual), outputs)
        )
    return inputs, norm, weight, bias, residual, resample
