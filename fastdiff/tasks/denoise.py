"""Denoising from pairs. Noise belongs to the pixels that it was measured in, so a scan is never resampled."""

from dataclasses import replace
from typing import Self

import numpy as np
import torch
from pydantic import model_validator

from fastdiff.config.methods import ResidualConfig
from fastdiff.config.tasks import ImageConfig, TaskOptions
from fastdiff.config.training import Augmentation
from fastdiff.scans import Scan
from fastdiff.scans.case import Case
from fastdiff.tasks.definition import Task, TaskDefinition
from fastdiff.tasks.parts.examples import Example, RandomDraws
from fastdiff.tasks.parts.images import (
    REMOVED_SUFFIX,
    ImageDecoder,
    ImageExamples,
    ImageValidator,
    assemble_in_source_units,
    compute_removed,
)
from fastdiff.tasks.parts.loader import CaseLoader
from fastdiff.tasks.parts.reconstructor import Reconstruction, SliceRunner
from fastdiff.tasks.parts.slicewise import SlicewiseReconstructor
from fastdiff.tasks.recipe import FINE_NETWORK, MUON, Recipe, create_image_recipes

_ORIGINAL_DOSE_PROBABILITY = 0.6
# A denoiser's squared error grows about as this power of the noise's std. Unless it is divided out, the
# noisiest examples dominate the loss.
_ERROR_EXPONENT = 1.5


class DenoiseOptions(TaskOptions):
    removed: bool = False

    @model_validator(mode="after")
    def check_samples(self) -> Self:
        if self.removed and self.samples > 1:
            raise ValueError(f"removed: expected one sample, got {self.samples}")
        return self


class DoseExamples(ImageExamples):
    def augment_example(self, example: Example, augmentation: Augmentation, draws: RandomDraws) -> Example:
        """Simulates other doses, by scaling the input's difference from the target."""
        batch = example.batch
        assert batch.target is not None and batch.slice_masks is not None
        gain = augmentation.noise_range ** (2 * draws.draw_uniform() - 1)
        gain = torch.where(draws.draw_bernoulli(_ORIGINAL_DOSE_PROBABILITY), 1, gain)
        scaled = batch.target.lerp(batch.images, gain[:, None])
        batch = batch._replace(images=torch.where(batch.slice_masks, scaled, batch.images))
        example = example._replace(batch=batch, loss_weight=example.loss_weight / gain**_ERROR_EXPONENT)
        return super().augment_example(example, augmentation, draws)


class DenoisingReconstructor(SlicewiseReconstructor[ImageConfig]):
    def assemble_result(self, source: Scan, result: np.ndarray) -> Scan:
        return assemble_in_source_units(source, result, self.config.axis)

    def reconstruct(self, case: Case, runner: SliceRunner) -> Reconstruction:
        result, maps = super().reconstruct(case, runner)
        if self.map_suffixes[REMOVED_SUFFIX]:
            maps = {REMOVED_SUFFIX: compute_removed(case.grid, result)}
        return Reconstruction(result, maps)


def build_task(config: ImageConfig, options: DenoiseOptions) -> Task:
    examples, maps = DoseExamples(config), {REMOVED_SUFFIX: options.removed}
    reconstructor = DenoisingReconstructor(config, ImageDecoder(config), options.samples, maps)
    return Task(examples, ImageValidator(examples), reconstructor)


_FAST = Recipe(
    method=ResidualConfig(
        name="residual", error_head=True, deterministic_regression=True, top_level_fraction=0.9
    ),
    level_count=10,
    tiny=replace(FINE_NETWORK, widths=(16, 16)),
    hyperparameters=MUON.replace(crop=32, adam_rate=4e-3, muon_rate=0.024).with_augmentation(noise_range=5.0),
    custom_detail_gain=8.0,
)

DENOISE = TaskDefinition(
    name="denoise",
    command="denoise",
    input_counts=range(1, 2),
    config_type=ImageConfig,
    options_type=DenoiseOptions,
    recipes=create_image_recipes(_FAST),
    create_loader=lambda options: CaseLoader(has_common_units=True),
    build=build_task,
)
