"""The Gaussian process's two elementwise passes. Arithmetic is in float32."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdiff.kernels.device import launch_kernel

_BLOCK = 1024  # 8 values for each of 128 threads: one 16-byte access in 16 bits


@triton.jit
def _ddim_step_kernel(
    x: tl.tensor,
    output: tl.tensor,
    result: tl.tensor,
    x_gain: tl.tensor,
    output_gain: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = index < size
    scaled_x = x_gain * tl.load(x + index, inside).to(tl.float32)
    tl.store(result + index, scaled_x + output_gain * tl.load(output + index, inside).to(tl.float32), inside)


def compute_ddim_step(x: Tensor, output: Tensor, x_gain: float, output_gain: float) -> Tensor:
    result = x.new_empty(x.shape)
    grid = (triton.cdiv(x.numel(), _BLOCK),)
    sources = x.contiguous(), output.contiguous()
    launch_kernel(_ddim_step_kernel, grid, *sources, result, x_gain, output_gain, x.numel(), BLOCK=_BLOCK)
    return result


@triton.jit
def _add_noise_kernel(
    clean: tl.tensor,
    noise: tl.tensor,
    alpha2: tl.tensor,
    noisy: tl.tensor,
    velocity: tl.tensor | None,
    size: tl.tensor,  # of one sample
    BLOCK: tl.constexpr,
) -> None:
    blocks = tl.cdiv(size, BLOCK)
    sample = tl.program_id(0) // blocks
    offset = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    index, inside = sample.to(tl.int64) * size + offset, offset < size
    level = tl.load(alpha2 + sample).to(tl.float32)
    alpha, sigma = tl.sqrt_rn(level), tl.sqrt_rn(1 - level)
    x0 = tl.load(clean + index, inside).to(tl.float32)
    epsilon = tl.load(noise + index, inside).to(tl.float32)
    tl.store(noisy + index, alpha * x0 + sigma * epsilon, inside)
    if velocity is not None:
        tl.store(velocity + index, alpha * epsilon - sigma * x0, inside)


def allocate_noisy(clean: Tensor, noise: Tensor, alpha2: Tensor, velocity: bool) -> list[Tensor]:
    dtype = torch.promote_types(torch.promote_types(clean.dtype, noise.dtype), alpha2.dtype)
    return [clean.new_empty(clean.shape, dtype=dtype) for _ in range(1 + velocity)]


def add_noise(clean: Tensor, noise: Tensor, alpha2: Tensor, velocity: bool) -> list[Tensor]:
    """α·x0 + σ·ε, then v = α·ε − σ·x0 if `velocity`. The other targets are the inputs themselves."""
    results = allocate_noisy(clean, noise, alpha2, velocity)
    size = math.prod(clean.shape[1:])
    grid = (len(clean) * triton.cdiv(size, _BLOCK),)
    sources = clean.contiguous(), noise.contiguous(), alpha2.contiguous()
    launch_kernel(
        _add_noise_kernel, grid, *sources, results[0], results[1] if velocity else None, size, BLOCK=_BLOCK
    )
    return results
