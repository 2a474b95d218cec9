"""Σx and Σx² for each sample and channel, and a group norm's moments from them.

Each tile writes its own sums, and the tiles are added afterwards: with no atomics, results repeat exactly.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdiff.kernels.device import launch_kernel, wait_for_previous_kernel
from fastdiff.kernels.tiling import choose_group_tiling, choose_pass_tiling

_SUMS_STEPS = 4  # taken at once, since this pass keeps no other copy of its values


@triton.jit
def locate_pass_tile(
    pixels: tl.tensor, span: tl.tensor, PIXELS: tl.constexpr, CHANNELS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's sample, the first PIXELS of its `span` pixels, and its channels."""
    tiles = tl.cdiv(pixels, span)
    pixel = tl.program_id(0) % tiles * span + tl.arange(0, PIXELS)
    return (
        (tl.program_id(0) // tiles).to(tl.int64),
        pixel,
        tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS),
    )


@triton.jit
def store_pairs(pairs: tl.tensor, first: tl.tensor, second: tl.tensor, inside: tl.tensor) -> None:
    tl.store(pairs, first, inside)
    tl.store(pairs + 1, second, inside)


@triton.jit
def store_tile_sums(
    tile_sums: tl.tensor, values: tl.tensor, is_pixel: tl.tensor, channel: tl.tensor, channels: tl.tensor
) -> None:
    """Write the sums of (pixels, channels) `values` to this program's row of (tiles, C, 2), in float64.

    Squares are taken about the tile's own mean, so a large mean costs float32 no digits:
    Σx² = Σ(x − m)² + n·m².
    """
    count = tl.sum(is_pixel.to(tl.float32))
    mean = tl.sum(tl.where(is_pixel[:, None], values, 0.0), 0) / count
    centred = tl.where(is_pixel[:, None], values - mean[None, :], 0.0)
    squared_deviations = tl.sum(centred * centred, 0).to(tl.float64)
    total = mean.to(tl.float64) * count.to(tl.float64)
    pairs = tile_sums + 2 * (tl.program_id(0).to(tl.int64) * channels + channel)
    store_pairs(pairs, total, squared_deviations + total * mean.to(tl.float64), channel < channels)


@triton.jit
def _channel_sums_kernel(
    x: tl.tensor,
    tile_sums: tl.tensor,
    pixels: tl.tensor,
    channels: tl.tensor,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    wait_for_previous_kernel(USE_PDL)
    sample, pixel, channel = locate_pass_tile(pixels, PIXELS, PIXELS, CHANNELS)
    index = (sample * pixels + pixel)[:, None] * channels + channel[None, :]
    values = tl.load(x + index, (pixel < pixels)[:, None] & (channel < channels)[None, :], 0.0)
    store_tile_sums(tile_sums, values.to(tl.float32), pixel < pixels, channel, channels)


def allocate_sums(x: Tensor) -> Tensor:
    tiles, _, _ = choose_pass_tiling(x.shape, 1, _SUMS_STEPS)
    return x.new_empty(x.shape[0], tiles, x.shape[3], 2, dtype=torch.float64)


def compute_channel_sums(x: Tensor) -> Tensor:
    """(N, H, W, C) to (N, tiles, C, 2), in float64."""
    _, height, width, channels = x.shape
    _, grid, block = choose_pass_tiling(x.shape, channels, _SUMS_STEPS)
    block["PIXELS"] *= _SUMS_STEPS
    tile_sums = allocate_sums(x)
    launch_kernel(_channel_sums_kernel, grid, x.contiguous(), tile_sums, height * width, channels, **block)
    return tile_sums


@triton.jit
def get_group_channels(group_size: tl.tensor, MEMBERS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The channels of this program's group, padded to MEMBERS, and which of them belong to it."""
    member = tl.arange(0, MEMBERS)
    return tl.program_id(1) * group_size + member, member < group_size


@triton.jit
def add_tiles(
    tile_sums: tl.tensor,
    tiles: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
    channel_mask: tl.tensor,
    TILES: tl.constexpr,
) -> tl.tensor:
    """(TILES, channel, 2), which add up to the `channel_mask` channels' sums in this program's sample."""
    total = tl.zeros((TILES, channel.shape[0], 2), tile_sums.dtype.element_ty)
    for first in range(0, tiles, TILES):
        tile = (first + tl.arange(0, TILES))[:, None, None]
        pairs = 2 * ((tl.program_id(0).to(tl.int64) * tiles + tile) * channels + channel[None, :, None])
        total += tl.load(
            tile_sums + pairs + tl.arange(0, 2)[None, None, :],
            (tile < tiles) & channel_mask[None, :, None],
            0.0,
        )
    return total


@triton.jit(
    do_not_specialize=["first_tiles", "second_tiles", "first_channels", "channels", "group_size", "pixels"]
)
def _group_moments_kernel(
    first: tl.tensor,
    second: tl.tensor | None,
    moments: tl.tensor,
    first_tiles: tl.tensor,
    second_tiles: tl.tensor,
    first_channels: tl.tensor,
    channels: tl.tensor,
    group_size: tl.tensor,
    pixels: tl.tensor,
    eps: tl.tensor,
    MEMBERS: tl.constexpr,
    TILES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    wait_for_previous_kernel(USE_PDL)
    channel, is_member = get_group_channels(group_size, MEMBERS)
    in_first = channel < first_channels
    sums = add_tiles(first, first_tiles, channel, first_channels, is_member & in_first, TILES)
    if second is not None:
        in_second = is_member & (channel >= first_channels)
        sums += add_tiles(
            second, second_tiles, channel - first_channels, channels - first_channels, in_second, TILES
        )
    mean, square = tl.split(tl.sum(tl.sum(sums, 1), 0) / pixels / group_size)
    inverse_std = 1 / tl.sqrt_rn(tl.maximum((square - mean * mean).to(tl.float32), 0.0) + eps)
    pairs = moments + 2 * (tl.program_id(0) * channels + channel)
    store_pairs(pairs, mean.to(tl.float32), inverse_std, is_member)


def allocate_moments(sums: Sequence[Tensor]) -> Tensor:
    return sums[0].new_empty(sums[0].shape[0], sum(part.shape[2] for part in sums), 2, dtype=torch.float32)


def compute_group_moments(sums: Sequence[Tensor], groups: int, pixels: int, eps: float) -> Tensor:
    """(N, C, 2): the mean and 1/√(variance + eps) of each channel's group, over one or two inputs' sums."""
    moments = allocate_moments(sums)
    samples, channels, _ = moments.shape
    parts = sums[0].contiguous(), sums[1].contiguous() if len(sums) == 2 else None
    sizes = sums[0].shape[1], sums[-1].shape[1], sums[0].shape[2], channels, channels // groups, pixels
    launch_kernel(
        _group_moments_kernel,
        (samples, groups),
        *parts,
        moments,
        *sizes,
        eps,
        **choose_group_tiling(channels // groups),
    )
    return moments
