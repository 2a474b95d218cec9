"""The Triton kernels as `torch.ops.fastdiff.*`: their shapes for the compiler, and their gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from fastdiff.kernels import conv as conv_kernels
from fastdiff.kernels import diffusion as diffusion_kernels
from fastdiff.kernels import heat as heat_kernels
from fastdiff.kernels import norm as norm_kernels
from fastdiff.kernels import sums as sums_kernels

ddim_step = custom_op("fastdiff::ddim_step", diffusion_kernels.compute_ddim_step, mutates_args=())
add_noise = custom_op("fastdiff::add_noise", diffusion_kernels.add_noise, mutates_args=())
heat = custom_op("fastdiff::heat", heat_kernels.blur_images, mutates_args=())
channel_sums = custom_op("fastdiff::channel_sums", sums_kernels.compute_channel_sums, mutates_args=())
group_moments = custom_op("fastdiff::group_moments", sums_kernels.compute_group_moments, mutates_args=())
norm = custom_op("fastdiff::norm", norm_kernels.apply_norm, mutates_args=())
norm_backward = custom_op("fastdiff::norm_backward", norm_kernels.compute_norm_gradients, mutates_args=())
conv = custom_op("fastdiff::conv", conv_kernels.compute_conv, mutates_args=())


def _allocate_like(*tensors: Tensor) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in tensors]


def _allocate_conv_results(image: Tensor, weights: Tensor, *others: Any) -> list[Tensor]:
    *_, shortcuts, _, resample, with_sums = others
    _, tiles, _, _ = conv_kernels.choose_layout(image, weights, shortcuts, resample)
    return conv_kernels.allocate_results(image, weights, resample, tiles, with_sums)


ddim_step.register_fake(lambda x, *_: x.new_empty(x.shape))
add_noise.register_fake(diffusion_kernels.allocate_noisy)
heat.register_fake(lambda u, sigmas, *_: _allocate_like(*[u] * sigmas.shape[0]))
channel_sums.register_fake(sums_kernels.allocate_sums)
group_moments.register_fake(lambda sums, *_: sums_kernels.allocate_moments(sums))
norm.register_fake(lambda inputs, *others: norm_kernels.allocate_concatenation(inputs, dtype=others[-1]))
norm_backward.register_fake(
    lambda _dy, inputs, _moments, weight, *_: [*_allocate_like(*inputs), weight.new_empty(2, weight.shape[0])]
)
conv.register_fake(_allocate_conv_results)


def _save_gains(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.x_gain, ctx.output_gain = inputs[2:]


def _compute_ddim_step_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return ctx.x_gain * gradient, ctx.output_gain * gradient, None, None


def _save_alpha2(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.save_for_backward(inputs[2])


def _compute_add_noise_gradients(ctx: Any, gradients: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    """(x0, ε) → (noisy, v) is a rotation. Its transpose is the same rotation with both pairs swapped."""
    noisy = gradients[0]
    velocity = gradients[1] if len(gradients) == 2 else torch.zeros_like(noisy)
    noise, clean = add_noise(velocity, noisy, *ctx.saved_tensors, True)
    return clean, noise, None, None


def _save_sigmas(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    _, sigmas, noise, noise_scale = inputs
    ctx.save_for_backward(sigmas)
    ctx.noise_scale = None if noise is None else noise_scale


def _compute_heat_gradients(ctx: Any, gradients: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    """The blur is symmetric, so it is its own transpose."""
    (sigmas,) = ctx.saved_tensors
    first, *others = (heat(part, sigmas[level, None], None, 0.0)[0] for level, part in enumerate(gradients))
    noise = None if ctx.noise_scale is None else ctx.noise_scale * gradients[0]
    return sum(others, first), None, noise, None


def _save_norm_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    parts, moments, weight, bias, ctx.groups, ctx.silu, _ = inputs
    ctx.save_for_backward(moments, weight, bias, *parts)


def _compute_norm_gradients(ctx: Any, gradient: Tensor) -> tuple[list[Tensor] | Tensor | None, ...]:
    """The inputs' gradients include the path through the moments, which therefore get none."""
    moments, weight, bias, *parts = ctx.saved_tensors
    others: list[Tensor | None] = [None] * len(parts)
    *parts, affine = norm_backward(gradient, parts, moments, weight, bias, ctx.groups, ctx.silu, others)
    return parts, None, affine[1], affine[0], None, None, None


ddim_step.register_autograd(_compute_ddim_step_gradients, setup_context=_save_gains)
add_noise.register_autograd(_compute_add_noise_gradients, setup_context=_save_alpha2)
heat.register_autograd(_compute_heat_gradients, setup_context=_save_sigmas)
norm.register_autograd(_compute_norm_gradients, setup_context=_save_norm_inputs)
