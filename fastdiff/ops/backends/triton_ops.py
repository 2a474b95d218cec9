"""The ops on the Triton kernels, with the signatures of `reference`.

The kernels do not check shapes, so whatever `api` has not checked is checked here.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastdiff.errors import InputError
from fastdiff.kernels import device, packing
from fastdiff.kernels.conv import get_result_pixels
from fastdiff.ops import reference
from fastdiff.ops.backends import layer_gradients, torch_ops
from fastdiff.ops.backends import triton_library as library
from fastdiff.ops.backends.fp8_reference import supports_fp8
from fastdiff.ops.backends.torch_ops import needs_gradient
from fastdiff.ops.devices import MIN_FP8_CAPABILITY
from fastdiff.ops.dispatch import get_backend_config
from fastdiff.ops.feature import NORM_EPS, Feature, Layer, Norm, Resample, Shortcut
from fastdiff.ops.weight_cache import derive_from_weight


def _check_shape(name: str, tensor: Tensor, *shape: int) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name}: expected shape {shape}, got {tuple(tensor.shape)}")


def _count_channels(inputs: Sequence[Feature], pixels: Sequence[int]) -> int:
    """The channels of one or two features, which must both be of (N, H, W) `pixels`."""
    if len(inputs) not in (1, 2):
        raise ValueError(f"inputs: expected one or two features, got {len(inputs)}")
    for data, sums, _ in inputs:
        _check_shape("input", data, *pixels, data.shape[-1])
        if sums is not None:
            _check_shape("sums", sums, pixels[0], sums.shape[1], data.shape[-1], 2)
    return sum(part.data.shape[-1] for part in inputs)


def _compute_moments(inputs: Sequence[Feature], norm: Norm) -> Tensor | None:
    samples, height, width, _ = inputs[0].data.shape
    channels = _count_channels(inputs, (samples, height, width))
    _check_shape("the norm's weight", norm.weight, channels)
    _check_shape("the norm's bias", norm.bias, channels)
    if not norm.groups:
        return None
    if channels % norm.groups:
        raise ValueError(f"groups: expected a divisor of {channels} channels, got {norm.groups}")
    sums = [library.channel_sums(data.detach()) if sums is None else sums for data, sums, _ in inputs]
    return library.group_moments(sums, norm.groups, height * width, NORM_EPS)


def _check_layer(
    pixels: Sequence[int], inputs: int, weight: Tensor, bias: Tensor, residual: Tensor | Shortcut | None
) -> None:
    """`pixels` is the result's (N, H, W)."""
    outputs = weight.shape[-1]
    _check_shape("weight", weight, 3, 3, inputs, outputs)
    _check_shape("bias", bias, 1 if len(bias) == 1 else pixels[0], outputs)
    if isinstance(residual, Shortcut):
        _check_shape(
            "the shortcut's weight", residual.weight, _count_channels(residual.inputs, pixels), outputs
        )
    elif residual is not None:
        _check_shape("residual", residual, *pixels, outputs)


def _normalise_inputs(inputs: Sequence[Feature], norm: Norm, silu: bool, dtype: torch.dtype) -> Tensor:
    parts, moments = [part.data for part in inputs], _compute_moments(inputs, norm)
    return library.norm(parts, moments, norm.weight, norm.bias, norm.groups, silu, dtype)


def group_norm(inputs: Sequence[Feature], norm: Norm) -> Tensor:
    return _normalise_inputs(inputs, norm, False, inputs[0].data.dtype)


def get_operand_dtype(x: Tensor, norm: Norm | None, weight: Tensor) -> torch.dtype:
    """The dtype that the convolution multiplies in."""
    if get_backend_config().precision != "fp8" or x.dtype != torch.float16:
        return x.dtype
    if (capability := device.get_properties(x.device).capability) < MIN_FP8_CAPABILITY:
        raise InputError(f"precision fp8: expected a GPU of sm_89 or later, got sm_{capability}")
    return device.FP8 if supports_fp8(norm, weight) else x.dtype


def activate_inputs(inputs: Sequence[Feature], norm: Norm | None, dtype: torch.dtype) -> Tensor:
    return (
        reference.concatenate_features(inputs)
        if norm is None
        else _normalise_inputs(inputs, norm, True, dtype)
    )


def convolve_layer(layer: Layer, moments: Tensor | None, _save_activated: bool) -> tuple[Feature, Tensor]:
    """A `layer_gradients.Forward`: the norm's pass, then the convolution."""
    inputs, norm, weight, bias, _, resample = layer
    x, parts = inputs[0].data, [part.data for part in inputs]
    dtype = get_operand_dtype(x, norm, weight)
    image = (
        reference.concatenate_features(inputs)
        if norm is None
        else library.norm(parts, moments, *norm, True, dtype)
    )
    shortcuts, shortcut_weights = [], []
    if layer.shortcut:
        shortcuts = [part.data.to(x.dtype) for part in layer.shortcut.inputs]
        channels = tuple(part.shape[3] for part in shortcuts)
        shortcut_weights = derive_from_weight(packing.pack_shortcut, layer.shortcut.weight, x.dtype, channels)
    packed, scale = derive_from_weight(packing.pack_conv, weight, image.dtype, resample)
    result, *sums = library.conv(
        image,
        packed,
        scale,
        bias,
        layer.identity_residual,
        shortcuts,
        shortcut_weights,
        resample,
        layer.needs_sums,
    )
    return Feature(result, sums[0] if sums else None), image


def run_layer(forward: layer_gradients.Forward, layer: Layer) -> Feature:
    inputs, norm, weight, bias, residual, resample = layer
    x, is_training = inputs[0].data, needs_gradient(*layer_gradients.list_operands(layer))
    if is_training and (norm is None or resample != "none"):
        return torch_ops.convolve_activated(
            activate_inputs(inputs, norm, x.dtype), weight, bias, residual, resample
        )
    moments = None if norm is None else _compute_moments(inputs, norm)
    _check_layer(get_result_pixels(x, resample), _count_channels(inputs, x.shape[:3]), weight, bias, residual)
    return (
        layer_gradients.run_differentiable(forward, layer, moments)
        if is_training
        else forward(layer, moments, False)[0]
    )


def norm_conv(
    inputs: Sequence[Feature],
    norm: Norm | None,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | Shortcut | None,
    resample: Resample,
) -> Feature:
    return run_layer(convolve_layer, Layer(inputs, norm, weight, bias, residual, resample))


def ddim_step(x: Tensor, output: Tensor, x_gain: float, output_gain: float) -> Tensor:
    return library.ddim_step(x, output, x_gain, output_gain)


def add_noise(clean: Tensor, noise: Tensor, alpha2: Tensor, prediction: str) -> tuple[Tensor, Tensor]:
    if needs_gradient(alpha2):
        return reference.add_noise(clean, noise, alpha2, prediction)
    results = library.add_noise(clean, noise, alpha2, prediction == "v")
    return results[0], {"v": results[-1], "noise": noise, "x0": clean}[prediction]


def heat(u: Tensor, sigma: Tensor) -> Tensor:
    if needs_gradient(sigma):
        return reference.heat(u, sigma)
    return library.heat(u, sigma[None], None, 0.0)[0]


def heat_pair(
    u: Tensor, sigma: Tensor, sharper: Tensor, noise: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    if needs_gradient(sigma, sharper):
        return reference.heat_pair(u, sigma, sharper, noise, scale)
    noisy, target = library.heat(u, torch.stack([sigma, sharper]), noise, scale)
    return noisy, target
