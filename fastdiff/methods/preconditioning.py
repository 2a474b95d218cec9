"""The scaling of a network's inputs."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdiff.config.layout import Layout
from fastdiff.nets import UNet
from fastdiff.nets.tiling import apply_in_tiles

# Inputs are clamped at this many standard deviations, so that metal or padding cannot saturate the network.
_INPUT_LIMIT = 12.0
_DETAIL_SIDE = 9


def compute_local_mean(images: Tensor, side: int) -> Tensor:
    """The mean of (N, C, H, W) over the square of odd `side` around each pixel, within the image."""
    means = F.avg_pool2d(images, (side, 1), 1, (side // 2, 0), count_include_pad=False)
    return F.avg_pool2d(means, (1, side), 1, (0, side // 2), count_include_pad=False)


def extract_detail(images: Tensor) -> Tensor:
    return images - compute_local_mean(images, _DETAIL_SIDE)


def average_core_slices(layout: Layout, condition: Tensor) -> Tensor:
    """The input slice, or the mean of the two neighbours: the baseline that a model must beat."""
    core = condition[:, : layout.image_channels].unflatten(1, (len(layout.offsets), -1))[:, layout.core]
    return core[:, 0] if layout.core_slice_count == 1 else core.mean(1)


class Preconditioner(nn.Module):
    gain: Tensor
    shift: Tensor
    detail_gain: Tensor

    def __init__(self, net: nn.Module, layout: Layout) -> None:
        super().__init__()
        self.net, self.shape = net, net.shape if isinstance(net, UNet) else None
        self.image_channels, self.context_channels = layout.image_channels, layout.context_channels
        channels = [c for _ in layout.offsets for c in layout.inputs for _ in range(c.channel_count)]
        self.sharpens = any(c.detail_gain != 1 for c in channels)
        self.add_constant("detail_gain", torch.tensor([c.detail_gain - 1 for c in channels]), axis_count=2)
        self.add_constant("gain", torch.tensor([1 / c.std for c in channels]), axis_count=2)
        self.add_constant("shift", torch.tensor([c.mean for c in channels]), axis_count=2)

    def add_constant(self, name: str, values: Tensor, axis_count: int = 3) -> None:
        """With `axis_count` trailing axes of length 1, so that it broadcasts over pixels."""
        values = values.reshape(-1, *[1] * axis_count).to(next(self.net.parameters()).device)
        self.register_buffer(name, values, persistent=False)

    def split_input(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The standardised images with any positions, and the remaining channels unchanged."""
        images = x[:, : self.image_channels]
        if self.sharpens:
            images = images + self.detail_gain * extract_detail(images)
        images = (images - self.shift).mul_(self.gain).clamp_(-_INPUT_LIMIT, _INPUT_LIMIT)
        if self.context_channels > self.image_channels:
            images = torch.cat([images, x[:, self.image_channels : self.context_channels]], 1)
        return images, x[:, self.context_channels :]

    def forward(self, x: Tensor, level: Tensor) -> Tensor:
        return self.run_in_tiles(self.run_tile, x, level)

    def run_in_tiles(self, function: Callable[[Tensor, Tensor], Tensor], x: Tensor, level: Tensor) -> Tensor:
        if not self.shape or self.shape.receptive_field_radius is None or torch.compiler.is_compiling():
            return function(x, level)
        radius = self.shape.receptive_field_radius + _DETAIL_SIDE
        return apply_in_tiles(lambda tile: function(tile, level), x, radius, self.shape.stride)

    def run_tile(self, x: Tensor, level: Tensor) -> Tensor:
        return self.net(torch.cat(self.split_input(x), 1), level)
