"""Regression in one call, to which further calls add texture: a sample of its error's high frequencies.

That residual is diffused in units of its predicted magnitude, so it has about unit variance everywhere, and
an untrained sampler already gives the right amplitude. Sampling leaves the low frequencies as they are.
"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor, nn

from fastdiff.config.layout import Layout
from fastdiff.config.methods import TextureConfig
from fastdiff.diffusion import Schedule
from fastdiff.diffusion.base import BaseSampler, draw_noise
from fastdiff.diffusion.schedule import LEVELS
from fastdiff.methods.base import Objective, TrainingBatch
from fastdiff.methods.ddpm import GaussianDiffusion
from fastdiff.methods.preconditioning import Preconditioner, compute_local_mean

_INPUT_DETAIL_GAIN = 2.0
_BAND_COUNT = 3
_TEXTURE_SIDE = 7  # the texture's high-pass filter passes everything above about 1/8 cycles a pixel
# Both are in units of the target's std. An empty background has no error, and would dominate the loss.
_MIN_ERROR, _MIN_TEXTURE = 0.02, 0.004
_STD_TO_MEAN_ABSOLUTE = math.sqrt(math.pi / 2)  # of a normal distribution
_MAX_RESIDUAL = 5.0  # in predicted standard deviations
_SCALE_LOSS_WEIGHT, _TEXTURE_LOSS_WEIGHT = 0.02, 0.2  # small, so that they cost the estimate little
_TEXTURE_EXAMPLE_FRACTION = 1 / 6


def extract_fine_detail(images: Tensor) -> Tensor:
    """(N, C, H, W) less its mean under a triangular window of 5×5."""
    sums = F.pad(images, (2, 2, 2, 2), mode="replicate")
    for _ in range(2):
        sums = sums[..., :-2, :] + sums[..., 1:-1, :] + sums[..., 2:, :]
        sums = sums[..., :-2] + sums[..., 1:-1] + sums[..., 2:]
    return images.sub(sums, alpha=1 / 81)


def _extract_finest_detail(images: Tensor) -> Tensor:
    """(N, C, H, W) less its mean under a binomial window of 3×3."""
    sums = F.pad(images, (1, 1, 1, 1), mode="replicate")
    for _ in range(2):
        sums = sums[..., :-1, :] + sums[..., 1:, :]
        sums = sums[..., :-1] + sums[..., 1:]
    return images.sub(sums, alpha=1 / 16)


def extract_texture(images: Tensor) -> Tensor:
    return images - compute_local_mean(compute_local_mean(images, _TEXTURE_SIDE), _TEXTURE_SIDE)


def _to_angle(level: Tensor | int) -> Tensor | float:
    """θ in x = cos θ·x0 + sin θ·ε. DDPM's schedule would leave half of ten levels with almost no signal."""
    return (level + 1) * (math.pi / 2 / LEVELS)


class _Outputs(NamedTuple):
    """Each is (N, state channels, H, W), in units of the target's std. The first three need the top level."""

    estimate: Tensor
    error: Tensor  # the estimate's mean absolute error
    texture_std: Tensor  # of that error's high frequencies
    velocity: Tensor  # dx/dθ


class _DetailPreconditioner(Preconditioner):
    """The network gives each pixel a gain for the fine detail of every input channel.

    Detail then reaches the estimate at full resolution, without passing through the network's layers. Gains
    for the state's frequency bands likewise shape the texture's spectrum.
    """

    def __init__(self, net: nn.Module, layout: Layout) -> None:
        super().__init__(net, layout)
        self.state_channels = layout.state_channels

    def run_tile(self, x: Tensor, level: Tensor) -> Tensor:
        """The concatenated `_Outputs`."""
        context, state = self.split_input(x)
        images, positions = context[:, : self.image_channels], context[:, self.image_channels :]
        detail, count = extract_fine_detail(images), self.state_channels
        planes = self.net(
            torch.cat([images.add(detail, alpha=_INPUT_DETAIL_GAIN), positions, state], 1), level
        )
        base, error, texture, velocity, band_gains, gains = planes.split(
            [count] * len(_Outputs._fields) + [count * _BAND_COUNT, count * self.image_channels], 1
        )
        bands = torch.stack([state, extract_fine_detail(state), _extract_finest_detail(state)], 2)
        return torch.cat(
            _Outputs(
                base + (gains.unflatten(1, (count, -1)) * detail[:, None]).sum(2),
                F.softplus(error - 1) + _MIN_ERROR,
                F.softplus(texture - 2) + _MIN_TEXTURE,
                velocity + (band_gains.unflatten(1, (count, -1)) * bands).sum(2),
            ),
            1,
        )


def _compute_laplace_loss(error: Tensor, scale: Tensor) -> Tensor:
    """It is lowest where `scale` is the mean absolute `error`."""
    return error.abs() / scale + (scale / _MIN_TEXTURE).log()


class _TextureObjective(Objective):
    def __init__(self, net: nn.Module, method: "TextureDiffusion") -> None:
        super().__init__(net, method.levels)
        self.method = method
        # A CT's large errors lie at misregistered edges of air and bone, which squaring would blur.
        self.has_contrast_loss = not (method.layout.target and method.layout.target.modality == "CT")

    def forward(self, batch: TrainingBatch) -> Tensor:
        condition, target, noise, level_index, weight = batch
        origin, scale = self.method.get_state_scaling(condition)
        outputs = self.method.predict_at_top_level(self.net, condition)
        error = ((target - origin) / scale - outputs.estimate) * (weight > 0)
        texture = extract_texture(error.detach())
        config, detail = self.method.config, extract_fine_detail(error)
        losses = error.abs() + config.detail_loss_weight * detail.abs()
        if self.has_contrast_loss:
            losses = losses + config.contrast_loss_weight * (error - detail).square()
        scale_losses = _compute_laplace_loss(error.detach(), outputs.error) + _compute_laplace_loss(
            texture, outputs.texture_std / _STD_TO_MEAN_ABSOLUTE
        )
        loss = ((losses + _SCALE_LOSS_WEIGHT * scale_losses) * weight).mean()
        if len(self.levels) == 1:
            return loss

        # Texture is learnt quickly, so only some of the examples pay for its second call.
        part = slice(math.ceil(len(condition) * _TEXTURE_EXAMPLE_FRACTION))
        clean = (texture / outputs.texture_std.detach())[part].clamp(-_MAX_RESIDUAL, _MAX_RESIDUAL)
        level = self.levels[level_index[part]]
        angle = torch.as_tensor(_to_angle(level))[:, None, None, None]
        noisy = angle.cos() * clean + angle.sin() * noise[part]
        expected = angle.cos() * noise[part] - angle.sin() * clean
        velocity = _Outputs(*self.net(torch.cat([condition[part], noisy], 1), level).chunk(4, 1)).velocity
        return loss + _TEXTURE_LOSS_WEIGHT * ((velocity - expected).square() * weight[part]).mean()


class _TextureSampler(BaseSampler):
    def __init__(self, net: nn.Module, schedule: Schedule, channel_count: int) -> None:
        super().__init__(net)
        self.schedule, self.channel_count = schedule, channel_count

    def forward(
        self, condition: Tensor, noise: Tensor | None = None, generator: torch.Generator | None = None
    ) -> Tensor:
        levels = tuple(self.schedule.levels)
        if noise is None:
            noise = draw_noise(
                (len(condition), self.channel_count, *condition.shape[2:]), condition, generator
            )
        return self.run(partial(self._run_loop, levels), condition, noise, key=levels)

    def _run_loop(self, levels: Sequence[int], condition: Tensor, x: Tensor) -> Tensor:
        outputs = _Outputs(*self.call_net(condition, torch.zeros_like(x), levels[-1]).chunk(4, 1))
        if len(levels) == 1:
            return outputs.estimate
        # Euler steps in θ keep a unit variance as it is, where ten DDIM steps would shrink it by a quarter.
        for level, next_level in pairwise([*levels[-2::-1], -1]):
            velocity = _Outputs(*self.call_net(condition, x, level).chunk(4, 1)).velocity
            x = x + (_to_angle(next_level) - _to_angle(level)) * velocity
        return outputs.estimate + outputs.texture_std * x


class TextureDiffusion(GaussianDiffusion[TextureConfig]):
    """For a target that its inputs mostly determine, as in translation."""

    slice_correlation = 0.5  # until calibration has measured it

    @property
    def default_steps(self) -> int:
        return 1

    @property
    def predicts_error(self) -> bool:
        return True

    @property
    def channel_counts(self) -> tuple[int, int]:
        inputs, outputs = super().channel_counts
        return inputs, outputs * (len(_Outputs._fields) + _BAND_COUNT + self.layout.image_channels)

    def is_deterministic(self, call_count: int) -> bool:
        return call_count == 1

    def precondition(self, net: nn.Module) -> nn.Module:
        return _DetailPreconditioner(net, self.layout)

    def create_objective(self, net: nn.Module) -> Objective:
        return _TextureObjective(net, self)

    def draw_level_indices(self, count: int, iteration: int, rng: Generator) -> np.ndarray:
        """Of the texture's levels. Every example also trains the top one."""
        return rng.integers(max(len(self.levels) - 1, 1), size=count)

    def create_sampler(self, net: nn.Module, steps: int, strength: float) -> tuple[BaseSampler, int]:
        schedule = Schedule(self.levels).select_subset(steps)
        return _TextureSampler(net, schedule, self.layout.state_channels), len(schedule)

    def predict_at_top_level(self, net: nn.Module, condition: Tensor) -> _Outputs:
        x = F.pad(condition, (0, 0, 0, 0, 0, self.layout.state_channels))
        return _Outputs(*net(x, torch.full((len(x),), float(self.levels[-1]), device=x.device)).chunk(4, 1))

    def predict_error(self, net: nn.Module, condition: Tensor) -> Tensor:
        return self.predict_at_top_level(net, condition).error * self.layout.target_std
