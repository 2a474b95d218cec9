"""The heat blur as two matrix products an image, in place of four cosine transforms.

Along an axis of n pixels, the DCT, the decay and the inverse DCT together are one symmetric matrix:

    M[i, j] = g(|i − j|) + g(i + j + 1)        the pixel itself, and its mirror image in the border
    g(d) = (1 + 2·Σₖ exp(−(πk/n)²·σ²/2)·cos(πkd/n)) / 2n,  k = 1 … n − 1

Only the profile g is stored; tiles of M are made from it as they are needed.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdiff.errors import InputError
from fastdiff.kernels.device import launch_kernel

_MAX_SIDE = 32_000  # the product k·d must fit 32 bits

# From σ = 2 on, g is a Gaussian to within 1e-8, and 2e-9 of its mass lies beyond 6σ. Below that, the
# spectrum is cut off at the pixel frequency and g decays only as 1/d², so M is used in full.
_MIN_BANDED_SIGMA = tl.constexpr(2.0)
_BAND_SIGMAS = tl.constexpr(6.0)

_TILE = 64  # with 8 warps, the two accumulators of a pair take 32 registers a thread
_DEPTH = 16  # the minimum that tl.dot takes: float32 products hold their whole depth in registers


@triton.jit
def _profile_kernel(
    sigmas: tl.tensor, cosines: tl.tensor, profiles: tl.tensor, size: tl.tensor, TILE: tl.constexpr
) -> None:
    """g(0) … g(2n − 1) for each σ, summed in float64. `cosines` holds cos(πm/n) for one period."""
    level = tl.program_id(0).to(tl.int64)
    distance = tl.program_id(1) * TILE + tl.arange(0, TILE)
    scaled_sigma = tl.load(sigmas + level).to(tl.float64) * math.pi / size
    total = tl.zeros((TILE,), tl.float64)
    for start in range(0, size, TILE):
        k = start + tl.arange(0, TILE)
        decay = tl.exp(-0.5 * (k * scaled_sigma) * (k * scaled_sigma)) * tl.where(k == 0, 1, 2)
        waves = tl.load(cosines + distance[:, None] * k[None, :] % (2 * size))
        total += tl.sum(waves * tl.where(k < size, decay, 0.0)[None, :], 1)
    tl.store(profiles + level * 2 * size + distance, total / (2 * size), distance < 2 * size)


@triton.jit
def _compute_band_radius(sigma: tl.tensor, size: tl.tensor) -> tl.tensor:
    """How far from its diagonal M matters."""
    radius = tl.where(
        tl.abs(sigma) >= _MIN_BANDED_SIGMA, tl.minimum(tl.abs(sigma) * _BAND_SIGMAS + 1, size), size
    )
    return tl.where(sigma == 0, 0, radius.to(tl.int32))


@triton.jit
def _add_product(
    total: tl.tensor, profile: tl.tensor, i: tl.tensor, j: tl.tensor, values: tl.tensor, size: tl.tensor
) -> tl.tensor:
    """total + M[i, j] @ values, in true float32: tf32 would leave errors near 1e-3."""
    inside = (i[:, None] < size) & (j[None, :] < size)
    direct = tl.load(profile + tl.abs(i[:, None] - j[None, :]), inside, 0.0)
    mirrored = tl.load(profile + i[:, None] + j[None, :] + 1, inside, 0.0)
    return tl.dot(direct + mirrored, values, total, input_precision="ieee")


@triton.jit
def _blur_kernel(
    source: tl.tensor,
    second_source: tl.tensor | None,  # None: a pair's two levels share one read
    sigmas: tl.tensor,  # (levels, N)
    profiles: tl.tensor,  # (levels, N, 2·size)
    noise: tl.tensor | None,
    result: tl.tensor,
    second_result: tl.tensor | None,
    noise_scale: tl.tensor,
    samples: tl.tensor,
    channels: tl.tensor,
    lines: tl.tensor,
    size: tl.tensor,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Blur (lines, size) planes along their rows and write them transposed, so two passes do both axes."""
    plane = tl.program_id(0).to(tl.int64)
    sample, base = plane // channels, plane * lines * size
    first = tl.program_id(1) * TILE
    i = first + tl.arange(0, TILE)
    line = tl.program_id(2) * TILE + tl.arange(0, TILE)
    radius = _compute_band_radius(tl.load(sigmas + sample), size)
    if second_result is not None:
        radius = tl.maximum(radius, _compute_band_radius(tl.load(sigmas + samples + sample), size))

    total, second_total = tl.zeros((TILE, TILE), tl.float32), tl.zeros((TILE, TILE), tl.float32)
    for step in range(
        tl.maximum(first - radius, 0) // DEPTH, tl.cdiv(tl.minimum(first + TILE + radius, size), DEPTH)
    ):
        j = step * DEPTH + tl.arange(0, DEPTH)
        index, inside = line[None, :] * size + j[:, None], (line[None, :] < lines) & (j[:, None] < size)
        values = tl.load(source + base + index, inside, 0.0).to(tl.float32)
        total = _add_product(total, profiles + sample * 2 * size, i, j, values, size)
        if second_result is not None:
            if second_source is not None:
                values = tl.load(second_source + base + index, inside, 0.0)
            second_total = _add_product(
                second_total, profiles + (samples + sample) * 2 * size, i, j, values, size
            )

    output_index, exists = i[:, None] * lines + line[None, :], (i[:, None] < size) & (line[None, :] < lines)
    if noise is not None:
        total += noise_scale * tl.load(noise + base + output_index, exists).to(tl.float32)
    tl.store(result + base + output_index, total, exists)
    if second_result is not None:
        tl.store(second_result + base + output_index, second_total, exists)


def _compute_profiles(sigmas: Tensor, size: int) -> Tensor:
    cosines = torch.linspace(0, 2 * math.pi, 2 * size + 1, dtype=torch.float64, device=sigmas.device).cos()
    profiles = sigmas.new_empty(*sigmas.shape, 2 * size)
    grid = sigmas.numel(), triton.cdiv(2 * size, _TILE)
    launch_kernel(_profile_kernel, grid, sigmas, cosines, profiles, size, TILE=_TILE, num_warps=8)
    return profiles


def _blur_rows(
    sources: Sequence[Tensor],
    sigmas: Tensor,
    profiles: Tensor,
    noise: Tensor | None,
    noise_scale: float,
    dtype: torch.dtype,
) -> list[Tensor]:
    samples, channels, lines, size = sources[0].shape
    results = [sources[0].new_empty(samples, channels, size, lines, dtype=dtype) for _ in range(len(sigmas))]
    launch_kernel(
        _blur_kernel,
        (samples * channels, triton.cdiv(size, _TILE), triton.cdiv(lines, _TILE)),
        *(*sources, None)[:2],
        sigmas,
        profiles,
        noise,
        *(*results, None)[:2],
        noise_scale,
        samples,
        channels,
        lines,
        size,
        TILE=_TILE,
        DEPTH=_DEPTH,
        num_warps=8,
    )
    return results


def blur_images(u: Tensor, sigmas: Tensor, noise: Tensor | None, noise_scale: float) -> list[Tensor]:
    """(N, C, H, W) blurred by each row of `sigmas`, which is (1, N) or (2, N). The first gets the noise."""
    height, width = u.shape[2:]
    if max(height, width) > _MAX_SIDE:
        raise InputError(f"backend triton: expected sides of at most {_MAX_SIDE}, got {height}×{width}")
    sigmas = sigmas.float().contiguous()
    across = _compute_profiles(sigmas, width)
    down = across if height == width else _compute_profiles(sigmas, height)
    transposed = _blur_rows([u.contiguous()], sigmas, across, None, 0.0, torch.float32)
    return _blur_rows(
        transposed, sigmas, down, None if noise is None else noise.contiguous(), noise_scale, u.dtype
    )
