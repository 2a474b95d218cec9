"""Weights as the convolution reads them: (taps, C_out, C_in), since 8-bit products need C_in innermost.

Each function returns new memory, never a view of the weight.
"""

import torch
from torch import Tensor

from fastdiff.kernels.device import FP8
from fastdiff.kernels.tiling import HOPPER_BLOCK


def _fold_upsampling(weight: Tensor) -> Tensor:
    """(3, 3, …) taps on the doubled image as (2, 2) phases of (2, 2) taps on the original.

    Along an axis, an even pixel of the result reads the originals (i − 1, i, i) and an odd one
    (i, i, i + 1). Taps that read the same pixel are added.
    """

    def fold_first_axis(taps: Tensor) -> Tensor:
        before, centre, after = taps
        return torch.stack([before, centre + after, before + centre, after]).unflatten(0, (2, 2))

    rows = fold_first_axis(weight)  # phase y, tap y, x
    return fold_first_axis(rows.movedim(2, 0)).permute(2, 0, 3, 1, 4, 5)


def _transpose_weight(weight: Tensor, dtype: torch.dtype) -> Tensor:
    matrices = weight.reshape(-1, *weight.shape[-2:]).mT
    return matrices.to(dtype, memory_format=torch.contiguous_format, copy=True)


def _scale_weight(
    weight: Tensor, dtype: torch.dtype, resample: str, shortcut: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    weight = _fold_upsampling(weight.float()) if resample == "up" else weight.float()
    if dtype != FP8:
        return weight, None
    max_magnitude = weight.abs().flatten(0, -2).amax(0)
    scale = (max_magnitude / torch.finfo(FP8).max).clamp(min=torch.finfo(torch.float32).tiny)
    if shortcut is not None:  # it is divided too, and must still fit fp16
        scale = torch.maximum(scale, shortcut.float().abs().amax(0) / 2**15)
    return weight / scale, scale


def pack_conv(weight: Tensor, dtype: torch.dtype, resample: str) -> tuple[Tensor, Tensor | None]:
    """A (3, 3, C_in, C_out) weight, and in fp8 the scale that each output channel was divided by."""
    weight, scale = _scale_weight(weight, dtype, resample)
    return _transpose_weight(weight, dtype), scale


def _pack_planes(weight: Tensor, dtype: torch.dtype, phases: int) -> Tensor:
    """Bytes, as (phases, output blocks, input blocks, taps · planes · 64 outputs · 16 bytes of inputs)."""
    inputs, outputs = (count // HOPPER_BLOCK for count in weight.shape[-2:])
    split = weight.reshape(
        phases, -1, inputs, 4 * dtype.itemsize, 16 // dtype.itemsize, outputs, HOPPER_BLOCK
    )
    ordered = split.permute(0, 5, 2, 1, 3, 6, 4).to(dtype, memory_format=torch.contiguous_format, copy=True)
    return ordered.flatten(3).view(torch.uint8)


def pack_for_hopper(
    weight: Tensor, dtype: torch.dtype, resample: str, shortcut: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """As `pack_conv`, in the order in which csrc/cuda streams them, with the shortcut's blocks among them."""
    weight, scale = _scale_weight(weight, dtype, resample, shortcut)
    stream = _pack_planes(weight, dtype, 4 if resample == "up" else 1)
    if shortcut is None:
        return stream, scale
    shortcut_stream = (
        _pack_planes(shortcut, dtype, 1)
        if scale is None
        else _pack_planes(shortcut / scale, torch.float16, 1)
    )
    blocks, count = stream.shape[2], shortcut_stream.shape[2]
    shortcut_chunks = shortcut_stream.tensor_split(
        [-(-count * block // blocks) for block in range(1, blocks)], 2
    )
    chunks = (
        chunk.flatten(2) for pair in zip(shortcut_chunks, stream.unbind(2), strict=True) for chunk in pair
    )
    return torch.cat([chunk.view(torch.int64) for chunk in chunks if chunk.numel()], 2), scale


def pack_shortcut(weight: Tensor, dtype: torch.dtype, channels: tuple[int, ...]) -> list[Tensor]:
    """A (C_in, C_out) weight, as one single tap for each input."""
    return [_transpose_weight(part, dtype) for part in weight.split(list(channels))]
