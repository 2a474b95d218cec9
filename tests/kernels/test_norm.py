import pytest
import torch

from fastdiff import ops
from fastdiff.ops.backends import triton_library
from tests.kernels.compare import (
    DTYPES,
    TOLERANCE,
    assert_matches_reference,
    assert_sums_describe,
    make_features,
    make_norm,
    make_weight,
)

# Channels of each input, and groups. In (7, 5) a group straddles the two; 70 is more than one block.
LAYOUTS = [((1,), 1), ((70,), 7), ((7, 5), 3), ((7, 5), 0)]


@pytest.mark.parametrize("mean", [0, 1000])
@pytest.mark.parametrize("shape", [(2, 9, 15, 67), (1, 1, 2, 1)])
def test_channel_sums(shape, mean):
    x = torch.randn(shape) + mean
    assert_sums_describe(triton_library.channel_sums(x), x)


def test_squares_beyond_the_range_of_fp16():
    x = (1e4 * torch.randn(1, 9, 9, 3)).half()
    assert_sums_describe(triton_library.channel_sums(x), x)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("channels", "groups"), LAYOUTS)
def test_group_norm_and_its_gradients(channels, groups, dtype):
    inputs = make_features((2, 7, 11), channels, dtype, gradients=True)
    norm = make_norm(sum(channels), groups, gradients=True)
    assert assert_matches_reference(ops.group_norm, inputs, norm, tolerance=TOLERANCE[dtype]).dtype == dtype


@pytest.mark.parametrize(("channels", "groups"), LAYOUTS)
def test_gradients_through_silu_and_the_convolution(channels, groups):
    inputs = make_features((2, 7, 11), channels, gradients=True)
    norm = make_norm(sum(channels), groups, gradients=True)
    weight, bias = (
        make_weight(3, 3, sum(channels), 4, gradients=True),
        torch.randn(2, 4, requires_grad=True),
    )
    shortcut = ops.Shortcut(make_features((2, 7, 11), [3], gradients=True), make_weight(3, 4, gradients=True))
    assert_matches_reference(ops.norm_conv, inputs, norm, weight, bias, shortcut, tolerance=5e-6)


def test_a_large_mean_costs_only_its_own_rounding():
    # float32 spaces its values 6e-5 apart at 1000, and the largest result is about 4.
    inputs = [ops.Feature(torch.randn(1, 16, 17, 8) + 1000)]
    assert_matches_reference(ops.group_norm, inputs, make_norm(8, 2), tolerance=3e-5)


def test_a_constant_image_gives_the_bias():
    norm = make_norm(4, 2)
    result = ops.group_norm([ops.Feature(torch.full((1, 5, 5, 4), 3.0))], norm)
    assert torch.equal(result, norm.bias.expand_as(result))


@pytest.mark.filterwarnings("ignore:invalid value")
def test_an_overflow_stays_visible():
    (x,) = make_features((1, 3, 3), [4], torch.float16)
    x.data[0, 0, 0, 0] = torch.inf
    assert not ops.group_norm([x], make_norm(4, 1)).isfinite().any()
