"""Copies between the host and a device. On a GPU they go through pinned memory, and do not block."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def upload_array(array: np.ndarray, device: torch.device) -> Tensor:
    """A contiguous copy of the same type."""
    dtype = torch.from_numpy(np.empty(0, array.dtype)).dtype
    staging = torch.empty(array.shape, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    np.copyto(staging.numpy(), array)
    return staging.to(device, non_blocking=device.type == "cuda")


def download_tensors(tensors: Sequence[Tensor]) -> list[Tensor]:
    """On the CPU, after one wait for the device."""
    if not tensors[0].is_cuda:
        return [tensor.cpu() for tensor in tensors]
    copies = [torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=True) for x in tensors]
    for copy, tensor in zip(copies, tensors, strict=True):
        copy.copy_(tensor, non_blocking=True)
    torch.cuda.current_stream(tensors[0].device).synchronize()
    return copies
