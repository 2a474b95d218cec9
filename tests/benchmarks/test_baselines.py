import pytest
import torch

from benchmarks.speed.baselines import CPU_BASELINES, GPU_BASELINES, PlainUNet, make_diffusers_unet
from fastdiff import ops
from fastdiff.nets import UNet, UNetShape

LIKE_PAPER = UNetShape((8, 16, 16), groups=4, attention=(1,))
LIKE_TINY = UNetShape((8, 12), blocks=1, groups=0, patch=2)


def make_net_and_reference(shape, size):
    torch.manual_seed(0)
    net = UNet(2, 1, shape).requires_grad_(False)
    for weights in net.parameters():  # norms start as the identity, which would hide a swapped pair
        weights += 0.05 * torch.randn_like(weights)
    arguments = torch.randn(2, 2, *size), torch.tensor([99.0, 999.0])
    with ops.using("torch"):
        return net, arguments, net(*arguments)


@pytest.mark.parametrize("baseline", ["eager", "eager-channels-last"])
@pytest.mark.parametrize("shape", [LIKE_PAPER, LIKE_TINY])
@pytest.mark.parametrize("size", [(16, 16), (13, 22)])
def test_the_plain_unet_is_the_same_function(baseline, shape, size):
    net, arguments, expected = make_net_and_reference(shape, size)
    torch.testing.assert_close(
        CPU_BASELINES[baseline](net, arguments[0])(*arguments), expected, atol=2e-5, rtol=0
    )


def test_the_plain_unet_owns_its_weights():
    net = UNet(2, 1, LIKE_PAPER)
    original, copied = list(net.parameters()), list(PlainUNet(net).parameters())
    assert sum(map(torch.numel, original)) == sum(map(torch.numel, copied))
    assert {weights.data_ptr() for weights in original}.isdisjoint(weights.data_ptr() for weights in copied)


def test_diffusers_is_the_same_function():
    pytest.importorskip("diffusers")
    net, arguments, expected = make_net_and_reference(LIKE_PAPER, (16, 24))
    torch.testing.assert_close(make_diffusers_unet(net)(*arguments).sample, expected, atol=1e-4, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("baseline", ["eager-fp16", "compile-fp16"])
def test_gpu_baselines_are_the_same_function(baseline):
    net, arguments, expected = make_net_and_reference(LIKE_PAPER, (16, 16))
    x, level = (values.cuda() for values in arguments)
    torch.testing.assert_close(GPU_BASELINES[baseline](net, x)(x, level).cpu(), expected, atol=2e-2, rtol=0)
