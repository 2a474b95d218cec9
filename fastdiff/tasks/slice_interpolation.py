"""Fast-DDPM's super-resolution: a new slice between each pair of measured ones."""

import numpy as np
from torch import Tensor

from fastdiff.config.methods import ResidualConfig
from fastdiff.config.tasks import ImageConfig, TaskOptions
from fastdiff.errors import InputError
from fastdiff.scans import Scan, from_stack, to_stack
from fastdiff.scans.case import Alignment, Case
from fastdiff.scans.pairing import Sources
from fastdiff.tasks.definition import Task, TaskDefinition
from fastdiff.tasks.parts.examples import Example, get_loss_weight
from fastdiff.tasks.parts.images import ImageDecoder, ImageExamples, ImageValidator, find_padding_stack
from fastdiff.tasks.parts.loader import CaseLoader
from fastdiff.tasks.parts.slices import SliceBatch
from fastdiff.tasks.parts.slicewise import SlicewiseReconstructor
from fastdiff.tasks.recipe import FINE_NETWORK, MUON, Recipe, create_image_recipes


class InterpolationExamples(ImageExamples):
    """A slice is learnt from the volume of every second slice, which lacks it."""

    def list_target_indices(self, slice_count: int) -> range:
        return range(1, slice_count - 1)

    def get_slice_indices(self, indices: np.ndarray, slice_counts: np.ndarray) -> np.ndarray:
        first = (indices - 1) % 2
        kept = super().get_slice_indices((indices - 1) // 2, (slice_counts - first + 1) // 2)
        return np.concatenate([first + 2 * kept, indices], 1)

    @property
    def target_position(self) -> int:
        return -1

    def select_example(self, batch: SliceBatch, simulated: Tensor | None) -> Example:
        target, batch = batch.images[:, -1], batch._replace(images=batch.images[:, :-1])
        return Example(batch, batch.to_condition(), target, get_loss_weight(batch))


def _interleave_slices(measured: np.ndarray, new: np.ndarray) -> np.ndarray:
    result = np.empty((len(new), 2 * new.shape[1] + 1, *new.shape[2:]), np.float32)
    result[:, ::2], result[:, 1::2] = measured, new
    return result


class InterpolationReconstructor(SlicewiseReconstructor[ImageConfig]):
    stacks_images = True

    def load(self, sources: Sources, alignment: Alignment) -> Case:
        case, axis = super().load(sources, alignment), self.config.axis
        if to_stack(case.grid, axis).shape[1] < 2:
            raise InputError(
                f"{case.grid.label}: expected two or more {axis} slices to put one between, got 1"
            )
        return case

    def assemble_result(self, source: Scan, result: np.ndarray) -> Scan:
        axis = self.config.axis
        measured = to_stack(source, axis)
        if source.storage_range:
            result.clip(*source.storage_range, out=result)
        if (padding := find_padding_stack(source, axis)) is not None:
            np.copyto(result, measured[:, 1:], where=padding[:, 1:] & padding[:, :-1])
        return from_stack(_interleave_slices(measured, result), source, axis)

    def assemble_map(self, source: Scan, values: np.ndarray) -> Scan:
        return super().assemble_map(source, _interleave_slices(np.zeros(()), values))


def build_task(config: ImageConfig, options: TaskOptions) -> Task:
    examples = InterpolationExamples(config)
    reconstructor = InterpolationReconstructor(config, ImageDecoder(config), options.samples)
    return Task(examples, ImageValidator(examples), reconstructor)


_FAST = Recipe(
    method=ResidualConfig(
        name="residual", error_head=True, relative_error=True, deterministic_regression=True
    ),
    level_count=10,
    tiny=FINE_NETWORK,
    hyperparameters=MUON.replace(crop=32, adam_rate=2e-3, muon_rate=0.024),
)

SLICE_INTERPOLATION = TaskDefinition(
    name="superres",
    command="superres",
    input_counts=range(1),
    core_slice_count=2,
    config_type=ImageConfig,
    recipes=create_image_recipes(_FAST, schedule="non-uniform"),
    create_loader=lambda options: CaseLoader(has_common_units=True, stacks_images=True, min_slice_count=3),
    build=build_task,
)
