"""Every op in plain torch. These are the specification that the other back ends are tested against."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdiff.ops.feature import NORM_EPS, Biases, Feature, Layers, Norm, Resample, Shortcut

# Decay factors are clamped at e^−30: smaller ones are negligible, and subnormal numbers are very slow.
MAX_DECAY_EXPONENT = 30


def concatenate_features(inputs: Sequence[Feature]) -> Tensor:
    return inputs[0].data if len(inputs) == 1 else torch.cat([part.data for part in inputs], -1)


def from_planes(planes: Tensor, patch: int, dtype: torch.dtype) -> Tensor:
    return F.pixel_unshuffle(planes, patch).permute(0, 2, 3, 1).to(dtype).contiguous()


def to_planes(image: Tensor, patch: int) -> Tensor:
    return F.pixel_shuffle(image.permute(0, 3, 1, 2), patch)


def group_norm(inputs: Sequence[Feature], norm: Norm) -> Tensor:
    x = concatenate_features(inputs)
    weight, bias = norm.weight.to(x.dtype), norm.bias.to(x.dtype)
    if not norm.groups:
        return x * weight + bias
    # torch's channels-last CPU kernel takes E[x²] − E[x]² in float32, which a large mean ruins.
    planes = x.permute(0, 3, 1, 2).contiguous()
    return F.group_norm(planes, norm.groups, weight, bias, NORM_EPS).permute(0, 2, 3, 1).contiguous()


def convolve_pointwise(inputs: Sequence[Feature], weight: Tensor) -> Tensor:
    x = concatenate_features(inputs)
    return x @ weight.to(x.dtype)


def as_kernel(weight: Tensor, dtype: torch.dtype, layout: torch.memory_format) -> Tensor:
    return weight.permute(3, 2, 0, 1).to(dtype, memory_format=layout, copy=True)


def convolve_planes(planes: Tensor, kernel: Tensor, resample: Resample) -> Tensor:
    """(N, C, H, W) in, (N, H, W, C) out."""
    if resample == "down":
        return F.conv2d(F.pad(planes, (0, 1, 0, 1)), kernel, stride=2).permute(0, 2, 3, 1)
    if resample == "up":
        planes = F.interpolate(planes, scale_factor=2.0)
    return F.conv2d(planes, kernel, padding=1).permute(0, 2, 3, 1)


def convolve_3x3(x: Tensor, weight: Tensor, resample: Resample) -> Tensor:
    # Channels last is a GPU's fast layout. On a CPU, the planar one sums with less rounding.
    layout = torch.channels_last if x.is_cuda else torch.contiguous_format
    planes = x.permute(0, 3, 1, 2).contiguous(memory_format=layout)
    return convolve_planes(planes, as_kernel(weight, x.dtype, layout), resample)


def norm_conv(
    inputs: Sequence[Feature],
    norm: Norm | None,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | Shortcut | None,
    resample: Resample,
) -> Feature:
    x = concatenate_features(inputs) if norm is None else F.silu(group_norm(inputs, norm))
    y = convolve_3x3(x, weight, resample) + bias[:, None, None].to(x.dtype)
    if isinstance(residual, Shortcut):
        residual = convolve_pointwise(*residual)
    return Feature(y if residual is None else y + residual)


def run_chain(layers: Layers, feature: Feature, biases: Biases, weight: Tensor) -> Feature:
    return layers(feature, biases)


def ddim_step(x: Tensor, output: Tensor, x_gain: float, output_gain: float) -> Tensor:
    return (output_gain * output.to(x.dtype)).add_(x, alpha=x_gain)


def add_noise(clean: Tensor, noise: Tensor, alpha2: Tensor, prediction: str) -> tuple[Tensor, Tensor]:
    alpha2 = alpha2.reshape(-1, *[1] * (clean.ndim - 1))
    alpha, sigma = alpha2.sqrt(), (1 - alpha2).sqrt()
    noisy = alpha * clean + sigma * noise
    if prediction == "v":
        return noisy, alpha * noise - sigma * clean
    return noisy, noise if prediction == "noise" else clean


def compute_orthogonalisers(grams: Tensor) -> Tensor:
    """Given MᵀM for each M, the Q for which M·Q has M's singular vectors and singular values near 1.

    This is Muon's Newton–Schulz iteration (Jordan et al., 2024), with its coefficients. Run on the small
    Gram matrices, layers of any input width share one batched product.
    """
    identity = torch.eye(grams.shape[-1], device=grams.device)
    trace = grams.diagonal(dim1=1, dim2=2).sum(1)[:, None, None] + 1e-30
    grams, q = grams / trace, identity * trace.rsqrt()
    for remaining in reversed(range(5)):
        factor = torch.baddbmm(grams, grams, grams, beta=-4.7750, alpha=2.0315) + 3.4445 * identity
        q = q @ factor
        if remaining:
            grams = factor @ grams @ factor
    return q


def apply_muon_step(
    weights: Sequence[Tensor], momenta: Sequence[Tensor], rate: Tensor, decay: float, momentum: float
) -> None:
    for width in dict.fromkeys(weight.shape[-1] for weight in weights):
        group, means = ([x for x in tensors if x.shape[-1] == width] for tensors in (weights, momenta))
        gradients = [weight.grad for weight in group if weight.grad is not None]
        torch._foreach_lerp_(means, gradients, 1 - momentum)
        torch._foreach_lerp_(gradients, means, momentum)  # Nesterov
        torch._foreach_mul_(group, 1 - decay * rate)
        updates = [gradient.flatten(0, 2) for gradient in gradients]
        mixers = compute_orthogonalisers(torch.stack([update.T @ update for update in updates])) * rate
        for weight, update, mixer in zip(group, updates, mixers, strict=True):
            weight.view_as(update).addmm_(update, mixer, alpha=-1)


def compute_cosine_basis(size: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """The orthonormal DCT-II matrix, a row for each frequency πk/size, and those frequencies."""
    k = torch.arange(size, device=like.device)
    # The angle is reduced in integers, so that it keeps its precision at any size.
    steps = k[:, None] * (2 * k + 1)
    steps = steps - (steps + 2 * size) // (4 * size) * (4 * size)
    basis = torch.cos(steps.to(like.dtype) * (math.pi / (2 * size)))
    scale = torch.where(k == 0, 1.0, 2.0).to(like.dtype).div(size).sqrt()
    return scale[:, None] * basis, k.to(like.dtype) * (math.pi / size)


def _has_reduced_precision_matmul(u: Tensor) -> bool:
    """Autocast and TF32 round a product's operands to ten bits. A compiler cannot read TF32's setting."""
    if u.dtype != torch.float32 or not (u.is_cuda or u.is_cpu):
        return False
    if torch.is_autocast_enabled(u.device.type):
        return True
    return u.is_cuda and (
        torch.compiler.is_compiling() or torch.backends.cuda.matmul.fp32_precision == "tf32"
    )


def heat(u: Tensor, sigma: Tensor) -> Tensor:
    if _has_reduced_precision_matmul(u):
        return heat(u.double(), sigma).float()  # unlike a setting, this also holds for the backward pass
    rows, fy = compute_cosine_basis(u.shape[2], u)
    columns, fx = compute_cosine_basis(u.shape[3], u)
    time = sigma.to(u.dtype)[:, None, None, None] ** 2 / 2
    decay = torch.exp((-(fy[:, None] ** 2 + fx**2) * time).clamp(min=-MAX_DECAY_EXPONENT))
    mean = u.mean(
        (2, 3), keepdim=True
    )  # subtracted, or its rounding error would dominate the other frequencies
    return mean + rows.T @ (decay * (rows @ (u - mean) @ columns.T)) @ columns


def heat_pair(
    u: Tensor,
    sigma: Tensor,
    sharper: Tensor,
    noise: Tensor,
    scale: float,
    blur: Callable[[Tensor, Tensor], Tensor] = heat,
) -> tuple[Tensor, Tensor]:
    return blur(u, sigma) + scale * noise, blur(u, sharper)
