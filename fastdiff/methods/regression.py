"""Regression of the change to make to the input, in one call."""

import torch
from torch import Tensor, nn

from fastdiff.config.layout import Layout
from fastdiff.methods.base import Objective, TrainingBatch
from fastdiff.methods.preconditioning import compute_local_mean
from fastdiff.methods.single_call import SingleCallMethod
from fastdiff.nets.unet import pad_to_multiple

FOLD = 4
_MIN_SQUARED_ERROR = 0.05  # bounds the weight of a nearly blank example
_LOCAL_MEAN_SIDE = 5
_DETAIL_UNIT = 3.0  # in standard deviations of the change
_MIN_DETAIL_UNIT = 0.02  # of the image's std, so that a clean scan's edges cannot saturate the network


def select_middle_slice(images: Tensor, channel_count: int) -> Tensor:
    start = (images.shape[1] - channel_count) // 2
    return images[:, start : start + channel_count]


class ResidualNetwork(nn.Module):
    """The input plus the network's output. The network sees detail at the scale of the expected change."""

    def __init__(self, net: nn.Module, layout: Layout, fold: int) -> None:
        super().__init__()
        image = layout.inputs[0]
        self.net, self.fold, self.scale = net, fold, layout.target_std
        self.channel_count, self.mean, self.std = image.channel_count, image.mean, image.std

    def forward(self, x: Tensor, level: Tensor) -> Tensor:
        count = self.channel_count
        padded = pad_to_multiple(x, self.fold)[..., : x.shape[3]]
        # (N, C, fold, H / fold, W), where index k of the third axis holds the rows k, k + fold...
        rows = padded.unflatten(2, (-1, self.fold)).transpose(2, 3)
        coarse = compute_local_mean(select_middle_slice(rows, count).mean(2), _LOCAL_MEAN_SIDE)
        detail = (rows - coarse.repeat(1, x.shape[1] // count, 1, 1)[:, :, None]).flatten(1, 2)
        detail = detail / max(_DETAIL_UNIT * self.scale, _MIN_DETAIL_UNIT * self.std)
        change = self.net(torch.cat([detail, (coarse - self.mean) / self.std], 1), level)
        change = change.unflatten(1, (-1, self.fold)).transpose(2, 3).flatten(2, 3)
        base = x if change.shape[1] == x.shape[1] else torch.cat([x, select_middle_slice(x, count)], 1)
        return base + self.scale * change[:, :, : x.shape[2]]


class _RootMeanSquaredError(Objective):
    """The root is taken for each example, so that crops of high contrast do not dominate a batch."""

    net: ResidualNetwork

    def forward(self, batch: TrainingBatch) -> Tensor:
        error = (self.net(batch.condition, self.levels[batch.level_index]) - batch.target) / self.net.scale
        return ((error.square() * batch.loss_weight).mean((1, 2, 3)) + _MIN_SQUARED_ERROR).sqrt().mean()


class FoldedRegression(SingleCallMethod):
    """For planes whose rows are oversampled `FOLD` times.

    Each group of rows becomes channels, so the network knows where the measured rows lie, and costs less.
    """

    validation_fraction = 0.25

    @property
    def channel_counts(self) -> tuple[int, int]:
        folded = FOLD * self.layout.image_channels
        return folded + self.layout.slice_channels, folded

    def precondition(self, net: nn.Module) -> nn.Module:
        return ResidualNetwork(net, self.layout, FOLD)

    def create_objective(self, net: nn.Module) -> Objective:
        return _RootMeanSquaredError(net, self.levels)
