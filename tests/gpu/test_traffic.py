"""The memory traffic and launch counts that docs/gpu.md states."""

import re
from pathlib import Path

import pytest

from tests.gpu.traffic import count_traffic

DOCUMENTATION = Path(__file__).resolve().parents[2] / "docs/gpu.md"


@pytest.mark.parametrize("backend", ["torch", "cuda"])
def test_the_documented_traffic_is_what_the_plan_moves(backend):
    row = re.search(
        rf"^\| `{backend}` \|.*\| ([\d.]+) \| ([\d,]+) \|$", DOCUMENTATION.read_text(), re.MULTILINE
    )
    traffic = count_traffic(backend)
    assert (f"{traffic.bytes.total() / 1e9:.1f}", f"{traffic.launches.total():,}") == row.groups()
    assert (
        traffic.bytes["transposition"] + traffic.bytes["_to_copy"] < 0.4e9
    )  # the image and attention scores
    assert not traffic.launches["native_group_norm"]  # which transposes on a GPU
    assert not traffic.launches["addmm"] and not traffic.launches["sin"]  # the level embeddings are cached
