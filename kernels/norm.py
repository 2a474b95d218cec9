"""Group norm and SiLU in one pass over memory, and their gradients.

    x̂ = (x − mean)·inverse_std        z = x̂·weight + bias        y = z·sigmoid(z)

Each input is read in place and written to its own channels of the result. Without moments, x̂ = x.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdiff.kernels.device import launch_kernel, wait_for_previous_kernel
from fastdiff.kernels.sums import add_tiles, get_group_channels, locate_pass_tile, store_pairs
from fastdiff.kernels.tiling import choose_group_tiling, choose_pass_tiling, count_pass_steps


@triton.jit
def _load_pairs(pairs: tl.tensor, inside: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(pairs, inside, 0.0)[None, :], tl.load(pairs + 1, inside, 0.0)[None, :]


@triton.jit(do_not_specialize=["pixels", "steps"])
def _norm_kernel(
    x: tl.tensor,
    moments: tl.tensor | None,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,  # the result, or going backward, its gradient
    tile_sums: tl.tensor | None,  # backward: receives Σdz and Σdz·x̂, as (tiles, C, 2)
    group_means: tl.tensor | None,  # backward: each channel's group's means of dx̂ and dx̂·x̂, as (N, C, 2)
    other_gradient: tl.tensor | None,  # backward: what x's other readers add to
    x_gradient: tl.tensor | None,
    pixels: tl.tensor,
    steps: tl.tensor,
    channels: tl.tensor,  # of this input
    offset: tl.tensor,  # where they start among
    all_channels: tl.tensor,
    SILU: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """The backward passes recompute z, so they are the forward pass with another epilogue."""
    wait_for_previous_kernel(USE_PDL)
    sample, first_pixels, channel = locate_pass_tile(pixels, steps * PIXELS, PIXELS, CHANNELS)
    is_channel, output_channel = channel < channels, offset + channel
    pair_index = 2 * (sample * all_channels + output_channel)
    gain = tl.load(weight + output_channel, is_channel, 0.0).to(tl.float32)[None, :]
    shift = tl.load(bias + output_channel, is_channel, 0.0).to(tl.float32)[None, :]
    if moments is not None:
        mean, inverse_std = _load_pairs(moments + pair_index, is_channel)
    if group_means is not None:
        mean_gradient, mean_projection = _load_pairs(group_means + pair_index, is_channel)
    total, moment = tl.zeros((PIXELS, CHANNELS), tl.float32), tl.zeros((PIXELS, CHANNELS), tl.float32)

    for step in range(steps):
        pixel = first_pixels + step * PIXELS
        row, inside = (sample * pixels + pixel)[:, None], (pixel < pixels)[:, None] & is_channel[None, :]
        x_index, y_index = row * channels + channel[None, :], row * all_channels + output_channel[None, :]
        normalised = tl.load(x + x_index, inside, 0.0).to(tl.float32)
        if moments is not None:
            normalised = (normalised - mean) * inverse_std
        z = normalised * gain + shift

        if tile_sums is None and x_gradient is None:
            if SILU:
                z *= tl.sigmoid(z)
            tl.store(y + y_index, z.to(y.dtype.element_ty), inside)
        else:
            gradient = tl.load(y + y_index, inside, 0.0).to(tl.float32)
            if SILU:
                gate = tl.sigmoid(z)
                gradient *= gate * (1 + z * (1 - gate))
            if tile_sums is not None:
                total += gradient
                moment += gradient * normalised
            if x_gradient is not None:
                gradient *= gain
                if group_means is not None:
                    # dx = (dx̂ − mean(dx̂) − x̂·mean(dx̂·x̂))·inverse_std
                    gradient = (gradient - mean_gradient - normalised * mean_projection) * inverse_std
                if other_gradient is not None:
                    gradient += tl.load(other_gradient + x_index, inside, 0.0).to(tl.float32)
                tl.store(x_gradient + x_index, gradient, inside)

    if tile_sums is not None:
        pairs = tile_sums + 2 * (tl.program_id(0).to(tl.int64) * all_channels + output_channel)
        store_pairs(pairs, tl.sum(total, 0), tl.sum(moment, 0), is_channel)


@triton.jit(do_not_specialize=["tiles", "channels", "group_size", "pixels"])
def _group_means_kernel(
    tile_sums: tl.tensor,
    weight: tl.tensor,
    group_means: tl.tensor,
    sums: tl.tensor,  # (N, 1, C, 2): the tiles', added up
    tiles: tl.tensor,
    channels: tl.tensor,
    group_size: tl.tensor,
    pixels: tl.tensor,
    MEMBERS: tl.constexpr,
    TILES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    wait_for_previous_kernel(USE_PDL)
    channel, is_member = get_group_channels(group_size, MEMBERS)
    total, moment = tl.split(tl.sum(add_tiles(tile_sums, tiles, channel, channels, is_member, TILES), 0))
    coefficient = tl.load(weight + channel, is_member, 0.0).to(tl.float32) / pixels / group_size
    pair_index = 2 * (tl.program_id(0) * channels + channel)
    store_pairs(sums + pair_index, total, moment, is_member)
    store_pairs(
        group_means + pair_index, tl.sum(total * coefficient), tl.sum(moment * coefficient), is_member
    )


def _run_pass(
    inputs: Sequence[Tensor],
    moments: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    silu: bool,
    y: Tensor,
    tile_sums: Tensor | None = None,
    group_means: Tensor | None = None,
    gradients: Sequence[tuple[Tensor | None, Tensor]] = (),
) -> None:
    _, height, width, all_channels = y.shape
    offset, steps = 0, count_pass_steps(y.shape)
    for part, x in enumerate(inputs):
        _, grid, block = choose_pass_tiling(y.shape, x.shape[3], steps)
        forward = x.contiguous(), moments, weight.contiguous(), bias.contiguous(), y
        backward = tile_sums, group_means, *(gradients[part] if gradients else (None, None))
        sizes = height * width, steps, x.shape[3], offset, all_channels
        launch_kernel(_norm_kernel, grid, *forward, *backward, *sizes, SILU=silu, **block)
        offset += x.shape[3]


def allocate_concatenation(inputs: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    return inputs[0].new_empty(*inputs[0].shape[:3], sum(x.shape[3] for x in inputs), dtype=dtype)


def apply_norm(
    inputs: Sequence[Tensor],
    moments: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    groups: int,
    silu: bool,
    dtype: torch.dtype,
) -> Tensor:
    """`moments` are those of `inputs` in `groups` groups; only the gradient needs the count."""
    y = allocate_concatenation(inputs, dtype)
    _run_pass(inputs, moments, weight, bias, silu, y)
    return y


def compute_norm_gradients(
    y_gradient: Tensor,
    inputs: Sequence[Tensor],
    moments: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    groups: int,
    silu: bool,
    other_gradients: Sequence[Tensor | None],
) -> list[Tensor]:
    """The gradient of each input, plus its `other_gradients`; then (2, C), the bias's and the weight's."""
    samples, height, width, channels = y_gradient.shape
    tiles, _, _ = choose_pass_tiling(y_gradient.shape, channels, count_pass_steps(y_gradient.shape))
    sums = y_gradient.new_empty(samples, tiles, channels, 2, dtype=torch.float32)
    gradients = [
        (None if other is None else other.contiguous(), x.new_empty(x.shape))
        for other, x in zip(other_gradients, inputs, strict=True)
    ]
    common = inputs, moments, weight, bias, silu, y_gradient.contiguous()
    # With moments, dx needs the sums of its whole group, and so a second pass.
    _run_pass(*common, sums, gradients=gradients if moments is None else ())
    if moments is not None:
        tile_sums, group_means, sums = (
            sums,
            torch.empty_like(moments),
            sums.new_empty(samples, 1, channels, 2),
        )
        sizes = tiles, channels, channels // groups, height * width
        arguments = tile_sums, weight.contiguous(), group_means, sums, *sizes
        launch_kernel(
            _group_means_kernel, (samples, groups), *arguments, **choose_group_tiling(channels // groups)
        )
        _run_pass(*common, group_means=group_means, gradients=gradients)
    return [*(gradient for _, gradient in gradients), sums.mT.sum((0, 1)).to(weight.dtype).contiguous()]
