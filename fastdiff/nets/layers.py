"""The UNet's parts. Weights are stored as the ops read them: (3, 3, C_in, C_out) and (C_in, C_out)."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdiff import ops
from fastdiff.ops import Feature


def _init_uniform(fan_in: int, *shape: int) -> nn.Parameter:
    """torch's default for a convolution."""
    return nn.Parameter(torch.empty(shape).uniform_(-(fan_in**-0.5), fan_in**-0.5))


def compute_level_embedding(level: Tensor, width: int) -> Tensor:
    half = width // 2
    frequencies = torch.exp(torch.arange(half, device=level.device) * -(math.log(10_000) / (half - 1)))
    angles = level.float()[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], 1)


class GroupNorm(nn.Module):
    def __init__(self, channels: int, groups: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))
        self.groups = groups

    def to_op_argument(self) -> ops.Norm:
        return ops.Norm(self.weight, self.bias, self.groups)


class Pointwise(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = _init_uniform(inputs, inputs, outputs)
        self.bias = _init_uniform(inputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return ops.convolve_pointwise([Feature(x)], self.weight) + self.bias.to(x.dtype)


class Conv(nn.Module):
    """A 3×3 convolution, behind a norm and SiLU if `groups` is given."""

    def __init__(
        self, inputs: int, outputs: int, groups: int | None = None, resample: ops.Resample = "none"
    ) -> None:
        super().__init__()
        self.norm = None if groups is None else GroupNorm(inputs, groups)
        self.weight = _init_uniform(9 * inputs, 3, 3, inputs, outputs)
        self.bias = _init_uniform(9 * inputs, outputs)
        self.resample = resample

    def forward(
        self,
        inputs: Sequence[Feature],
        bias: Tensor | None = None,
        residual: Tensor | ops.Shortcut | None = None,
    ) -> Feature:
        """`bias`, of (N, C) or (1, C), replaces the layer's bias."""
        bias = self.bias[None] if bias is None else bias
        norm = None if self.norm is None else self.norm.to_op_argument()
        return ops.norm_conv(inputs, norm, self.weight, bias, residual, self.resample)


class Attention(nn.Module):
    """Self-attention over all pixels."""

    def __init__(self, channels: int, groups: int) -> None:
        super().__init__()
        self.norm = GroupNorm(channels, groups)
        self.qkv = Pointwise(channels, 3 * channels)
        self.out = Pointwise(channels, channels)
        self.heads = 1

    def forward(self, x: Feature) -> Feature:
        tokens = self.qkv(ops.group_norm([x], self.norm.to_op_argument())).flatten(1, 2)
        query, key, value = tokens.unflatten(2, (3 * self.heads, -1)).transpose(1, 2).chunk(3, 1)
        attended = F.scaled_dot_product_attention(query, key, value).transpose(1, 2)
        return Feature(x.data + self.out(attended.reshape(x.data.shape)))


class Block(nn.Module):
    """A residual block conditioned on the level embedding, with optional self-attention."""

    def __init__(self, inputs: int, outputs: int, embedding: int, groups: int, attention: bool) -> None:
        super().__init__()
        self.first = Conv(inputs, outputs, groups)
        self.level = nn.Linear(embedding, outputs)
        self.second = Conv(outputs, outputs, groups)
        self.shortcut = Pointwise(inputs, outputs) if inputs != outputs else None
        self.attention = Attention(outputs, groups) if attention else None

    def compute_biases(self, embedding: Tensor) -> tuple[Tensor, Tensor]:
        """The image-independent term that is added after each of the two convolutions."""
        second = self.second.bias if self.shortcut is None else self.second.bias + self.shortcut.bias
        return self.first.bias + self.level(embedding), second[None]

    def forward(self, inputs: Sequence[Feature], biases: tuple[Tensor, Tensor]) -> Feature:
        hidden = self.first(inputs, biases[0])
        inputs = hidden.inputs or inputs
        residual = inputs[0].data if self.shortcut is None else ops.Shortcut(inputs, self.shortcut.weight)
        x = self.second([hidden], biases[1], residual)
        return x if self.attention is None else self.attention(x)
