"""Fixtures for GPU code. A test with `device` runs on the fake GPU, and on a real one if there is one."""

import pytest
import torch

from fastdiff.ops.autotune import cache
from tests.gpu.fake_gpu import use_fake_gpu


@pytest.fixture(autouse=True)
def empty_cache_directory(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_results", {})


@pytest.fixture
def fake_gpu():
    with use_fake_gpu() as gpu:
        yield gpu


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "fake":
        request.getfixturevalue("fake_gpu")
    return "cuda"


@pytest.fixture
def tf32():
    """As in NVIDIA's containers."""
    matmul = torch.backends.cuda.matmul
    previous_precision, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    yield
    matmul.fp32_precision = previous_precision
