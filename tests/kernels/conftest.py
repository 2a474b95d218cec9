"""The kernels' tests run on the GPU when there is one, and under Triton's interpreter otherwise."""

import numpy as np
import pytest
import torch

from fastdiff import ops


@pytest.fixture(autouse=True)
def on_triton(monkeypatch):
    """Seeded, on the Triton back end, with new tensors on the GPU if there is one."""
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # tf32 would hide real errors
    with ops.using("triton"), torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        yield


@pytest.fixture
def fp8(monkeypatch):
    """A GPU with fp8, or the interpreter with torch's conversions in place of its own wrong ones."""
    if torch.cuda.is_available():
        if torch.cuda.get_device_capability() < (8, 9):
            pytest.skip("needs a GPU with fp8")
        return
    from triton.runtime import interpreter

    from fastdiff.kernels import device

    types = {"fp8e4nv": device.FP8, "fp16": torch.float16, "fp32": torch.float32}

    def convert_float(values, source, target, _rounding):
        typed = torch.from_numpy(np.array(values).ravel().view(np.uint8)).view(types[source.name])
        converted = typed.to(types[target.name]).view(torch.uint8).numpy()
        return converted.view(f"uint{target.primitive_bitwidth}").reshape(values.shape)

    monkeypatch.setattr(interpreter, "_convert_float", convert_float)
    monkeypatch.setattr(device, "_UNSUPPORTED_INTERPRETER_DTYPES", {torch.bfloat16})
