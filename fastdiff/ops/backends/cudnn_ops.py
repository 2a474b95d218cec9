"""The Triton back end, with torch's convolution in place of its own."""

from collections.abc import Sequence

from torch import Tensor

from fastdiff.ops.backends import torch_ops, triton_ops
from fastdiff.ops.feature import Feature, Norm, Resample, Shortcut


def norm_conv(
    inputs: Sequence[Feature],
    norm: Norm | None,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | Shortcut | None,
    resample: Resample,
) -> Feature:
    activated = triton_ops.activate_inputs(inputs, norm, inputs[0].data.dtype)
    return torch_ops.convolve_activated(activated, weight, bias, residual, resample)
