"""Inverse heat dissipation as published: predict the change to the next, sharper mask."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from fastdiff import ops
from fastdiff.config.methods import BlurConfig, InverseHeatConfig
from fastdiff.diffusion import InverseHeatSampler
from fastdiff.diffusion.base import BaseSampler
from fastdiff.diffusion.heat import TRAINING_NOISE, compute_blur_sigmas
from fastdiff.errors import InputError
from fastdiff.methods.base import Method, Objective, TrainingBatch


def compute_sigmas(config: BlurConfig) -> list[float]:
    return compute_blur_sigmas(len(config.levels), config.max_blur)


class BlurObjective(Objective):
    sigmas: Tensor

    def __init__(self, net: nn.Module, config: BlurConfig) -> None:
        super().__init__(net, config.levels)
        self.register_buffer("sigmas", torch.tensor(compute_sigmas(config)))


class _HeatObjective(BlurObjective):
    def forward(self, batch: TrainingBatch) -> Tensor:
        """The condition's coarse mask is not used: the blurred target substitutes for it."""
        condition, target, noise, index, loss_weight = batch
        blurred, sharper = ops.heat_pair(
            target, self.sigmas[index + 1], self.sigmas[index], noise, TRAINING_NOISE
        )
        change = self.net(torch.cat([condition[:, : -target.shape[1]], blurred], 1), self.levels[index])
        return ((blurred + change - sharper).square() * loss_weight).mean()


class InverseHeat(Method[InverseHeatConfig]):
    default_strength: ClassVar[float | None] = 1 / 3  # of 300 levels, the paper's k = 100
    validation_fraction = 1 / 8

    @classmethod
    def adapt_to_crop(cls, config: InverseHeatConfig, side: int) -> InverseHeatConfig:
        return config.replace(max_blur=side / 2)

    @property
    def ensemble_steps(self) -> None:
        return None

    def create_objective(self, net: nn.Module) -> Objective:
        return _HeatObjective(net, self.config)

    def resolve_steps(self, requested: int | None, default: int, strength: float) -> int:
        if requested is not None:
            raise InputError("steps: the paper's refiner visits every level below its start; set strength")
        return round(strength * len(self.levels))

    def create_sampler(self, net: nn.Module, steps: int, strength: float) -> tuple[BaseSampler, int]:
        levels = list(self.levels[:steps])
        return InverseHeatSampler(net, compute_sigmas(self.config), levels, self.layout.state_channels), steps
