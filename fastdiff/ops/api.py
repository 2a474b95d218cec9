"""The public ops. Each checks its arguments and dispatches to the current back end."""

import math
from collections.abc import Sequence
from typing import Literal, get_args

import torch
from torch import Tensor

from fastdiff.ops import reference
from fastdiff.ops.dispatch import PRECISIONS, get_backend_config, select_op
from fastdiff.ops.feature import Biases, Feature, Layers, Norm, Pending, Resample, Shortcut

Parameterisation = Literal["noise", "v", "x0"]
PREDICTIONS = get_args(Parameterisation)


def to_feature(planes: Tensor, patch: int = 1) -> Feature:
    """(N, C, H, W) in the working precision, with each patch×patch square folded into channels."""
    precision = get_backend_config().precision
    dtype = PRECISIONS[precision] if precision else planes.dtype
    from_planes = select_op("from_planes", planes) if dtype == planes.dtype else reference.from_planes
    return Feature(from_planes(planes, patch, dtype))


def to_planes(feature: Feature, patch: int = 1) -> Tensor:
    """The inverse of `to_feature`, in the feature's precision."""
    return select_op("to_planes", feature.data)(feature.data, patch)


def check_usable(like: Tensor) -> None:
    """Raise if the current back end and precision do not support the device of `like`."""
    select_op("norm_conv", to_feature(like.new_zeros(1, 1, 1, 1)).data)


def norm_conv(
    inputs: Sequence[Feature],
    norm: Norm | None,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | Shortcut | None = None,
    resample: Resample = "none",
) -> Feature:
    """conv3x3(zero_pad(silu(group_norm(cat(inputs))))) + bias + residual.

    Without `norm` there is no SiLU either. `inputs` is one or two features, `weight` is
    (3, 3, C_in, C_out), and `bias` is (N, C_out) or (1, C_out).
    """
    data = inputs[0].data
    implementation = data.chain.norm_conv if isinstance(data, Pending) else select_op("norm_conv", data)
    return implementation(inputs, norm, weight, bias, residual, resample)


def run_chain(layers: Layers, feature: Feature, biases: Biases, weight: Tensor) -> Feature:
    """layers(feature, biases), which depends on nothing else but the network that has `weight`.

    It uses features and biases in `norm_conv` alone, uses all results and returns the last.
    """
    return select_op("run_chain", feature.data)(layers, feature, biases, weight)


def group_norm(inputs: Sequence[Feature], norm: Norm) -> Tensor:
    return select_op("group_norm", inputs[0].data)(inputs, norm)


def convolve_pointwise(inputs: Sequence[Feature], weight: Tensor) -> Tensor:
    """cat(inputs) @ weight: a 1×1 convolution with a (C_in, C_out) weight."""
    return select_op("convolve_pointwise", inputs[0].data)(inputs, weight)


def apply_muon_step(
    weights: Sequence[Tensor], momenta: Sequence[Tensor], rate: Tensor, decay: float, momentum: float
) -> None:
    """Update (3, 3, C_in, C_out) weights and their momenta in place. Their gradients may be overwritten."""
    select_op("apply_muon_step", weights[0])(weights, momenta, rate, decay, momentum)


def check_prediction(prediction: str) -> None:
    if prediction not in PREDICTIONS:
        raise ValueError(f"prediction: expected one of {', '.join(PREDICTIONS)}, got {prediction!r}")


def _check_same_shape(name: str, tensor: Tensor, like: Tensor) -> None:
    if tensor.shape != like.shape:
        raise ValueError(f"{name}: expected shape {tuple(like.shape)}, got {tuple(tensor.shape)}")


def _check_per_sample(name: str, values: Tensor, batch: Tensor) -> None:
    if values.shape != batch.shape[:1]:
        raise ValueError(
            f"{name}: expected shape ({len(batch)},), one value per sample, got {tuple(values.shape)}"
        )


def ddim_step(
    x: Tensor, output: Tensor, alpha2: float, alpha2_next: float, prediction: Parameterisation = "noise"
) -> Tensor:
    """Move x = α·x0 + σ·ε to the next level, given the network's `output`: α'·x0 + σ'·ε, with σ² = 1 − α².

    `alpha2_next=1` returns the estimate of x0.
    """
    check_prediction(prediction)
    _check_same_shape("the network's output", output, x)
    alpha, sigma = math.sqrt(alpha2), math.sqrt(1 - alpha2)
    alpha_next, sigma_next = math.sqrt(alpha2_next), math.sqrt(1 - alpha2_next)
    # x0 and ε are both linear in x and the output, so the step is two gains, computed here in float64.
    if prediction == "noise":
        gains = alpha_next / alpha, sigma_next - alpha_next * sigma / alpha
    elif prediction == "v":
        gains = alpha_next * alpha + sigma_next * sigma, sigma_next * alpha - alpha_next * sigma
    else:
        gains = sigma_next / sigma, alpha_next - sigma_next * alpha / sigma
    return select_op("ddim_step", x)(x, output, *gains)


def add_noise(
    clean: Tensor, noise: Tensor, alpha2: Tensor, prediction: Parameterisation = "noise"
) -> tuple[Tensor, Tensor]:
    """The noisy image α·x0 + σ·ε and its training target: ε, v = α·ε − σ·x0, or x0. `alpha2` is (N,)."""
    check_prediction(prediction)
    _check_same_shape("noise", noise, clean)
    _check_per_sample("alpha2", alpha2, clean)
    return select_op("add_noise", clean)(clean, noise, alpha2, prediction)


def _check_heat(u: Tensor, sigma: Tensor) -> None:
    if u.ndim != 4 or not u.is_floating_point():
        raise ValueError(f"u: expected floats of shape (N, C, H, W), got {u.dtype} {tuple(u.shape)}")
    _check_per_sample("sigma", sigma, u)


def heat(u: Tensor, sigma: Tensor) -> Tensor:
    """Blur by the heat equation with Neumann borders: DCT, times exp(−(fx² + fy²)·σ²/2), and back.

    `u` is (N, C, H, W) and `sigma` is (N,), in pixels. The mean of each image is kept.
    """
    _check_heat(u, sigma)
    promoted = u.to(torch.promote_types(u.dtype, torch.float32))
    return select_op("heat", promoted)(promoted, sigma.to(u.device)).to(u.dtype)


def heat_pair(
    u: Tensor, sigma: Tensor, sharper: Tensor, noise: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """A training pair of the heat process: heat(u, sigma) + scale·noise, and heat(u, sharper)."""
    _check_heat(u, sigma)
    _check_per_sample("sharper", sharper, u)
    _check_same_shape("noise", noise, u)
    return select_op("heat_pair", u)(u, sigma, sharper, noise, scale)
