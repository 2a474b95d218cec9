"""Back-end validation on a real GPU. It needs only torch and Triton."""

import dataclasses

import pytest
import torch

from fastdiff import ops
from fastdiff.nets import SIZES, UNet

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def empty_cache_directory():
    """These results go to the user's cache, so that the benchmarks time the plan that a user would get."""


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(("size", "groups"), [("base", 0), ("paper", 32)])
def test_every_candidate_passes(size, groups, training):
    with torch.device("meta"):
        network_spec = UNet(2, 1, dataclasses.replace(SIZES[size], groups=groups)).network_spec
    results = ops.compare_plans(network_spec, torch.device("cuda", 0), training, baselines={})["results"]
    print(*results.items(), sep="\n")
    assert {name: row["failure_reason"] for name, row in results.items() if row["failure_reason"]} == {}
