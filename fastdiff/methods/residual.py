"""Gaussian diffusion of the standardised target, or of its residual. One call is plain regression."""

from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor, nn

from fastdiff.config.layout import Layout
from fastdiff.config.methods import ResidualConfig
from fastdiff.diffusion.schedule import ALPHA2
from fastdiff.methods.ddpm import GaussianDiffusion
from fastdiff.methods.preconditioning import Preconditioner, average_core_slices, compute_local_mean
from fastdiff.ops import Parameterisation

_MIN_ERROR = 0.02  # of the target's std; an empty background has no error, and would dominate the loss
_ROUGHNESS_SIDE = 9
_ERROR_LOSS_WEIGHT = 0.01  # small, so that the error head costs the result nothing


def _measure_roughness(images: Tensor) -> Tensor:
    """From four slices, a map proportional to the error of interpolating between the middle two.

    That error varies several-fold between scans, and a small network learns little of the variation.
    """
    first, second, third, fourth = images.chunk(4, 1)
    return compute_local_mean((first - fourth).add_(third - second, alpha=3).abs(), _ROUGHNESS_SIDE) / 2


class _StatePreconditioner(Preconditioner):
    alphas: Tensor

    def __init__(self, net: nn.Module, layout: Layout, state_std: float, has_relative_error: bool) -> None:
        super().__init__(net, layout)
        self.state_std, self.state_channels = state_std, layout.state_channels
        self.has_relative_error = has_relative_error and len(layout.offsets) == 4
        self.target_std = layout.target_std
        self.add_constant("alphas", torch.tensor(ALPHA2).sqrt())

    def _run_network(self, x: Tensor, level: Tensor) -> Tensor:
        images, state = self.split_input(x)
        # α·x is the best linear estimate of x0. At the top level it vanishes, so one call is regression.
        state = state * (self.alphas[level.long()] / self.state_std)
        return self.net(torch.cat([images, state], 1), level)

    def predict_with_error(self, x: Tensor, level: Tensor) -> tuple[Tensor, Tensor]:
        """The prediction, and its mean absolute error if the network has an error head."""
        planes = self._run_network(x, level)
        error = F.softplus(planes[:, self.state_channels :] - 1)
        if self.has_relative_error:
            error = error * (_measure_roughness(x[:, : self.image_channels]) / self.target_std)
        return self.state_std * planes[:, : self.state_channels], self.state_std * (error + _MIN_ERROR)

    def run_tile(self, x: Tensor, level: Tensor) -> Tensor:
        output = self._run_network(x, level)[:, : self.state_channels]
        return output if self.state_std == 1 else self.state_std * output


class StandardisedDiffusion(GaussianDiffusion[ResidualConfig]):
    """For a target that its input mostly determines, as in translation.

    It predicts x0, since v would make a small network pass the noise through exactly.
    """

    parameterisation: ClassVar[Parameterisation] = "x0"
    selects_steps = True
    # Independent noise makes texture flicker in the other two planes; identical noise draws lines there.
    slice_correlation = 0.9
    # The standard deviation of x0. Its uncertain part then has about 1, so at the lowest level the noise is
    # well below that part, and does not hide its texture.
    state_std: ClassVar[float] = 4.0

    @property
    def default_steps(self) -> int:
        return 1

    @property
    def predicts_error(self) -> bool:
        return self.config.error_head

    @property
    def channel_counts(self) -> tuple[int, int]:
        inputs, outputs = super().channel_counts
        return inputs, outputs * (1 + self.config.error_head)

    def is_deterministic(self, call_count: int) -> bool:
        return call_count == 1 and self.config.deterministic_regression

    def precondition(self, net: nn.Module) -> nn.Module:
        return _StatePreconditioner(net, self.layout, self.state_std, self.config.relative_error)

    def get_state_scaling(self, condition: Tensor) -> tuple[Tensor | float, float]:
        origin, scale = super().get_state_scaling(condition)
        return origin, scale / self.state_std

    def draw_level_indices(self, count: int, iteration: int, rng: Generator) -> np.ndarray:
        top = len(self.levels) - 1
        is_top = rng.random(count) < self.config.top_level_fraction
        return np.where(is_top, top, rng.integers(max(top, 1), size=count))

    def compute_pixel_losses(self, net: nn.Module, x: Tensor, level: Tensor, expected: Tensor) -> Tensor:
        assert isinstance(net, _StatePreconditioner)
        output, scale = net.predict_with_error(x, level)
        error = output - expected
        losses = error.abs() * self.state_std if self.config.absolute_loss else error.square()
        if not self.predicts_error:
            return losses
        laplace_loss = error.detach().abs() / scale + (scale / self.state_std / _MIN_ERROR).log()
        return losses + _ERROR_LOSS_WEIGHT * self.state_std**2 * laplace_loss

    def predict_error(self, net: nn.Module, condition: Tensor) -> Tensor:
        assert isinstance(net, _StatePreconditioner)
        x = F.pad(condition, (0, 0, 0, 0, 0, self.layout.state_channels))
        level = torch.full((len(x),), float(self.levels[-1]), device=x.device)
        error = net.run_in_tiles(lambda *tile: net.predict_with_error(*tile)[1], x, level)
        return error * self.get_state_scaling(condition)[1]


class ResidualDiffusion(StandardisedDiffusion):
    """For a target that resembles its input. Their difference is nearly all uncertain, which suits v."""

    parameterisation = "v"
    state_std = 1.0

    def get_state_scaling(self, condition: Tensor) -> tuple[Tensor | float, float]:
        mean, scale = super().get_state_scaling(condition)
        return average_core_slices(self.layout, condition) + mean, scale
