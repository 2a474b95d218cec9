"""Back end `auto` uses the diffusion kernels from the first call on a GPU, if they pass validation."""

import pytest
import torch
from torch import nn

from fastdiff import ops
from fastdiff.ops import reference
from fastdiff.ops.backends import triton_ops, validated_ops
from fastdiff.ops.backends.registry import DIFFUSION_OPS

VALIDATE_KERNEL = validated_ops._validate_kernel  # the fake GPU replaces it


@pytest.fixture
def inject_kernel(device, monkeypatch):
    """inject_kernel(function) replaces the DDIM kernel, and returns the list of its calls' shapes."""
    monkeypatch.setattr(validated_ops, "_validate_kernel", VALIDATE_KERNEL)
    monkeypatch.setattr(validated_ops, "_is_valid", {})

    def inject_kernel(function):
        shapes = []
        monkeypatch.setattr(
            triton_ops, "ddim_step", lambda x, *rest: shapes.append(x.shape) or function(x, *rest)
        )
        return shapes

    return inject_kernel


def run_step(x):
    return ops.ddim_step(x, x, 0.5, 1.0, "x0")


def test_the_default_plan_validates_once_and_uses_the_kernel_from_its_first_call(inject_kernel, device):
    shapes, x = inject_kernel(reference.ddim_step), torch.ones(2, device=device)
    net = nn.Linear(1, 1, device=device)
    ops.prepare(net, backend="torch").run(run_step, x)
    assert shapes == []
    state = torch.get_rng_state()
    for _ in range(2):
        assert ops.prepare(net).run(run_step, x).tolist() == [1, 1]
    assert shapes == [validated_ops._VALIDATION_SHAPE, (2,), (2,)]
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("kernel", [lambda x, *_: x, lambda x, *_: x * torch.nan, lambda *_: 1 / 0])
def test_a_defective_kernel_is_reported_once_and_never_used(kernel, inject_kernel, device, caplog):
    caplog.set_level("INFO")
    shapes = inject_kernel(kernel)
    assert [run_step(torch.ones(1, device=device)).item() for _ in range(2)] == [1, 1]
    assert len(shapes) == len(caplog.messages) == 1 and "torch's ops are used" in caplog.text


def test_a_first_call_during_capture_defers_the_validation(inject_kernel, device, monkeypatch):
    shapes = inject_kernel(reference.ddim_step)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert run_step(torch.ones(1, device=device)).item() == 1
    assert shapes == [] and validated_ops._is_valid == {}


@pytest.mark.gpu
@pytest.mark.parametrize("op", DIFFUSION_OPS)
def test_each_kernel_passes_on_a_real_gpu(op):
    assert VALIDATE_KERNEL(op, torch.device("cuda", 0))
