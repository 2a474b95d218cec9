"""The kernels as torch ops, and under the whole network."""

import copy

import pytest
import torch

from fastdiff import ops
from fastdiff.errors import InputError
from fastdiff.kernels.diffusion import compute_ddim_step
from fastdiff.nets import UNet, UNetShape
from fastdiff.ops.backends import triton_library, triton_ops
from tests.kernels.compare import assert_near, make_features, make_norm, make_weight


def make_arguments(name):
    def make_leaf(*shape):
        return torch.randn(shape, requires_grad=True)

    x, levels, moments = torch.randn(2, 3, 4, 2), torch.rand(2, 2), torch.rand(2, 4, 2)
    sums, packed = torch.rand(2, 3, 2, 2, dtype=torch.float64), torch.randn(10, 3, 2)
    return {
        "ddim_step": (make_leaf(2, 3), make_leaf(2, 3), 0.5, 2.0),
        "add_noise": (make_leaf(2, 3), make_leaf(2, 3), levels[0], True),
        "heat": (make_leaf(2, 1, 3, 4), levels, make_leaf(2, 1, 3, 4), 0.1),
        "channel_sums": (x,),
        "group_moments": ([sums, sums + 1], 2, 12, 1e-6),
        "norm": (
            [make_leaf(*x.shape), make_leaf(*x.shape)],
            moments,
            make_leaf(4),
            make_leaf(4),
            2,
            True,
            torch.float32,
        ),
        "norm_backward": (
            torch.randn(2, 3, 4, 4),
            [x, -x],
            moments,
            torch.rand(4),
            torch.rand(4),
            2,
            True,
            [x + 1, None],
        ),
        "conv": (x, packed[:9], None, torch.randn(2, 3), None, [-x], [packed[9:].clone()], "none", True),
    }[name]


@pytest.mark.parametrize(
    "name",
    ["ddim_step", "add_noise", "heat", "channel_sums", "group_moments", "norm", "norm_backward", "conv"],
)
def test_opcheck(name):
    assert set(torch.library.opcheck(getattr(triton_library, name), make_arguments(name)).values()) == {
        "SUCCESS"
    }


@pytest.mark.parametrize("gradients", [False, True])
def test_the_back_end_compiles_as_one_graph(gradients):
    def run_ops(x, norm, weight, levels):
        y = triton_ops.norm_conv([x], norm, weight, weight[0, 0, :1], None, "up").data
        noisy, velocity = triton_ops.add_noise(y, triton_ops.heat(y, levels), levels, "v")
        return triton_ops.ddim_step(noisy, velocity, 0.5, 2.0)

    (x,) = make_features((1, 2, 3), [4], gradients=gradients)
    arguments = x, make_norm(4, 2), make_weight(3, 3, 4, 2), torch.rand(1)
    compiled, eager = (
        torch.compile(run_ops, fullgraph=True, backend="aot_eager")(*arguments),
        run_ops(*arguments),
    )
    assert torch.equal(compiled, eager)
    if gradients:
        assert_near(*(torch.autograd.grad(y.square().sum(), x.data)[0] for y in (compiled, eager)), 2e-6)


@pytest.mark.parametrize("groups", [0, 4])
def test_the_unet_forward_and_backward(groups):
    net = UNet(2, 1, UNetShape((8, 16), blocks=1, groups=groups, attention=(1,)))
    float64_net = copy.deepcopy(net).double()
    x, level = torch.randn(1, 2, 7, 6), torch.tensor([499.0])
    with ops.using("torch"):
        expected = float64_net(x.double(), level)
        expected.square().sum().backward()

    with torch.no_grad():
        assert_near(net(x, level), expected, 5e-6)
        with ops.using("triton", "fp16"):
            assert_near(net(x, level), expected, 5e-3)
    net(x, level).square().sum().backward()
    assert_near(
        *(torch.cat([p.grad.flatten() for p in model.parameters()]) for model in (net, float64_net)), 5e-6
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU replaces the interpreter")
def test_the_interpreter_rejects_the_types_that_it_gets_wrong():
    with pytest.raises(InputError, match="interpreter computes wrongly"):
        ops.group_norm(make_features((1, 2, 2), [2], torch.bfloat16), make_norm(2, 1))


def test_tensors_on_two_devices_are_rejected():
    with pytest.raises(InputError, match="got one on meta"):
        compute_ddim_step(torch.ones(2), torch.ones(2, device="meta"), 1.0, 1.0)
