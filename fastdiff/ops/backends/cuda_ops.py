"""The CUDA C++ convolution for Hopper. The layers that it does not support run on the Triton back end."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdiff.errors import InputError
from fastdiff.kernels import device, packing
from fastdiff.kernels.tiling import HOPPER_BLOCK, choose_hopper_tile
from fastdiff.ops import extension
from fastdiff.ops.backends import triton_ops
from fastdiff.ops.feature import Feature, Layer, Norm, Resample, Shortcut
from fastdiff.ops.weight_cache import derive_from_weight

_C: Any = extension.MODULE
_DTYPES = torch.float16, torch.bfloat16, device.FP8  # in the order of `Type` in csrc/cuda/fused_conv.h


class ConvLaunch(NamedTuple):
    """csrc/cuda/binding.h reads these fields by name, and csrc/cuda/fused_conv.h describes them."""

    first_input: Tensor
    second_input: Tensor | None
    first_shortcut: Tensor | None
    second_shortcut: Tensor | None
    weights: Tensor
    weight_scale: Tensor | None
    moments: Tensor | None
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    bias: Tensor
    residual: Tensor | None
    result: Tensor
    activated: Tensor | None
    tile_sums: Tensor | None
    sample_count: int
    height: int
    width: int
    output_channels: int
    bias_stride: int
    upsampling: int
    tile_rows: int
    consumer_count: int
    program_count: int
    type_index: int


def _get_stream(x: Tensor) -> int:
    if not x.is_cuda:
        raise InputError(f"backend cuda: expected tensors on a CUDA GPU, got {x.device}")
    return torch.cuda.current_stream(x.device).cuda_stream


def _launch_conv(launch: ConvLaunch) -> None:
    if not hasattr(_C, "cuda_conv"):
        raise InputError("backend cuda: fastdiff was built without it; install again with nvcc 12 or later")
    x = launch.first_input
    for name, value in launch._asdict().items():
        if isinstance(value, Tensor) and value.device != x.device:
            raise InputError(f"backend cuda: expected {name} on {x.device}, got {value.device}")
    with torch.cuda.device_of(x):
        _C.cuda_conv(launch, device_index=x.get_device(), stream=_get_stream(x))


def _align_optional(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if tensor is None else device.align_tensor(tensor.to(dtype))


def _align_feature(features: Sequence[Feature], index: int) -> Tensor | None:
    return device.align_tensor(features[index].data) if index < len(features) else None


def _supports_layer(layer: Layer) -> bool:
    x, shortcut = layer.inputs[0].data, layer.shortcut
    images = [feature.data for feature in (*layer.inputs, *(shortcut.inputs if shortcut else ()))]
    return (
        device.get_properties(x.device).capability == 90
        and x.dtype in _DTYPES
        and layer.weight.shape[3] % HOPPER_BLOCK == 0
        and all(y.dtype == x.dtype and y.shape[3] % HOPPER_BLOCK == 0 and y.numel() for y in images)
        and (layer.resample == "none" or (layer.resample == "up" and not layer.norm and not shortcut))
    )


def _convolve_layer(
    layer: Layer, moments: Tensor | None, save_activated: bool
) -> tuple[Feature, Tensor | None]:
    """A `layer_gradients.Forward`."""
    if not _supports_layer(layer):
        return triton_ops.convolve_layer(layer, moments, save_activated)
    inputs, norm, weight, bias, _, resample = layer
    x, shortcut, upsampling = inputs[0].data, layer.shortcut, 2 if resample == "up" else 1
    (sample_count, height, width, _), (input_channels, output_channels) = x.shape, weight.shape[2:]
    shape = sample_count, height, width, output_channels
    tile = choose_hopper_tile(device.get_properties(x.device), shape, upsampling**2)
    dtype = triton_ops.get_operand_dtype(x, norm, weight)
    shortcut_inputs, shortcut_weight = shortcut or ((), None)
    weights, weight_scale = derive_from_weight(
        packing.pack_for_hopper, weight, dtype, resample, shortcut_weight
    )
    sums_shape = sample_count, tile.tile_count, output_channels, 2
    launch = ConvLaunch(
        first_input=device.align_tensor(x),
        second_input=_align_feature(inputs, 1),
        first_shortcut=_align_feature(shortcut_inputs, 0),
        second_shortcut=_align_feature(shortcut_inputs, 1),
        weights=weights,
        weight_scale=weight_scale,
        moments=_align_optional(moments, torch.float32),
        norm_weight=_align_optional(norm.weight if norm else None, torch.float32),
        norm_bias=_align_optional(norm.bias if norm else None, torch.float32),
        bias=device.align_tensor(bias.float()),
        residual=_align_optional(layer.identity_residual, x.dtype),
        result=x.new_empty(sample_count, upsampling * height, upsampling * width, output_channels),
        activated=x.new_empty(sample_count, height, width, input_channels) if save_activated else None,
        tile_sums=x.new_empty(sums_shape, dtype=torch.float64) if layer.needs_sums else None,
        sample_count=sample_count,
        height=height,
        width=width,
        output_channels=output_channels,
        bias_stride=output_channels if len(bias) > 1 else 0,
        upsampling=upsampling,
        tile_rows=tile.rows,
        consumer_count=tile.consumer_count,
        program_count=tile.program_count,
        type_index=_DTYPES.index(dtype),
    )
    _launch_conv(launch)
    return Feature(launch.result, launch.tile_sums), launch.activated


def norm_conv(
    inputs: Sequence[Feature],
    norm: Norm | None,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | Shortcut | None,
    resample: Resample,
) -> Feature:
    return triton_ops.run_layer(_convolve_layer, Layer(inputs, norm, weight, bias, residual, resample))
