import pytest
import torch

from benchmarks.speed import workloads


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    return request.param


def pytest_benchmark_update_machine_info(machine_info):
    machine_info["fastdiff"] = workloads.describe_machine()
