"""Segmentation: from images to a mask."""

from dataclasses import replace

from fastdiff.config.methods import SingleCallConfig
from fastdiff.config.tasks import TaskConfig, TaskOptions
from fastdiff.nets import ARCHITECTURES
from fastdiff.tasks.definition import Task, TaskDefinition
from fastdiff.tasks.parts.loader import CaseLoader
from fastdiff.tasks.parts.masks import MaskDecoder, MaskExamples, MaskReconstructor, MaskValidator
from fastdiff.tasks.parts.roles import TARGET
from fastdiff.tasks.recipe import (
    HEAT_PAPER,
    WIDE_NETWORK,
    create_ddpm_recipe,
    create_mask_recipe,
    create_published_recipe,
)

_METHOD = SingleCallConfig(name="one pass")
_RECIPES = {
    "fast": create_mask_recipe(_METHOD, 1),
    "paper": replace(create_published_recipe(_METHOD, 1, WIDE_NETWORK, HEAT_PAPER), network="unet++"),
    "ddpm": create_ddpm_recipe(WIDE_NETWORK, HEAT_PAPER),
}


def build_task(config: TaskConfig, options: TaskOptions) -> Task:
    examples = MaskExamples(config)
    reconstructor = MaskReconstructor(config, MaskDecoder(config.layout), options.samples)
    return Task(examples, MaskValidator(examples), reconstructor)


SEGMENT = TaskDefinition(
    name="segment",
    command="segment",
    recipes={name: replace(recipe, library_networks=(*ARCHITECTURES,)) for name, recipe in _RECIPES.items()},
    create_loader=lambda options: CaseLoader(mask_roles=(TARGET,), resamples=True),
    build=build_task,
)
