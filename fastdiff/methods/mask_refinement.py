"""The default refiner: predict the whole mask from the image, the coarse mask and a blurred estimate."""

from typing import ClassVar

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

from fastdiff import ops
from fastdiff.config.methods import MaskRefinementConfig
from fastdiff.diffusion import MaskSampler
from fastdiff.diffusion.base import BaseSampler
from fastdiff.diffusion.heat import TRAINING_NOISE, blend_with_coarse, with_background
from fastdiff.diffusion.schedule import select_levels_evenly
from fastdiff.methods.base import Method, Objective, TrainingBatch
from fastdiff.methods.inverse_heat import BlurObjective, compute_sigmas
from fastdiff.methods.preconditioning import Preconditioner
from fastdiff.methods.segmentation import compute_mask_loss

# With more of either, a refiner spends its first minute copying the coarse mask.
_COARSE_LOGIT = 1.0
_MASK_GAIN = 1.5
_SECOND_CALL_INTERVAL = 5  # iterations; a refiner gains most from its first call


class _CorrectionNetwork(Preconditioner):
    """The network predicts a correction to the coarse mask's logits."""

    def run_tile(self, x: Tensor, level: Tensor) -> Tensor:
        images, masks = self.split_input(x)
        coarse = with_background(masks[:, : masks.shape[1] // 2])
        return self.net(torch.cat([images, _MASK_GAIN * masks], 1), level) + _COARSE_LOGIT * coarse


class _RefinementObjective(BlurObjective):
    def forward(self, batch: TrainingBatch) -> Tensor:
        """`level_index` is (N, calls). Each call starts from the previous estimate, or the coarse mask."""
        estimate, losses = batch.condition[:, -batch.target.shape[1] :], []
        for index in batch.level_index.unbind(1):
            blurred = ops.heat(estimate, self.sigmas[index + 1]) + TRAINING_NOISE * batch.noise
            logits = self.net(torch.cat([batch.condition, blurred], 1), self.levels[index])
            losses.append(compute_mask_loss(logits, batch.target, batch.loss_weight))
            estimate = logits.detach().softmax(1)[:, 1:]
        return torch.stack(losses).mean()


class MaskRefinement(Method[MaskRefinementConfig]):
    max_level_count = 10
    default_strength: ClassVar[float | None] = 0.9
    selects_steps = True

    @property
    def channel_counts(self) -> tuple[int, int]:
        return self.layout.context_channels + 2 * self.layout.state_channels, self.layout.state_channels + 1

    def precondition(self, net: nn.Module) -> nn.Module:
        return _CorrectionNetwork(net, self.layout)

    def create_objective(self, net: nn.Module) -> Objective:
        return _RefinementObjective(net, self.config)

    def draw_level_indices(self, count: int, iteration: int, rng: Generator) -> np.ndarray:
        top = len(self.levels) - 1
        calls = [np.full(count, top)]
        if top and iteration % _SECOND_CALL_INTERVAL == 0:
            calls.append(rng.integers(top, size=count))
        return np.stack(calls, 1)

    def resolve_steps(self, requested: int | None, default: int, strength: float) -> int:
        """At strength 0 the coarse mask is the result, so no call is made unless steps are requested."""
        if requested is None:
            return default if strength else 0
        return len(select_levels_evenly(list(self.levels), requested))

    def create_sampler(self, net: nn.Module, steps: int, strength: float) -> tuple[BaseSampler, int]:
        levels = select_levels_evenly(list(self.levels), steps) if steps else []
        return MaskSampler(net, compute_sigmas(self.config), levels, self.layout.state_channels), steps

    def to_decision(self, condition: Tensor, estimate: Tensor, strength: float) -> Tensor:
        coarse = with_background(condition[:, -self.layout.state_channels :])
        return blend_with_coarse(estimate, coarse, strength, self.config.region_exponent)
