"""A `UNet2DModel` of diffusers on our engine. Only its config and weights are read."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fastdiff import ops
from fastdiff.errors import InputError
from fastdiff.nets.layers import Attention, Block, Conv
from fastdiff.nets.state_conversion import ModuleNames, convert_state_dict
from fastdiff.nets.unet import UNet, UNetShape
from fastdiff.ops.feature import NORM_EPS

_NAMES = ModuleNames(
    ends=("time_embedding.linear_1", "time_embedding.linear_2", "conv_in", "conv_norm_out", "conv_out"),
    block="{side}_blocks.{position}.resnets.{i}",
    attention="{side}_blocks.{position}.attentions.{i}",
    resample="{side}_blocks.{position}.{side}samplers.0.conv",
    middle=("mid_block.resnets.0", "mid_block.attentions.0", "mid_block.resnets.1"),
    level="time_emb_proj",
    shortcut="conv_shortcut",
    attention_parts=("group_norm", "to_q", "to_k", "to_v", "to_out.0"),
)
_FALLBACK_HINT = "Sampler accepts such a network unconverted, on torch's ops"


@dataclass(frozen=True)
class Variant:
    """Where a UNet2DModel may differ from our UNet, other than in its weights."""

    head_width: int | None  # None: one head
    middle_attention: bool
    frequency_shift: float
    centres_input: bool
    # Our strided convolution pads right and bottom. At even sizes, one that pads all round is its mirror
    # image, so such a network runs with its input, kernels and result all rotated by 180°.
    rotated: bool


class DiffusersUNet(UNet):
    """net(x, level), with the results of the UNet2DModel whose weights it has."""

    def __init__(self, inputs: int, outputs: int, shape: UNetShape, variant: Variant) -> None:
        super().__init__(inputs, outputs, shape)
        self.network_spec = ops.NetworkSpec(DiffusersUNet, (inputs, outputs, shape, variant), inputs)
        self.variant, self.out_channels = variant, outputs
        if not variant.middle_attention:
            self.middle[0].attention = None  # type: ignore[assignment]
        for layer in self.modules():
            if isinstance(layer, Attention) and variant.head_width:
                layer.heads = len(layer.out.bias) // variant.head_width

    def compute_level_features(self, level: Tensor) -> Tensor:
        """Rounded in diffusers' order, since a level of 999 magnifies the last bit of a frequency."""
        half = self.shape.widths[0] // 2
        logarithms = torch.arange(half, device=level.device) * -math.log(10_000)
        angles = level.float()[:, None] * (logarithms / (half - self.variant.frequency_shift)).exp()
        return torch.cat([angles.sin(), angles.cos()], 1)

    def forward(self, x: Tensor, level: Tensor | float) -> Tensor:
        """As in diffusers, `level` may be a number or a tensor of shape (), (1,) or (N,), on any device."""
        if not isinstance(level, Tensor) or level.shape != x.shape[:1] or level.device != x.device:
            level = torch.as_tensor(level, device=x.device)
            if level.shape not in ((), (1,), x.shape[:1]):
                raise InputError(f"level: expected a scalar or shape ({len(x)},), got {tuple(level.shape)}")
            level = level.expand(len(x))
        x = 2 * x - 1 if self.variant.centres_input else x
        if self.variant.rotated:
            return super().forward(x.flip(2, 3), level).flip(2, 3)
        return super().forward(x, level)


def _list_unsupported_settings(config: Mapping[str, Any]) -> list[str]:
    widths, groups, down = config["block_out_channels"], config["norm_num_groups"], config["down_block_types"]
    allowed: dict[str, tuple[object, ...]] = {
        "time_embedding_type": ("positional",),
        "time_embedding_dim": (None, 4 * widths[0]),
        "mid_block_type": ("UNetMidBlock2D",),
        "mid_block_scale_factor": (1,),
        "downsample_padding": (0, 1),
        "downsample_type": ("conv",),
        "upsample_type": ("conv",),
        "act_fn": ("silu", "swish"),
        "attn_norm_num_groups": (None, groups),
        "resnet_time_scale_shift": ("default",),
        "class_embed_type": (None,),
        "num_class_embeds": (None,),
    }
    expected = {
        name: " or ".join(map(str, values))
        for name, values in allowed.items()
        if config.get(name, values[0]) not in values  # an older diffusers lacks some, and acts as the first
    }
    if not set(down) <= {"DownBlock2D", "AttnDownBlock2D"}:
        expected["down_block_types"] = "DownBlock2D or AttnDownBlock2D"
    elif list(config["up_block_types"]) != (up := [name.replace("Down", "Up") for name in down[::-1]]):
        expected["up_block_types"] = str(up)
    if widths[0] % 2:
        expected["block_out_channels"] = "an even first one"
    attention_widths = [width for width, name in zip(widths, down, strict=True) if name.startswith("Attn")]
    attention_widths += [widths[-1]] * config["add_attention"]
    if any(width % (config["attention_head_dim"] or 1) for width in attention_widths):
        expected["attention_head_dim"] = "a divisor of the channels"
    expected |= {name: "more than 0" for name in ("norm_num_groups", "norm_eps") if not config[name]}
    return [f"{name}={config[name]!r} (expected {description})" for name, description in expected.items()]


def _scale_features(net: UNet, gain: float) -> None:
    """Make every feature that a norm reads `gain` times as large. Its ε then acts as ε / gain² did."""
    # `fully_scaled` layers read the image, the embedding or a norm's output; `bias_scaled` ones, a feature.
    fully_scaled: list[nn.Module] = [net.stem]
    bias_scaled: list[Any] = [layer for layer in (*net.down, *net.up) if isinstance(layer, Conv)]
    for block in net.modules():
        if isinstance(block, Block):
            fully_scaled += [block.first, block.level, block.second]
            fully_scaled += [block.attention.out] if block.attention else []
            bias_scaled += [block.shortcut] if block.shortcut else []
    for layer in fully_scaled:
        for values in layer.parameters(recurse=False):
            values.detach().mul_(gain)
    for layer in bias_scaled:
        layer.bias.detach().mul_(gain)


def from_diffusers(unet: Any) -> DiffusersUNet:
    """A copy of a `diffusers.UNet2DModel` as net(x, t) on our engine: in float32, on the same device.

    It has no dropout. Raises an InputError that names each setting that it cannot reproduce.
    """
    if type(unet).__name__ != "UNet2DModel":
        raise InputError(
            f"unet: expected diffusers' UNet2DModel, got {type(unet).__name__}. {_FALLBACK_HINT}"
        )
    config = unet.config
    if problems := _list_unsupported_settings(config):
        raise InputError(f"unet: cannot convert {', '.join(problems)}. {_FALLBACK_HINT}")
    widths = tuple(config["block_out_channels"])
    attention = tuple(i for i, name in enumerate(config["down_block_types"]) if name.startswith("Attn"))
    shape = UNetShape(
        widths, config["layers_per_block"], config["norm_num_groups"], attention or (len(widths),)
    )
    variant = Variant(
        head_width=config["attention_head_dim"],
        middle_attention=config["add_attention"],
        frequency_shift=config["freq_shift"],
        centres_input=config["center_input_sample"],
        rotated=config["downsample_padding"] == 1,
    )
    try:
        state = convert_state_dict(unet.state_dict(), shape, _NAMES)
    except KeyError as error:
        raise InputError(f"unet: cannot convert the extra layer {error}. {_FALLBACK_HINT}") from None
    if config["flip_sin_to_cos"]:
        state["embed.0.weight"] = state["embed.0.weight"].roll(widths[0] // 2, 1)
    for name, tensor in state.items():
        tensor = tensor.flip(0, 1) if variant.rotated and tensor.ndim == 4 else tensor
        state[name] = tensor.float().clone(memory_format=torch.contiguous_format)
    with torch.device("meta"):
        net = DiffusersUNet(config["in_channels"], config["out_channels"], shape, variant)
    try:
        net.load_state_dict(state, assign=True)
    except RuntimeError as error:
        raise InputError(f"unet: its layers are not those of its config. {_FALLBACK_HINT}. {error}") from None
    _scale_features(net, math.sqrt(NORM_EPS / config["norm_eps"]))
    return net.train(unet.training)
