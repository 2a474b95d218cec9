"""The back end of torch's own ops, the fp8 reference, and the handling of TF32."""

import os
import subprocess
import sys

import pytest
import torch

from fastdiff import ops
from fastdiff.nets import UNet, UNetShape
from fastdiff.ops import dispatch, reference
from fastdiff.ops.backends import fp8_reference, torch_ops
from tests.kernels.compare import assert_near, make_features, make_norm, make_weight


@pytest.mark.parametrize("groups", [0, 4])
def test_the_torch_plan_is_the_reference_with_and_without_gradients(groups, monkeypatch):
    net = UNet(2, 1, UNetShape((8, 20), blocks=1, groups=groups, attention=(1,)))  # groups straddle skips
    x, level = torch.randn(2, 2, 9, 7) + 3, torch.tensor([0.0, 499])
    results = []
    monkeypatch.setattr(dispatch, "_GPU_DEVICE_TYPES", ("cpu",))
    for name in ("torch", "reference"):
        with dispatch.use_backend(dispatch.BackendConfig(name)):
            gradients = torch.autograd.grad(net(x, level).square().sum(), [*net.parameters()])
            with torch.no_grad():
                results.append((net(x, level), torch.cat([part.flatten() for part in gradients])))
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected, 1e-5)


def test_its_norm_survives_a_variance_beyond_fp16():
    inputs, norm = (
        [ops.Feature(600 * x.data) for x in make_features((2, 5, 7), [6, 2], torch.float16)],
        make_norm(8, 2),
    )
    float64_inputs = [ops.Feature(x.data.double()) for x in inputs]
    assert_near(torch_ops.group_norm(inputs, norm), reference.group_norm(float64_inputs, norm), 2e-3)


def test_the_fp8_reference_rounds_wide_layers_only():
    for outputs, min_error, max_error in ((128, 0.02, 0.06), (4, 0, 0)):
        layer = make_features((1, 3, 3), [128]), make_norm(128, 2), make_weight(3, 3, 128, outputs)
        actual, exact = (
            m.norm_conv(*layer, torch.zeros(1, outputs), None, "none").data
            for m in (fp8_reference, reference)
        )
        assert min_error <= (actual - exact).norm() / exact.norm() <= max_error


@pytest.mark.parametrize("name", ["torch", "cudnn", "triton"])
def test_cached_embeddings_follow_the_level_and_the_weights(name, device):
    net = UNet(1, 1, UNetShape((16,), blocks=0, groups=2)).to(device)
    plan, x = ops.prepare(net, precision="fp32", backend=name), torch.randn(2, 1, 3, 4, device=device)
    with torch.no_grad():
        for level in (99, 999, 99) if name == "torch" else (99,):
            actual = plan.run(lambda x: ops.call_at_level(net, x, level), x, key=level)  # noqa: B023
            with ops.using("torch", "fp32"):
                assert_near(actual, net(x, torch.full((2,), level, device=device)), 1e-5)
            net.embed[0].weight.data.mul_(1 + (level == 999))


def test_tf32_and_autocast_leave_heat_alone(device, tf32):
    u, sigma = torch.rand(2, 1, 33, 40), torch.tensor([0.5, 3])
    expected = ops.heat(u.double(), sigma)
    with ops.using("torch"), torch.autocast("cpu"):
        assert_near(ops.heat(u, sigma), expected, 3e-6)
    assert_near(ops.heat(u.to(device), sigma).cpu(), expected, 3e-6)


def test_tf32_goes_and_comes_back_however_it_was_turned_on():
    script = """
import torch
from fastdiff import ops
matmul = torch.backends.cuda.matmul
for level in ("high", "medium", "highest"):  # the first is the environment's
    if level != "high":
        torch.set_float32_matmul_precision(level)
    with ops.disable_tf32():
        assert (matmul.allow_tf32, matmul.fp32_precision) == (False, "ieee")
    assert (torch.get_float32_matmul_precision(), matmul.allow_tf32) == (level, level != "highest")
"""
    environment = os.environ | {"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "1"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
