"""Importing a checkpoint of the official Fast-DDPM code."""

import math
import re
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fastdiff.checkpoints.networks import build_network
from fastdiff.checkpoints.serialisation import wrap_damage_errors
from fastdiff.checkpoints.store import create_model_directory
from fastdiff.config.base import get_choice
from fastdiff.config.layout import Channel, Layout
from fastdiff.config.spec import ModelSpec
from fastdiff.diffusion import Schedule
from fastdiff.diffusion.schedule import LEVELS
from fastdiff.errors import InputError
from fastdiff.files import reject_existing
from fastdiff.nets import SIZES, UNetShape
from fastdiff.nets.state_conversion import ModuleNames, convert_state_dict
from fastdiff.scans import Intensity
from fastdiff.tasks import TASKS

_PUBLISHED_TASKS = ("denoise", "translate", "superres")
_NAMES = ModuleNames(
    ends=("temb.dense.0", "temb.dense.1", "conv_in", "norm_out", "conv_out"),
    block="{side}.{depth}.block.{i}",
    attention="{side}.{depth}.attn.{i}",
    resample="{side}.{depth}.{side}sample.conv",
    middle=("mid.block_1", "mid.attn_1", "mid.block_2"),
    level="temb_proj",
    shortcut="nin_shortcut",
    attention_parts=("norm", "q", "k", "v", "proj_out"),
)
_SLICE_SIZES = {SIZES["paper"]: 256}  # in all three official configurations


def compute_official_levels(schedule: str, steps: int) -> list[int]:
    """The levels that the official sampler visits when it is asked for `steps`.

    At high counts it visits some twice. The step from a level to itself changes nothing, and is left out.
    """
    levels = Schedule.from_name(schedule, steps).levels
    if schedule == "uniform":
        stride = LEVELS // steps
        return sorted({0, *range(stride - 1, LEVELS, stride)})
    if steps == 10:
        return levels
    if steps == 1:
        raise InputError("steps: the official non-uniform schedule has no level at 1 step")
    # It rounds both counts down, and a lone upper level is 699. Levels are rounded up from float64, so one
    # that should be whole can come out one higher.
    low = np.linspace(0, 699, steps * 2 // 5, endpoint=False)
    return sorted({math.ceil(level) for level in (*low, *np.linspace(699, 999, steps * 3 // 5))})


def _read_averaged_weights(path: Path) -> dict[str, Tensor]:
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from error
    except Exception as error:  # a damaged pickle raises anything
        raise InputError(
            f"{path}: expected a checkpoint of plain tensors; it is damaged, or holds code"
        ) from error
    weights = checkpoint[4] if isinstance(checkpoint, list) and len(checkpoint) == 5 else None
    if not isinstance(weights, dict) or not all(isinstance(value, Tensor) for value in weights.values()):
        raise InputError(
            f"{path}: expected an official checkpoint, a list of five that ends with the EMA weights"
        )
    return {str(name).removeprefix("module."): tensor.float() for name, tensor in weights.items()}


def _infer_shape(weights: dict[str, Tensor]) -> UNetShape:
    def list_indices(pattern: str) -> list[int]:
        return sorted({int(match[1]) for name in weights if (match := re.match(pattern, name))})

    widths = tuple(
        len(weights[f"down.{depth}.block.0.conv1.weight"]) for depth in list_indices(r"down\.(\d+)\.")
    )
    attention = tuple(list_indices(r"down\.(\d+)\.attn\."))
    # Naming a resolution that does not exist leaves attention in the middle alone.
    return UNetShape(
        widths, len(list_indices(r"down\.0\.block\.(\d+)\.")), attention=attention or (len(widths),)
    )


def import_checkpoint(
    checkpoint: str | Path,
    out: str | Path,
    *,
    task: str,
    schedule: str,
    intensity: str,
    steps: int = 10,
    slice_size: int | None = None,
) -> ModelSpec:
    """Write the checkpoint's EMA weights as a model. It holds neither its schedule nor its intensity."""
    path, out = Path(checkpoint).expanduser(), Path(out).expanduser()
    definition = get_choice("task", task, {name: TASKS[name] for name in _PUBLISHED_TASKS})
    channel, levels = (
        Channel(intensity=str(Intensity.parse(intensity))),
        compute_official_levels(schedule, steps),
    )
    if slice_size is not None and slice_size < 1:
        raise InputError(f"slice size: expected 1 or more, got {slice_size}")
    reject_existing(out)
    weights, slice_count = _read_averaged_weights(path), definition.core_slice_count
    with wrap_damage_errors(path):
        shape, channel_count = _infer_shape(weights), weights["conv_in.weight"].shape[1] - 1
        input_count = min(max(channel_count // slice_count, 1), definition.input_counts[-1] or 1)
        if channel_count != input_count * slice_count:
            raise InputError(
                f"{path}: expected {input_count * slice_count} condition channel(s) for {task}, "
                f"got {channel_count}"
            )
        recipe_name = "ddpm" if steps == len(levels) == LEVELS else "paper"
        recipe = definition.get_recipe(recipe_name)
        spec = ModelSpec(
            task=task,
            recipe=recipe_name,
            size=next((name for name, candidate in SIZES.items() if candidate == shape), "custom"),
            network=shape,
            method=recipe.method.replace(levels=tuple(levels)),
            task_config=definition.config_type(
                layout=Layout(inputs=(channel,) * input_count, target=channel, core_slice_count=slice_count),
                axis="axial",
                slice_size=slice_size or _SLICE_SIZES.get(shape),
                **recipe.task_settings,
            ),
            steps=len(levels),
        )
        state = convert_state_dict(weights, shape, _NAMES)
        with torch.device("meta"):
            build_network(spec).load_state_dict(state, assign=True)
    create_model_directory(out, spec, state)
    return spec
