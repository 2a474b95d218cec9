"""Models with random weights, and their inputs. Speed does not depend on the weights' values."""

import numpy as np
import torch

from fastdiff import Model, load, scans
from fastdiff.checkpoints.networks import build_network
from fastdiff.config.layout import Channel, Layout
from fastdiff.config.spec import ModelSpec
from fastdiff.config.training import Hyperparameters
from fastdiff.methods import METHODS
from fastdiff.nets import SIZES
from fastdiff.tasks import TASKS
from fastdiff.tasks.recipe import DEFAULT_RECIPE

_MASK_TASKS = "segment", "refine"


def _make_model(task: str, recipe_name: str, size: str, steps: int | None, device: str) -> Model:
    """For one CT input. With `steps`, it has that many levels and a network of `SIZES`."""
    torch.manual_seed(0)
    definition, channel = TASKS[task], Channel(intensity="ct")
    recipe = definition.get_recipe(recipe_name)
    layout = Layout(
        inputs=(channel,),
        core_slice_count=definition.core_slice_count,
        context=recipe.context,
        has_coarse=definition.has_coarse,
        **({"labels": (0, 1)} if task in _MASK_TASKS else {"target": channel}),
    )
    levels = METHODS[recipe.method.name].create_levels(steps or recipe.level_count, recipe.schedule)
    spec = ModelSpec(
        task=task,
        recipe=recipe_name,
        size=size,
        network=(SIZES if steps else recipe.sizes)[size],
        method=recipe.method.replace(levels=levels),
        task_config=definition.config_type(layout=layout, axis="axial", **recipe.task_settings),
        steps=steps or 1,
    )
    return Model(spec, build_network(spec).to(device))


def make_random_model(size: str, device: str, steps: int = 10) -> Model:
    """A Fast-DDPM denoiser with the network `SIZES[size]`."""
    return _make_model("denoise", "paper", size, steps, device)


def make_default_model(task: str, device: str) -> Model:
    """The model that a short run of `task` on a CPU starts from."""
    return _make_model(task, DEFAULT_RECIPE, "tiny", None, device)


def get_hyperparameters(spec: ModelSpec, device: str) -> Hyperparameters:
    return TASKS[spec.task].get_recipe(spec.recipe).choose_hyperparameters(spec.network, torch.device(device))


def resolve_model(name: str, device: str, steps: int = 10) -> Model:
    """A size, a task or a model directory."""
    if name in SIZES:
        return make_random_model(name, device, steps)
    return make_default_model(name, device) if name in TASKS else load(name, device)


def get_training_shape(model: Model) -> tuple[int, int, int]:
    hyperparameters = get_hyperparameters(model.spec, model.plan.device.type)
    return hyperparameters.batch_size, hyperparameters.crop, hyperparameters.crop


def make_network_input(model: Model, shape: tuple[int, int, int], scan: str | None) -> torch.Tensor:
    """The network's input for the middle slices of `scan`, cropped or mirrored to `shape`; or noise."""
    generator, layout = torch.Generator().manual_seed(0), model.spec.layout
    if scan is None:
        return torch.randn(shape[0], model.net.network_spec.channel_count, *shape[1:], generator=generator)
    data = scans.read(scan).data.astype(np.float32)
    low, high = scans.Intensity.parse(layout.inputs[0].intensity).compute_window(data)
    slice_indices = (
        np.arange(shape[0])[:, None] + np.repeat(layout.offsets, layout.slice_channels) + data.shape[2] // 2
    )
    slices = 2 * (data.T[slice_indices % data.shape[2]] - low) / (high - low) - 1
    slices = np.pad(slices, ((0, 0), (0, 0), (0, shape[1]), (0, shape[2])), "symmetric")
    images = torch.from_numpy(slices[..., : shape[1], : shape[2]])
    network_inputs = []
    with model.net.register_forward_pre_hook(lambda _, arguments: network_inputs.append(arguments[0])):
        coarse = (images[:, : layout.coarse_channels] > 0).float()
        model.sampler_with(1, 1.0 if layout.coarse_channels else None)(
            torch.cat([images, coarse], 1), None, generator
        )
    return network_inputs[0].contiguous()
