"""The GPU that kernels run on, or Triton's interpreter as its substitute."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from fastdiff.errors import InputError

INTERPRETED = triton.knobs.runtime.interpret
FP8 = torch.float8_e4m3fn

# The interpreter rounds to these dtypes incorrectly, without an error.
_UNSUPPORTED_INTERPRETER_DTYPES = {torch.bfloat16, FP8}


class DeviceProperties(NamedTuple):
    capability: int  # 90 for sm_90
    sm_count: int


A100 = DeviceProperties(80, 108)
H100 = DeviceProperties(90, 132)


def get_properties(device: torch.device) -> DeviceProperties:
    """The interpreter and meta tensors get the properties of an H100."""
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        return DeviceProperties(10 * properties.major + properties.minor, properties.multi_processor_count)
    if not INTERPRETED and device.type != "meta":
        raise InputError(
            f"backend triton: expected tensors on a CUDA GPU, got {device}. "
            "To run the kernels on the CPU, slowly, start with TRITON_INTERPRET=1."
        )
    return H100


def align_tensor(tensor: Tensor) -> Tensor:
    """Contiguous, from a 16-byte boundary."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


@triton.jit
def wait_for_previous_kernel(USE_PDL: tl.constexpr) -> None:
    """With programmatic dependent launch (sm_90), a kernel starts early, and must call this first."""
    if USE_PDL:
        gdc_wait()
        gdc_launch_dependents()


def launch_kernel(kernel: Any, grid: tuple[int, ...], *arguments: Any, **settings: Any) -> None:
    """Run a kernel on the device of its tensors. Only the grid's first axis may exceed 65,535."""
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    device = tensors[0].device
    if (capability := get_properties(device).capability) < 80:
        raise InputError(f"backend triton: expected a GPU of sm_80 or later, got sm_{capability}")
    for tensor in tensors:
        if tensor.device != device:
            raise InputError(f"backend triton: expected every tensor on {device}, got one on {tensor.device}")
        if INTERPRETED and tensor.dtype in _UNSUPPORTED_INTERPRETER_DTYPES:
            raise InputError(f"backend triton: the interpreter computes wrongly in {tensor.dtype}")
    if "USE_PDL" in kernel.arg_names:
        use_pdl = capability >= 90 and not INTERPRETED
        settings |= {"USE_PDL": use_pdl, "launch_pdl": use_pdl}
    with torch.cuda.device_of(tensors[0]):
        kernel[grid](*arguments, enable_fp_fusion=True, **settings)
