"""Mask refinement: from images and a coarse mask to a better one."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from fastdiff.config.layout import Layout
from fastdiff.config.methods import InverseHeatConfig, MaskRefinementConfig
from fastdiff.config.tasks import TaskConfig, TaskOptions
from fastdiff.config.training import Augmentation
from fastdiff.diffusion.heat import with_background
from fastdiff.nets import ARCHITECTURES
from fastdiff.physics.mask_corruption import corrupt_mask
from fastdiff.scans import list_mask_labels
from fastdiff.scans.case import Alignment, Case
from fastdiff.scans.labels import check_labels
from fastdiff.scans.pairing import Sources
from fastdiff.tasks.definition import Task, TaskDefinition
from fastdiff.tasks.parts.examples import Crop
from fastdiff.tasks.parts.loader import CaseLoader
from fastdiff.tasks.parts.masks import MaskDecoder, MaskExamples, MaskReconstructor, MaskValidator
from fastdiff.tasks.parts.resizing import Sample, Size, resize_planes, resize_samples
from fastdiff.tasks.parts.roles import COARSE, TARGET
from fastdiff.tasks.parts.slices import Samples, encode_labels
from fastdiff.tasks.recipe import HEAT_PAPER, WIDE_NETWORK, create_mask_recipe, create_published_recipe

_REAL_COARSE_PROBABILITY = 0.5  # in training, where the user has supplied coarse masks


class RefinementExamples(MaskExamples):
    has_simulation = True

    def simulate(self, crop: Crop, augmentation: Augmentation | None, rng: Generator) -> np.ndarray:
        """A coarse mask: the target itself, the user's tool's, or a corrupted target."""
        batch = crop.batch
        target = self.encode_target(batch)[0].numpy()
        if augmentation and rng.random() < augmentation.exact_mask_fraction:
            return target
        if batch.coarse is not None and (not augmentation or rng.random() < _REAL_COARSE_PROBABILITY):
            return encode_labels(batch.coarse, self.layout.labels)[0].numpy()
        return corrupt_mask(target, batch.images[0, self.target_position].numpy(), rng).astype(np.float32)


def _sample_keeping_outline(layout: Layout, sample: Sample, condition: Tensor, size: Size) -> Samples:
    """At another pixel size, the coarse mask keeps its finer outline wherever the refiner changes nothing."""
    original_size = condition.shape[2:]
    if tuple(original_size) == size:
        return sample(condition)
    images, coarse = condition.split([layout.context_channels, layout.state_channels], 1)
    resized = resize_planes(coarse, size, "nearest-exact")
    samples = sample(torch.cat([resize_planes(images, size), resized], 1))
    is_changed = samples.decision.argmax(1, keepdim=True) != with_background(resized).argmax(1, keepdim=True)
    is_changed, samples = (
        resize_planes(is_changed.float(), original_size) > 0,
        resize_samples(samples, original_size),
    )
    return samples._replace(decision=torch.where(is_changed, samples.decision, with_background(coarse)))


class RefinementReconstructor(MaskReconstructor):
    def load(self, sources: Sources, alignment: Alignment) -> Case:
        case = super().load(sources, alignment)
        coarse = case.scans[COARSE]
        check_labels(coarse.label, set(list_mask_labels(coarse).tolist()), self.layout.labels)
        return case


def build_task(config: TaskConfig, options: TaskOptions) -> Task:
    examples, sample_at = RefinementExamples(config), partial(_sample_keeping_outline, config.layout)
    reconstructor = RefinementReconstructor(
        config, MaskDecoder(config.layout), options.samples, sample_at=sample_at
    )
    return Task(examples, MaskValidator(examples), reconstructor)


_RECIPES = {
    "fast": create_mask_recipe(MaskRefinementConfig(), 4, exact_mask_fraction=0.18, contrast_std=0.3),
    # The published method trains on the target alone, so no corrupted mask is drawn for it.
    "paper": create_published_recipe(
        InverseHeatConfig(), 300, WIDE_NETWORK, HEAT_PAPER.with_augmentation(exact_mask_fraction=1.0)
    ),
}

REFINE = TaskDefinition(
    name="refine",
    command="refine",
    has_coarse=True,
    recipes={name: replace(recipe, library_networks=(*ARCHITECTURES,)) for name, recipe in _RECIPES.items()},
    create_loader=lambda options: CaseLoader(mask_roles=(TARGET, COARSE), resamples=True),
    build=build_task,
)
