"""The layers that precision fp8 quantises, and their expected result in plain torch."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdiff.ops import reference
from fastdiff.ops.feature import Feature, Norm, Resample, Shortcut

_FP8 = torch.float8_e4m3fn
# A narrower layer averages its rounding errors over too few products, and is bound by memory anyway.
# The head, whose errors would go straight into the result, is always among them.
_MIN_CHANNELS = 128


def supports_fp8(norm: Norm | None, weight: Tensor) -> bool:
    """Only a group norm's output is guaranteed to fit fp8's range."""
    return norm is not None and norm.groups > 0 and min(weight.shape[2:]) >= _MIN_CHANNELS


def norm_conv(
    inputs: Sequence[Feature],
    norm: Norm | None,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | Shortcut | None,
    resample: Resample,
) -> Feature:
    if norm is not None and supports_fp8(norm, weight):
        x = F.silu(reference.group_norm(inputs, norm))
        scale = weight.abs().amax((0, 1, 2)).clamp(min=1e-30) / torch.finfo(_FP8).max
        inputs, norm = [Feature(x.to(_FP8).to(x.dtype))], None
        weight = (weight / scale).to(_FP8).to(weight.dtype) * scale
    return reference.norm_conv(inputs, norm, weight, bias, residual, resample)
