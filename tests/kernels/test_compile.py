"""What needs a process without the interpreter."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]

# sm_86 and sm_89 run sm_80's tiles, and give a program the smallest shared memory.
MAX_SHARED_BYTES = 99 * 1024


def run_uninterpreted(*arguments):
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    process = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.parametrize(
    ("capability", "instructions"), [(80, {"mma.sync"}), (90, {"wgmma", "cp.async.bulk", "e4m3"})]
)
def test_every_kernel_compiles_without_spills(capability, instructions):
    printed = run_uninterpreted("-m", "tests.kernels.compile_for_gpu", str(capability))
    kernels = [json.loads(line) for line in printed.splitlines()]

    sources = "".join(path.read_text() for path in (ROOT / "kernels").glob("*.py"))
    defined = {line[4:].split("(")[0] for line in sources.splitlines() if line.startswith("def _")}
    assert {kernel["name"] for kernel in kernels} == {name for name in defined if name.endswith("_kernel")}
    assert [kernel for kernel in kernels if kernel["stack"] or kernel["shared"] > MAX_SHARED_BYTES] == []
    assert [kernel for kernel in kernels if kernel["register_operands"]] == []
    # Tensor cores are used, and atomics, whose order would change the sums, are not.
    assert {name for kernel in kernels for name in kernel["uses"]} == instructions


def test_a_tile_of_several_rows_would_be_caught_reading_registers():
    script = """
import torch
from fastdiff import ops
from fastdiff.kernels import conv
from tests.kernels.compile_for_gpu import describe_kernel, launch_conv, emulate_device
kernels, conv.to_row_tile = emulate_device(90), lambda tile, _: tile
with ops.using("triton"):
    launch_conv(4, 48, 64, 64, torch.float16)
print(sum(len(describe_kernel(*kernel)["register_operands"]) for kernel in kernels.values()))
"""
    assert int(run_uninterpreted("-c", script)) > 0


def test_a_cpu_tensor_is_rejected_with_advice():
    script = """
import torch
from fastdiff import errors, ops
try:
    with ops.using("triton"):
        ops.heat(torch.ones(1, 1, 2, 2, device="cpu"), torch.ones(1))
except errors.InputError as error:
    print(error)
"""
    message = run_uninterpreted("-c", script)
    assert "expected tensors on a CUDA GPU, got cpu" in message
    assert "TRITON_INTERPRET=1" in message
