"""A fused layer in training: its own forward pass, and a backward pass of cuDNN's products and our norm."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastdiff.ops import reference
from fastdiff.ops.backends import triton_library as library
from fastdiff.ops.dispatch import disable_fp8
from fastdiff.ops.feature import Feature, Layer

# (layer, the norm's moments, whether the second result is needed) to the result and silu(norm(inputs)).
Forward = Callable[[Layer, Tensor | None, bool], tuple[Feature, Tensor | None]]


def list_operands(layer: Layer) -> list[Tensor | None]:
    """All that may need a gradient, in the order in which `_FusedLayer` returns them."""
    shortcut = layer.shortcut
    return [
        layer.weight,
        layer.bias,
        *(layer.norm[:2] if layer.norm else (None, None)),
        shortcut.weight if shortcut else layer.identity_residual,
        *(part.data for part in (*layer.inputs, *(shortcut.inputs if shortcut else ()))),
    ]


def _compute_shortcut_gradients(gradient: Tensor, weight: Tensor, parts: list[Tensor]) -> list[Tensor]:
    """Of the weight, then of each input."""
    matrices = weight.to(gradient.dtype).split([x.shape[3] for x in parts])
    rows = gradient.flatten(0, 2)
    weight_gradient = torch.cat([x.flatten(0, 2).T.to(rows.dtype) @ rows for x in parts])
    return [weight_gradient, *(gradient @ matrix.T for matrix in matrices)]


class _FusedLayer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, forward: Forward, layer: Layer, moments: Tensor | None, *operands: Tensor | None
    ) -> Any:
        assert layer.norm is not None
        with disable_fp8():
            result, activated = forward(layer, moments, True)
        ctx.set_materialize_grads(False)
        ctx.groups, ctx.input_count = layer.norm.groups, len(layer.inputs)
        weight, _, norm_weight, norm_bias, residual, *parts = operands
        shortcut = residual if layer.shortcut else None
        ctx.save_for_backward(activated, moments, weight, norm_weight, norm_bias, shortcut, *parts)
        if result.sums is not None:
            ctx.mark_non_differentiable(result.sums)
        return result.data, result.sums, *(part.data for part in layer.inputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor | None, _sums: None, *residual_gradients: Tensor | None) -> Any:
        activated, moments, weight, norm_weight, norm_bias, shortcut, *parts = ctx.saved_tensors
        if gradient is None:
            return *[None] * 8, *residual_gradients, *[None] * (len(parts) - ctx.input_count)
        gradient = gradient.contiguous()
        kernel = reference.as_kernel(weight, activated.dtype, torch.channels_last)
        planes, ones = (x.permute(0, 3, 1, 2) for x in (gradient, activated)), [1, 1]
        planes_gradient, kernel_gradient, _ = torch.ops.aten.convolution_backward(
            *planes, kernel, None, ones, ones, ones, False, [0, 0], 1, [True, True, False]
        )
        norm = moments, norm_weight, norm_bias, ctx.groups, True
        *input_gradients, affine = library.norm_backward(
            planes_gradient.permute(0, 2, 3, 1), parts[: ctx.input_count], *norm, residual_gradients
        )
        residual_gradient, shortcut_gradients = gradient if ctx.needs_input_grad[7] else None, list[Tensor]()
        if shortcut is not None:
            residual_gradient, *shortcut_gradients = _compute_shortcut_gradients(
                gradient, shortcut, parts[ctx.input_count :]
            )
        weight_gradient = kernel_gradient.permute(2, 3, 1, 0).to(
            weight.dtype, memory_format=torch.contiguous_format
        )
        bias_gradient = gradient.sum(
            (1, 2), dtype=torch.float32
        )  # autograd adds the samples' where they share one
        layer_gradients = weight_gradient, bias_gradient, affine[1], affine[0], residual_gradient
        return None, None, None, *layer_gradients, *input_gradients, *shortcut_gradients


def run_differentiable(forward: Forward, layer: Layer, moments: Tensor | None) -> Feature:
    """For a layer that has a norm, and does not resample."""
    result, sums, *parts = _FusedLayer.apply(forward, layer, moments, *list_operands(layer))
    return Feature(result, sums, [Feature(x, part.sums) for x, part in zip(parts, layer.inputs, strict=True)])
