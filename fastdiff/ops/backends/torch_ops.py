"""torch's own ops, arranged for a GPU: channels last throughout, with weights cast once.

Every plan falls back to this one.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdiff.ops import reference
from fastdiff.ops.feature import NORM_EPS, Feature, Norm, Resample, Shortcut
from fastdiff.ops.weight_cache import derive_from_weight


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def _cast_weight(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return weight if weight.dtype == dtype else derive_from_weight(Tensor.to, weight, dtype)


def _compute_scale_and_shift(parts: Sequence[Tensor], norm: Norm) -> tuple[Tensor, Tensor]:
    """The norm as x·scale + shift, each of (N, 1, 1, C), or of (C,) with no groups."""
    if not norm.groups:
        return norm.weight, norm.bias
    # Standard deviations, since a variance overflows 16 bits. Each is (N, groups, channels of a group).
    std_parts, mean_parts = zip(*(torch.std_mean(x, (1, 2), correction=0) for x in parts), strict=True)
    statistics = torch.cat([*std_parts, *mean_parts], 1).float()
    stds, means = statistics.unflatten(1, (2, norm.groups, -1)).unbind(1)
    variance_of_means, mean = torch.var_mean(means, 2, correction=0, keepdim=True)
    variance = torch.addcmul(variance_of_means, stds, stds).mean(2, keepdim=True)
    scale = norm.weight.view(norm.groups, -1) * (variance + NORM_EPS).rsqrt()
    shift = torch.addcmul(norm.bias.view(norm.groups, -1), mean, scale, value=-1)
    return scale.flatten(1)[:, None, None], shift.flatten(1)[:, None, None]


def group_norm(inputs: Sequence[Feature], norm: Norm) -> Tensor:
    """torch's CUDA group norm is planar, and so would transpose each feature there and back."""
    parts = [part.data for part in inputs]
    if needs_gradient(*parts, norm.weight, norm.bias):
        return reference.group_norm(inputs, norm)  # its fused backward pass saves more than that
    channels = [x.shape[3] for x in parts]
    concatenation = parts[0].new_empty(*parts[0].shape[:3], sum(channels))
    chunks = (
        tensor.split(channels, -1) for tensor in (*_compute_scale_and_shift(parts, norm), concatenation)
    )
    for x, scale, shift, result in zip(parts, *chunks, strict=True):
        torch.addcmul(shift, x, scale, out=result)
    return concatenation


def convolve_pointwise(inputs: Sequence[Feature], weight: Tensor) -> Tensor:
    return reference.convolve_pointwise(inputs, _cast_weight(weight, inputs[0].data.dtype))


def _make_upsampling_kernel(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Doubling and then 3×3 taps is a transposed convolution with 4×4, at 4/9 of the work.

    Along an axis its taps are (w₂, w₁ + w₂, w₀ + w₁, w₀).
    """
    taps = F.pad(weight.flip(0, 1), (0, 0, 0, 0, 1, 1, 1, 1))
    taps = taps[1:] + taps[:-1]
    return (taps[:, 1:] + taps[:, :-1]).permute(2, 3, 0, 1).to(dtype, memory_format=torch.channels_last)


def convolve_activated(
    x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | Shortcut | None, resample: Resample
) -> Feature:
    planes = x.permute(0, 3, 1, 2)
    if resample == "up":
        kernel = derive_from_weight(_make_upsampling_kernel, weight, x.dtype)
        y = F.conv_transpose2d(planes, kernel, stride=2, padding=1).permute(0, 2, 3, 1)
    else:
        y = reference.convolve_planes(
            planes, derive_from_weight(reference.as_kernel, weight, x.dtype, torch.channels_last), resample
        )
    y = y + _cast_weight(bias, x.dtype)[:, None, None]
    if not isinstance(residual, Shortcut):
        return Feature(y if residual is None else y + residual)
    # Each input's product is accumulated separately, so the inputs are never concatenated.
    rows, parts = y.flatten(0, 2), [part.data.flatten(0, 2) for part in residual.inputs]
    matrices = _cast_weight(residual.weight, x.dtype).split([part.shape[1] for part in parts])
    for part, matrix in zip(parts, matrices, strict=True):
        rows = rows.addmm(part, matrix) if needs_gradient(rows, part, matrix) else rows.addmm_(part, matrix)
    return Feature(rows.view(y.shape))


def norm_conv(
    inputs: Sequence[Feature],
    norm: Norm | None,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | Shortcut | None,
    resample: Resample,
) -> Feature:
    x = reference.concatenate_features(inputs) if norm is None else F.silu(group_norm(inputs, norm))
    return convolve_activated(x, weight, bias, residual, resample)
