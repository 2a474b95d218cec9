"""The UNet in ordinary torch.nn modules: the baseline that plans are benchmarked against."""

from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdiff.nets import layers
from fastdiff.nets.unet import UNet, pad_to_multiple
from fastdiff.ops.feature import NORM_EPS


def _set_parameters(module: nn.Module, weight: Tensor, bias: Tensor) -> nn.Module:
    module.weight, module.bias = (
        nn.Parameter(values.detach().clone(memory_format=torch.contiguous_format))
        for values in (weight, bias)
    )
    return module


def make_linear(weight: Tensor, bias: Tensor) -> nn.Module:
    return _set_parameters(nn.Linear(weight.shape[1], weight.shape[0], device="meta"), weight, bias)


def _make_conv(source: layers.Conv | layers.Pointwise, stride: int = 1) -> nn.Module:
    kernel = source.weight if source.weight.ndim == 4 else source.weight[None, None]
    size, _, inputs, outputs = kernel.shape
    conv = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2 if stride == 1 else 0, device="meta")
    return _set_parameters(conv, kernel.permute(3, 2, 0, 1), source.bias)


class ScaleShift(nn.Module):
    weight: Tensor
    bias: Tensor

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight[:, None, None] + self.bias[:, None, None]


def _make_norm(source: layers.GroupNorm) -> nn.Module:
    norm = nn.GroupNorm(source.groups, len(source.weight), NORM_EPS) if source.groups else ScaleShift()
    return _set_parameters(norm, source.weight, source.bias)


def _make_layer(source: nn.Module) -> nn.Sequential:
    """The modules equivalent to one fused convolution. The Conv2d is always last."""
    assert isinstance(source, layers.Conv)
    steps = [] if source.norm is None else [_make_norm(source.norm), nn.SiLU()]
    if source.resample == "down":
        return nn.Sequential(*steps, nn.ZeroPad2d((0, 1, 0, 1)), _make_conv(source, stride=2))
    if source.resample == "up":
        steps.append(nn.Upsample(scale_factor=2.0))
    return nn.Sequential(*steps, _make_conv(source))


class PlainAttention(nn.Module):
    def __init__(self, source: layers.Attention) -> None:
        super().__init__()
        self.norm = _make_norm(source.norm)
        self.qkv = make_linear(source.qkv.weight.T, source.qkv.bias)
        self.out = make_linear(source.out.weight.T, source.out.bias)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.norm(x).flatten(2).transpose(1, 2)
        attended = F.scaled_dot_product_attention(*self.qkv(tokens)[:, None].chunk(3, -1))[:, 0]
        return x + self.out(attended).transpose(1, 2).reshape(x.shape)


class PlainBlock(nn.Module):
    def __init__(self, source: layers.Block) -> None:
        super().__init__()
        self.first = _make_layer(source.first)
        self.level = make_linear(source.level.weight, source.level.bias)
        self.second = _make_layer(source.second)
        self.shortcut = nn.Identity() if source.shortcut is None else _make_conv(source.shortcut)
        self.attention = nn.Identity() if source.attention is None else PlainAttention(source.attention)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        hidden = self.first(x) + self.level(embedding)[:, :, None, None]
        return self.attention(self.second(hidden) + self.shortcut(x))


class PlainUNet(nn.Module):
    """A copy of `net` in ordinary torch.nn modules, (N, C, H, W) throughout. It can be trained too."""

    def __init__(self, net: UNet) -> None:
        super().__init__()
        self.shape = net.shape
        self.memory_format = torch.contiguous_format
        self.embed = nn.Sequential(
            *(
                make_linear(step.weight, step.bias) if isinstance(step, nn.Linear) else nn.SiLU()
                for step in net.embed
            )
        )
        self.stem, self.head = _make_layer(net.stem), _make_layer(net.head)
        self.down, self.middle, self.up = (
            nn.ModuleList(
                PlainBlock(part) if isinstance(part, layers.Block) else _make_layer(part) for part in path
            )
            for path in (net.down, net.middle, net.up)
        )

    def to_channels_last(self) -> "PlainUNet":
        self.memory_format = torch.channels_last
        return self.to(memory_format=torch.channels_last)

    def forward(self, x: Tensor, level: Tensor) -> Tensor:
        widths, patch, dtype = self.shape.widths, self.shape.patch, next(self.embed.parameters()).dtype
        height, width = x.shape[2:]
        multiple = patch * 2 ** (len(widths) - 1)
        embedding = self.embed(layers.compute_level_embedding(level, widths[0]).to(dtype))

        # Steps that would change nothing are skipped, so that no baseline pays for a needless copy.
        hidden = pad_to_multiple(x, multiple) if height % multiple or width % multiple else x
        hidden = F.pixel_unshuffle(hidden, patch) if patch > 1 else hidden
        hidden = self.stem(hidden.to(dtype).contiguous(memory_format=self.memory_format))
        skips = [hidden]
        for layer in self.down:
            hidden = layer(hidden, embedding) if isinstance(layer, PlainBlock) else layer(hidden)
            skips.append(hidden)
        for layer in self.middle:
            hidden = layer(hidden, embedding)
        for layer in self.up:
            is_block = isinstance(layer, PlainBlock)
            hidden = layer(torch.cat([hidden, skips.pop()], 1), embedding) if is_block else layer(hidden)
        hidden = self.head(hidden)
        hidden = F.pixel_shuffle(hidden, patch) if patch > 1 else hidden
        return hidden[:, :, :height, :width].to(x.dtype)


class TorchBaseline(nn.Module):
    """`net` in optimised plain torch: channels last, cuDNN autotuning, and compiled if `mode` is set.

    It samples with weights of `dtype`, which a compiler may freeze, and trains under autocast.
    """

    def __init__(self, net: Any, dtype: torch.dtype, training: bool, mode: str | None = None) -> None:
        super().__init__()
        plain = PlainUNet(net).to_channels_last()
        plain = plain if training else plain.to(dtype).eval().requires_grad_(False)
        self.net = plain if mode is None else torch.compile(plain, mode=mode, fullgraph=True, dynamic=False)
        self.autocast = dtype if training and dtype != torch.float32 else None
        self.freezes = mode is not None and not training

    def forward(self, x: Tensor, level: Tensor) -> Tensor:
        with ExitStack() as stack:
            stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
            torch.backends.cudnn.benchmark = True
            if self.autocast:
                stack.enter_context(torch.autocast(x.device.type, self.autocast, cache_enabled=False))
            if self.freezes:
                # The tracer reads `freezing` too, so it cannot be an option of torch.compile. Each network
                # and size is a recompilation of one forward(), and torch allows only eight by default.
                stack.enter_context(torch._inductor.config.patch(freezing=True))
                stack.enter_context(torch._dynamo.config.patch(recompile_limit=256))
            return self.net(x, level)
