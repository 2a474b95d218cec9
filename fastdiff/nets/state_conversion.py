"""The weights of DDPM's UNet, from another code base's names and layouts to ours."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fastdiff.nets.unet import UNetShape


class ModuleNames(NamedTuple):
    """What a code base calls each module.

    In a pattern, `side` is down or up, `depth` counts resolutions from the finest, `position` counts them in
    the order of their calls, and `i` counts the blocks of one resolution.
    """

    ends: tuple[str, str, str, str, str]  # the embedding's two layers, the stem, the last norm, the head
    block: str  # a pattern, as the next two are
    attention: str
    resample: str
    middle: tuple[str, str, str]  # block, attention, block
    level: str  # within a block
    shortcut: str
    attention_parts: tuple[str, str, str, str, str]  # norm, query, key, value, output


def convert_state_dict(
    weights: Mapping[str, Tensor], shape: UNetShape, names: ModuleNames
) -> dict[str, Tensor]:
    """The state of a `UNet` of this shape. Raises a KeyError that names any unexpected module."""
    modules = dict(zip(names.ends, ("embed.0", "embed.2", "stem", "head.norm", "head"), strict=True))
    blocks = [(*names.middle[:2], "middle.0"), (names.middle[2], "", "middle.1")]
    depths = range(len(shape.widths))
    for side, order, count in (("down", depths, shape.blocks), ("up", depths[::-1], shape.blocks + 1)):
        for position, depth in enumerate(order):
            first, fields = position * (count + 1), {"side": side, "depth": depth, "position": position}
            modules[names.resample.format(**fields)] = f"{side}.{first + count}"
            blocks += [
                (
                    names.block.format(**fields, i=i),
                    names.attention.format(**fields, i=i),
                    f"{side}.{first + i}",
                )
                for i in range(count)
            ]

    parts = {"norm1": "first.norm", "conv1": "first", "norm2": "second.norm", "conv2": "second"}
    parts |= {names.level: "level", names.shortcut: "shortcut"}
    norm, *projections, out = names.attention_parts
    attention_parts = {norm: "norm", "qkv": "qkv", out: "out"}
    joined = dict(weights)
    for block, attention, target_name in blocks:
        modules |= {f"{block}.{source_name}": f"{target_name}.{part}" for source_name, part in parts.items()}
        if f"{attention}.{projections[0]}.weight" in joined:
            for parameter_name in ("weight", "bias"):
                qkv_parts = [joined.pop(f"{attention}.{part}.{parameter_name}") for part in projections]
                joined[f"{attention}.qkv.{parameter_name}"] = torch.cat(qkv_parts)
            modules |= {
                f"{attention}.{a}": f"{target_name}.attention.{b}" for a, b in attention_parts.items()
            }

    state = {}
    for name, tensor in joined.items():
        module, parameter_name = name.rsplit(".", 1)
        if tensor.ndim == 4:
            tensor = tensor.permute(2, 3, 1, 0).squeeze((0, 1))
        elif tensor.ndim == 2 and ".attention." in modules[module]:  # a linear layer as a 1×1 convolution
            tensor = tensor.T
        state[f"{modules[module]}.{parameter_name}"] = tensor
    return state
