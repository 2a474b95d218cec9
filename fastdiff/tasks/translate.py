"""Translation from one or more images to another contrast, on the same grid."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fastdiff.config.methods import TextureConfig
from fastdiff.config.tasks import ImageConfig, TaskOptions, Window
from fastdiff.config.training import Augmentation
from fastdiff.scans import Scan, from_stack
from fastdiff.scans.pairing import Sources
from fastdiff.tasks.definition import Task, TaskDefinition
from fastdiff.tasks.parts.examples import Crop, Example, RandomDraws
from fastdiff.tasks.parts.images import ImageDecoder, ImageExamples, ImageValidator
from fastdiff.tasks.parts.loader import CaseLoader
from fastdiff.tasks.parts.slices import SliceBatch
from fastdiff.tasks.parts.slicewise import SlicewiseReconstructor
from fastdiff.tasks.recipe import MUON, WIDE_NETWORK, Recipe, create_image_recipes

_GAMMA_DRAW_COUNT = 8  # further inputs share these
_MAX_USUAL_GAP, _MIN_CUT_GAP = 0.002, 0.02  # fractions of a slice


def _find_target_gaps(example: Example) -> Tensor:
    """Where the target is 0 and no input is. With windows that start at 0, −1 stands for 0."""
    return (example.target == -1).all(1, keepdim=True) & (example.condition > -1).all(1, keepdim=True)


class TranslationExamples(ImageExamples):
    def select_example(self, batch: SliceBatch, simulated: Tensor | None) -> Example:
        example = super().select_example(batch, simulated)
        if not self.config.has_target_gaps:
            return example
        return example._replace(loss_weight=example.loss_weight * ~_find_target_gaps(example))

    def augment_example(self, example: Example, augmentation: Augmentation, draws: RandomDraws) -> Example:
        images = self._augment_gamma(example.batch.images, augmentation.gamma_std, draws)
        return example._replace(condition=self._augment_inputs(images, augmentation, draws).flatten(1, 2))

    def _augment_gamma(self, images: Tensor, std: float, draws: RandomDraws) -> Tensor:
        """Simulates other protocols: each input's contrast varies, about the centre of its histogram."""
        inputs, parts = self.layout.inputs, [*images.split(self.layout.input_channel_counts, 2)]
        exponents = (std * draws.draw_normal(_GAMMA_DRAW_COUNT)).exp()
        for index, channel in enumerate(inputs):
            if channel.reference:
                centre = 2 / channel.reference.window_top
                values = (parts[index] + 1) / centre
                exponent = exponents[:, index % _GAMMA_DRAW_COUNT, None, None]
                parts[index] = values.abs().pow(exponent).copysign(values) * centre - 1
        return torch.cat(parts, 2)

    def fit_scaling(self, crops: Sequence[Crop]) -> ImageConfig:
        """A few targets may have a smaller field of view. Zeros that most of them have are to be learnt."""
        examples, fractions = (self.make_example(crop, np.random.default_rng(0)) for crop in crops), []
        for example in examples:
            fractions.append(float((_find_target_gaps(example) * example.loss_weight).mean()))
        assert self.layout.target
        has_gaps = (
            np.quantile(fractions, 0.75, method="lower") < _MAX_USUAL_GAP and max(fractions) > _MIN_CUT_GAP
        )
        return (
            super()
            .fit_scaling(crops)
            .replace(has_target_gaps=bool(self.layout.target.reference and has_gaps))
        )

    def fit_range(self, windows: Sequence[Sequence[Window]], target_minimum: float) -> ImageConfig:
        window = tuple(np.median([volume[-1] for volume in windows], 0).tolist())
        return super().fit_range(windows, target_minimum).replace(target_window=window)


class TranslationReconstructor(SlicewiseReconstructor[ImageConfig]):
    def locate_results(self, cases: Mapping[str, Sources], out: Path, task_name: str) -> Mapping[str, Path]:
        return {}  # a BIDS name would state the input's contrast

    def assemble_result(self, source: Scan, result: np.ndarray) -> Scan:
        assert self.layout.target
        # Where the targets' files named no modality, only a change of contrast within MR is safe to assume.
        modality = self.layout.target.modality or (
            source.modality if source.modality in (None, "MR") else "OT"
        )
        return replace(
            from_stack(result, source, self.config.axis), modality=modality, translated=True, padding=None
        )


def build_task(config: ImageConfig, options: TaskOptions) -> Task:
    examples = TranslationExamples(config)
    reconstructor = TranslationReconstructor(config, ImageDecoder(config), options.samples)
    return Task(examples, ImageValidator(examples), reconstructor)


_FAST = Recipe(
    method=TextureConfig(),
    level_count=10,
    tiny=WIDE_NETWORK,
    align="auto",
    hyperparameters=MUON.replace(batch_size=6, crop=64, adam_rate=2e-3, muon_rate=0.024).with_augmentation(
        gamma_std=0.15
    ),
    matches_histograms=True,
)

TRANSLATE = TaskDefinition(
    name="translate",
    command="translate",
    config_type=ImageConfig,
    recipes=create_image_recipes(_FAST),
    create_loader=lambda options: CaseLoader(resamples=True),
    build=build_task,
)
