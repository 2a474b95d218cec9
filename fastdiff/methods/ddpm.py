"""Gaussian diffusion that predicts the noise: Fast-DDPM, and DDPM itself."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from fastdiff import ops
from fastdiff.config.methods import DdpmConfig
from fastdiff.diffusion import Sampler, Schedule
from fastdiff.diffusion.base import BaseSampler
from fastdiff.diffusion.heat import with_background
from fastdiff.diffusion.schedule import ALPHA2
from fastdiff.methods.base import ConfigT, Method, Objective, TrainingBatch

_MAX_VALIDATION_CALLS = 10


class GaussianDiffusion(Method[ConfigT]):
    parameterisation: ClassVar[ops.Parameterisation] = "noise"
    slice_correlation: ClassVar[float | None] = 0.0

    @classmethod
    def create_levels(cls, steps: int, schedule: str | None) -> tuple[int, ...]:
        return tuple(Schedule.from_name(schedule or "uniform", steps).levels)

    def check_levels(self) -> None:
        if tuple(Schedule(self.levels).levels) != self.levels:
            raise ValueError("levels: expected ascending ones")

    def count_noise_channels(self, call_count: int) -> int:
        return self.layout.state_channels

    def get_state_scaling(self, condition: Tensor) -> tuple[Tensor | float, float]:
        """(origin, scale) such that the normalised target is origin + scale·x0."""
        if (target := self.layout.target) is None:
            return 0.5, 0.5  # a mask's 0 and 1 are diffused as −1 and 1
        return target.mean, target.std

    def create_objective(self, net: nn.Module) -> Objective:
        return _GaussianObjective(net, self)

    def compute_pixel_losses(self, net: nn.Module, x: Tensor, level: Tensor, expected: Tensor) -> Tensor:
        return (net(x, level) - expected).square()

    def create_sampler(self, net: nn.Module, steps: int, strength: float) -> tuple[BaseSampler, int]:
        schedule = Schedule(self.levels).select_subset(steps)
        channels = self.layout.state_channels
        sampler = Sampler(
            net,
            schedule,
            self.parameterisation,
            channels=channels,
            ancestral=self.is_ancestral,
            variance="beta",
        )  # the official code's variance
        return sampler, len(schedule)

    def to_estimate(self, condition: Tensor, sample: Tensor) -> Tensor:
        origin, scale = self.get_state_scaling(condition)
        estimate = (scale * sample).add_(origin)
        return with_background(estimate) if self.layout.labels else estimate


class _GaussianObjective(Objective):
    alpha2: Tensor

    def __init__(self, net: nn.Module, method: GaussianDiffusion) -> None:
        super().__init__(net, method.levels)
        self.method = method
        self.register_buffer("alpha2", torch.tensor([ALPHA2[level] for level in method.levels]))

    def forward(self, batch: TrainingBatch) -> Tensor:
        condition, target, noise, index, loss_weight = batch
        origin, scale = self.method.get_state_scaling(condition)
        clean = (target - origin) / scale * (loss_weight > 0)
        noisy, expected = ops.add_noise(clean, noise, self.alpha2[index], self.method.parameterisation)
        x = torch.cat([condition, noisy], 1)
        return (
            self.method.compute_pixel_losses(self.net, x, self.levels[index], expected) * loss_weight
        ).mean()


class FastDdpm(GaussianDiffusion[DdpmConfig]):
    """Sampled by DDIM."""

    has_zero_head = False

    def get_validation_steps(self, steps: int) -> int | None:
        return min(_MAX_VALIDATION_CALLS, steps)


class Ddpm(FastDdpm):
    """Sampled by ancestral steps."""

    is_ancestral = True
