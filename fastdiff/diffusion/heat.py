"""Sharpening a coarse mask by inverse heat dissipation.

A mask is (N, labels − 1, H, W): a channel for each label but the background. The condition's last channels
are the coarse mask. Both samplers return class probabilities, (N, labels, H, W).
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastdiff import ops
from fastdiff.diffusion.base import BaseSampler, Net, draw_noise

TRAINING_NOISE = 0.01
SAMPLING_NOISE = 0.0125
_BORDER_RADIUS = 6  # pixels


def compute_blur_sigmas(level_count: int, max_sigma: float) -> list[float]:
    """σ for levels 0 to `level_count`: 0, then log-spaced from half a pixel to `max_sigma`."""
    return [0.0, *np.geomspace(max_sigma, 0.5, level_count)[::-1].tolist()]


def with_background(mask: Tensor) -> Tensor:
    return torch.cat([1 - mask.sum(1, keepdim=True), mask], 1)


def _compute_agreement_weight(coarse: Tensor, probabilities: Tensor) -> Tensor:
    """1 near a pixel whose foreground label the network keeps, else 0. A ramp keeps it continuous."""
    agreement, side = (coarse * probabilities)[:, 1:].sum(1, keepdim=True), 2 * _BORDER_RADIUS + 1
    agreement = F.max_pool2d(agreement, (side, 1), 1, (_BORDER_RADIUS, 0))
    agreement = F.max_pool2d(agreement, (1, side), 1, (0, _BORDER_RADIUS))
    return ((agreement - 0.4) / 0.1).clamp(0, 1)


class _HeatSampler(BaseSampler):
    def __init__(self, net: Net, sigmas: list[float], levels: list[int], channels: int) -> None:
        super().__init__(net)
        self.sigmas, self.levels, self.channels = sigmas, levels, channels

    def forward(
        self, condition: Tensor, noise: Tensor | None = None, generator: torch.Generator | None = None
    ) -> Tensor:
        """`noise` is (N, levels × channels, H, W)."""
        if noise is None:
            shape = condition.shape[0], len(self.levels) * self.channels, *condition.shape[2:]
            noise = draw_noise(shape, condition, generator)
        return self.run(self._run_loop, condition, noise, key=tuple(self.levels))

    def _blur(self, mask: Tensor, level: int) -> Tensor:
        return ops.heat(mask, mask.new_full(mask.shape[:1], self.sigmas[level]))

    def _select_noise(self, noise: Tensor, step: int) -> Tensor:
        return noise[:, step * self.channels : (step + 1) * self.channels]

    def _run_loop(self, condition: Tensor, noise: Tensor) -> Tensor:
        raise NotImplementedError


class InverseHeatSampler(_HeatSampler):
    """The published method: blur to the top level, then add the predicted change, level by level."""

    def _run_loop(self, condition: Tensor, noise: Tensor) -> Tensor:
        image, mask = condition[:, : -self.channels], condition[:, -self.channels :]
        if self.levels:
            mask = self._blur(mask, self.levels[-1])
        for step in reversed(range(len(self.levels))):
            mask = mask + self.call_net(image, mask, self.levels[step])
            if step:
                mask = mask + SAMPLING_NOISE * self._select_noise(noise, step)
        return with_background(mask)


class MaskSampler(_HeatSampler):
    """Predict the whole mask at each level, and blur that estimate for the next one.

    The network also sees the coarse mask unblurred, and is free to change the area.
    """

    def _run_loop(self, condition: Tensor, noise: Tensor) -> Tensor:
        probabilities = with_background(condition[:, -self.channels :])
        for step in reversed(range(len(self.levels))):
            blurred = self._blur(probabilities[:, 1:], self.levels[step])
            blurred = blurred + TRAINING_NOISE * self._select_noise(noise, step)
            probabilities = self.call_net(condition, blurred, self.levels[step]).softmax(1)
        return probabilities


def blend_with_coarse(
    probabilities: Tensor, coarse: Tensor, strength: float, region_exponent: float = 1.0
) -> Tensor:
    """Scores whose argmax is the coarse label, unless another's probability exceeds it by 1 − `strength`.

    Adding or removing a whole region does far more harm when it is wrong than moving a border. So away from
    where the two masks agree, the strength is raised to the power `region_exponent`.
    """
    if not strength:
        return coarse
    region_strength = strength**region_exponent
    local_strength = region_strength + (strength - region_strength) * _compute_agreement_weight(
        coarse, probabilities
    )
    return coarse + (probabilities - coarse) / (2 - local_strength)
