import pytest
import torch

from fastdiff import ops
from fastdiff.nets import SIZES, UNet, UNetShape


def test_the_paper_size_has_the_official_parameter_count():
    with torch.device("meta"):
        assert sum(p.numel() for p in UNet(2, 1, SIZES["paper"]).parameters()) == 113_669_761


@pytest.mark.parametrize("shape", [SIZES["tiny"], UNetShape((16, 24), 1, groups=4, attention=(1,))])
def test_the_engine_gives_the_references_outputs_and_gradients_at_an_odd_size(shape):
    torch.manual_seed(0)
    net, x, level = UNet(3, 2, shape), torch.randn(2, 3, 21, 35), torch.tensor([0.0, 999])
    results = []
    for backend in ("native", "torch"):
        with ops.using(backend):
            output = net(x, level)
        gradients = torch.autograd.grad(output.square().sum(), list(net.parameters()))
        results.append((output.detach(), torch.cat([gradient.flatten() for gradient in gradients])))
    assert results[0][0].shape == (2, 2, 21, 35)
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() / expected.norm() < 2e-5
