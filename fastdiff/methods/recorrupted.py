"""Denoising without a target, from simulated noise like the input's own."""

import torch
from torch import Tensor, nn

from fastdiff.config.layout import Layout
from fastdiff.methods.base import Objective, TrainingBatch
from fastdiff.methods.preconditioning import compute_local_mean
from fastdiff.methods.regression import ResidualNetwork, select_middle_slice
from fastdiff.methods.single_call import SingleCallMethod

RECORRUPTION = 0.5  # α
_FIRST_OUTPUT_FRACTION = 0.6  # of the examples
_RESTORED_FRACTION = 0.05  # of what the first output removes, as a clean scan has more texture than that
_LOCAL_MEAN_SIDE = 5
_LINEAR_DETAIL = 18.0  # in standard deviations; stronger detail is compressed, so edges do not saturate
_TYPICAL_STD = 0.08  # in normalised units


class NoiseScaledNetwork(nn.Module):
    """The images plus the network's output. The condition's last channel is the noise's standard deviation.

    The network sees detail, and returns its change, in that unit. No scale depends on the training scans.
    """

    def __init__(self, net: nn.Module, layout: Layout) -> None:
        super().__init__()
        self.net, self.channel_count = net, layout.slice_channels

    def forward(self, x: Tensor, level: Tensor) -> Tensor:
        images, std = x[:, :-1], x[:, -1:]
        middle = select_middle_slice(images, self.channel_count)
        coarse = compute_local_mean(middle, _LOCAL_MEAN_SIDE)
        detail = (images - coarse.repeat(1, images.shape[1] // self.channel_count, 1, 1)) / std
        detail = detail / (3 * (1 + detail.abs() / _LINEAR_DETAIL).sqrt())
        features = [detail, 2 * coarse / (1 + coarse.abs()).sqrt(), (std / _TYPICAL_STD).log() / 2]
        return torch.cat([images, middle], 1) + std * self.net(torch.cat(features, 1), level)


class _RecorruptedObjective(Objective):
    """The batch's `target` is noise n like that of the condition y. The network has two outputs.

    The first, f, has every slice. f(y ± αn) against y ∓ n/α is an unbiased estimate of its error against the
    clean scan (Pang et al., 2021). That estimate is noisy, and overshoots wherever n is too strong. So the
    second output is the result: it learns to remove n from f(y), which substitutes for the clean scan.
    """

    net: NoiseScaledNetwork | ResidualNetwork

    def forward(self, batch: TrainingBatch) -> Tensor:
        noise, count, level = batch.target, self.net.channel_count, self.levels[batch.level_index]
        images, context = batch.condition.tensor_split([noise.shape[1]], 1)
        weight = (
            batch.loss_weight / (self.net.scale if isinstance(self.net, ResidualNetwork) else context) ** 2
        )
        # Some examples train the first output, and the rest the second. A single example trains both.
        head = slice(max(round(len(images) * _FIRST_OUTPUT_FRACTION), 1))
        tail = slice(min(head.stop, len(images) - 1), None)
        with torch.no_grad():
            clean = self.net(batch.condition[tail], level[tail])[:, :-count]
            clean = clean.lerp(images[tail], _RESTORED_FRACTION)
        y, n = images[head].repeat(2, 1, 1, 1), torch.cat([noise[head], -noise[head]])
        inputs = torch.cat([y + RECORRUPTION * n, clean + noise[tail]])
        context, level, weight = (torch.cat([x[head], x[head], x[tail]]) for x in (context, level, weight))
        outputs = self.net(torch.cat([inputs, context], 1), level)
        first = (outputs[: len(y), :-count] - y + n / RECORRUPTION).square() * weight[: len(y)]
        second = (outputs[len(y) :, -count:] - select_middle_slice(clean, count)).square() * weight[len(y) :]
        # The outer slices have a neighbour on one side only, so they weigh less.
        return 0.7 * select_middle_slice(first, count).mean() + 0.3 * first.mean() + second.mean()


class Recorrupted(SingleCallMethod):
    validation_fraction = 0.25

    @property
    def channel_counts(self) -> tuple[int, int]:
        count = self.layout.image_channels + self.layout.slice_channels
        return count + self.layout.context.noise_level, count

    def precondition(self, net: nn.Module) -> nn.Module:
        if self.layout.context.noise_level:
            return NoiseScaledNetwork(net, self.layout)
        return ResidualNetwork(net, self.layout, fold=1)  # as models were trained up to format 3

    def create_objective(self, net: nn.Module) -> Objective:
        return _RecorruptedObjective(net, self.levels)

    def to_estimate(self, condition: Tensor, sample: Tensor) -> Tensor:
        return sample[:, -self.layout.slice_channels :]
