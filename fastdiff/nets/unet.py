"""The one UNet, written over `ops`. At size `paper` it is the network of Fast-DDPM."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdiff import ops
from fastdiff.nets.layers import Block, Conv, compute_level_embedding


@dataclass(frozen=True)
class UNetShape:
    widths: tuple[int, ...]  # channels at each resolution, finest first
    blocks: int = 2  # at each resolution on the way down; one more on the way up
    groups: int = 32  # 0: no normalisation, so a pixel's result depends on its neighbourhood alone
    attention: tuple[int, ...] = ()  # resolutions with attention; any entry gives the middle attention too
    patch: int = 1  # side of the squares of pixels that are folded into channels before the stem

    @property
    def stride(self) -> int:
        return self.patch * 2 ** (len(self.widths) - 1)

    @property
    def receptive_field_radius(self) -> int | None:
        """An upper bound in pixels, or None where group norms or attention make it the whole image."""
        if self.groups or self.attention:
            return None
        # A convolution adds a cell of its resolution. Each has 4·blocks + 2 in blocks, and 2 to resample.
        cells = sum((4 * self.blocks + 5) * 2**depth for depth in range(len(self.widths)))
        return self.patch * (cells + 2) + 2 * self.stride


SIZES = {
    "tiny": UNetShape((32, 48, 64), blocks=1, groups=8, patch=2),
    "base": UNetShape((64, 128, 256, 256), patch=2),
    "paper": UNetShape((128, 128, 256, 256, 512, 512), attention=(4,)),
}


class UNet(nn.Module):
    """net(x, level): x is (N, inputs, H, W) at any height and width, and level is (N,)."""

    def __init__(self, inputs: int, outputs: int, shape: UNetShape) -> None:
        super().__init__()
        self.shape, self.network_spec = shape, ops.NetworkSpec(UNet, (inputs, outputs, shape), inputs)
        widths, groups = shape.widths, shape.groups
        embedding = 4 * widths[0]
        self.embed = nn.Sequential(
            nn.Linear(widths[0], embedding), nn.SiLU(), nn.Linear(embedding, embedding), nn.SiLU()
        )
        self.stem = Conv(inputs * shape.patch**2, widths[0])

        self.down = nn.ModuleList()
        skips = [widths[0]]
        for depth, width in enumerate(widths):
            for _ in range(shape.blocks):
                self.down.append(Block(skips[-1], width, embedding, groups, depth in shape.attention))
                skips.append(width)
            if depth < len(widths) - 1:
                self.down.append(Conv(width, width, resample="down"))
                skips.append(width)

        channels = widths[-1]
        self.middle = nn.ModuleList(
            Block(channels, channels, embedding, groups, has_attention)
            for has_attention in (bool(shape.attention), False)
        )

        self.up = nn.ModuleList()
        for depth, width in reversed(list(enumerate(widths))):
            for _ in range(shape.blocks + 1):
                self.up.append(
                    Block(channels + skips.pop(), width, embedding, groups, depth in shape.attention)
                )
                channels = width
            if depth:
                self.up.append(Conv(width, width, resample="up"))
        self.head = Conv(channels, outputs * shape.patch**2, groups)

    def compute_level_features(self, level: Tensor) -> Tensor:
        return compute_level_embedding(level, self.shape.widths[0])

    def _compute_biases(self, level: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each block's two biases, in call order."""
        embedding = self.embed(self.compute_level_features(level).to(self.stem.weight.dtype))
        layers = (*self.down, *self.middle, *self.up)
        return [layer.compute_biases(embedding) for layer in layers if isinstance(layer, Block)]

    def _run_layers(self, feature: ops.Feature, block_biases: Sequence[tuple[Tensor, Tensor]]) -> ops.Feature:
        biases = iter(block_biases)
        skips = [self.stem([feature])]
        for layer in self.down:
            skips.append(layer(skips[-1:], next(biases)) if isinstance(layer, Block) else layer(skips[-1:]))
        feature = skips[-1]
        for layer in self.middle:
            feature = layer([feature], next(biases))
        for layer in self.up:
            feature = (
                layer([feature, skips.pop()], next(biases)) if isinstance(layer, Block) else layer([feature])
            )
        return self.head([feature])

    def forward(self, x: Tensor, level: Tensor) -> Tensor:
        height, width = x.shape[2:]
        patch = self.shape.patch
        feature = ops.to_feature(pad_to_multiple(x, self.shape.stride), patch)
        biases = ops.get_cached_embedding(self._compute_biases, level, self.stem.weight)
        if self.shape.attention:
            feature = self._run_layers(feature, biases)
        else:
            feature = ops.run_chain(self._run_layers, feature, biases, self.stem.weight)
        return ops.to_planes(feature, patch)[:, :, :height, :width].to(x.dtype).contiguous()


def pad_to_multiple(x: Tensor, multiple: int) -> Tensor:
    """Repeat the right and bottom edges, so that cropping the result restores the pixel positions."""
    right, bottom = ((size + multiple - 1) // multiple * multiple - size for size in (x.shape[3], x.shape[2]))
    if not torch.compiler.is_compiling() and not right and not bottom:
        return x
    return F.pad(x, (0, right, 0, bottom), mode="replicate")
