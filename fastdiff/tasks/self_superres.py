"""Thin slices without a target: a scan's slices are blurred along their rows as the scan is across them.

Thick slices have softer edges than the planes that the network will get. So it trains on slices of a first
estimate, made by total variation, which are also at more positions.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor

from fastdiff.config.training import Augmentation
from fastdiff.errors import InputError
from fastdiff.methods.regression import FOLD
from fastdiff.physics.slice_profile import SliceProfile, build_degradation_matrix
from fastdiff.physics.slice_upsampling import enforce_consistency, minimise_total_variation, subdivide_indices
from fastdiff.scans import Axis
from fastdiff.scans.case import Alignment, Case
from fastdiff.scans.pairing import Sources
from fastdiff.tasks.definition import Task, TaskDefinition
from fastdiff.tasks.parts.examples import Crop, Example, get_loss_weight
from fastdiff.tasks.parts.images import ImageValidator
from fastdiff.tasks.parts.loader import Arrays, CaseLoader, TrainingVolume
from fastdiff.tasks.parts.roles import VALID
from fastdiff.tasks.parts.slices import SliceBatch
from fastdiff.tasks.parts.thick_scan import ThickScan
from fastdiff.tasks.parts.through_plane import (
    RECIPE,
    ThroughPlaneConfig,
    ThroughPlaneExamples,
    ThroughPlaneOptions,
    ThroughPlaneReconstructor,
)

# Each view's rotation in degrees, and the factor by which it is reduced, which sharpens its edges.
_ANGLES = (0, 90, 45, 135, 90, 0, 110, 20, 70, 160, 0, 90, 150, 60, 120, 30)
_VIEWS = [(angle, 1.3 ** (0.41 * index % 1)) for index, angle in enumerate(_ANGLES)]
_MAX_ROW_STEP = 2.0  # in pixels; coarser rows are averaged from finer ones
_MAX_VOXEL_COUNT = 2_500_000  # of a case, that are trained on; a short run cannot use more
_MIN_BLOCK_LENGTH = 8
_MIN_BOX_SHAPE = (8, 96, 96)


class SimulatedProfiles(NamedTuple):
    training: SliceProfile
    validation: SliceProfile  # narrower, if the scan contradicts a stated thickness


def _find_anatomy_box(foreground: np.ndarray) -> list[slice]:
    """The bounds of (slices, rows, columns), with a margin and at least `_MIN_BOX_SHAPE`."""
    box = []
    for axis, (length, min_length) in enumerate(zip(foreground.shape, _MIN_BOX_SHAPE, strict=True)):
        indices = np.flatnonzero(foreground.any(tuple({0, 1, 2} - {axis})))
        first, last = indices[[0, -1]] if len(indices) else (0, length)
        size = min(max(last - first + min_length // 4, min_length), length)
        start = min(max((first + last + 1 - size) // 2, 0), length - size)
        box.append(slice(start, start + size))
    return box


def _select_blocks(volume_count: int, slice_count: int, plane_size: int) -> list[tuple[int, slice]]:
    """The volume index and the slices of evenly spread blocks, within `_MAX_VOXEL_COUNT`."""
    budget = max(_MAX_VOXEL_COUNT // plane_size, _MIN_BLOCK_LENGTH)
    length = slice_count if slice_count <= budget else budget // (budget // _MIN_BLOCK_LENGTH)
    count = min(budget // length, volume_count * (slice_count // length))
    centres = [divmod(int((i + 0.5) * volume_count * slice_count / count), slice_count) for i in range(count)]
    starts = [(time, min(max(centre - length // 2, 0), slice_count - length)) for time, centre in centres]
    return [(time, slice(start, start + length)) for time, start in starts]


def _resample_view(
    planes: Tensor, pixel_sizes: np.ndarray, row_step: float, angle: float, scale: float
) -> Tensor:
    """(slices, channels, rows, columns) rotated by `angle` degrees, with rows `row_step` mm apart."""
    extents = (np.array(planes.shape[2:]) - 1) * pixel_sizes
    order = slice(None, None, -1 if 45 < angle <= 135 else 1)
    steps = scale * np.array([row_step, pixel_sizes[order][1]])
    row_count, column_count = np.maximum(extents[order] / steps + 1.001, (FOLD + 1, 1)).astype(int).tolist()
    oversampling = math.ceil(steps[0] / pixel_sizes.min() / _MAX_ROW_STEP)
    rows, columns = (
        (torch.arange(count) - (count - 1) / 2) * float(step)
        for count, step in ((row_count * oversampling, steps[0] / oversampling), (column_count, steps[1]))
    )
    cosine, sine = math.cos(math.radians(angle)), math.sin(math.radians(angle))
    x, y = sine * rows[:, None] + cosine * columns, cosine * rows[:, None] - sine * columns
    grid = torch.stack([2 * x / extents[1], 2 * y / extents[0]], -1)[None]
    view = F.grid_sample(planes.flatten(0, 1)[None], grid, "bicubic", "reflection", align_corners=True)
    return F.avg_pool2d(view, (oversampling, 1))[0].unflatten(0, planes.shape[:2])


@dataclass(frozen=True, kw_only=True)
class InPlaneLoader(CaseLoader):
    thickness: float | None

    def load(self, sources: Sources, alignment: Alignment, axis: Axis | None) -> tuple[Case, Axis]:
        case, _ = super().load(sources, alignment, axis)
        return case, ThickScan(case.grid, axis, self.thickness).axis

    def extract_volumes(self, case: Case, axis: Axis, series: Sequence[Arrays]) -> Iterator[TrainingVolume]:
        """Views of the first estimate, with rows as far apart as those that the network will get."""
        thick, shape = ThickScan(case.grid, axis, self.thickness), series[0]["input"].shape
        if ((np.array(shape[2:]) - 1) * thick.pixel_sizes).min() < thick.spacing:
            raise InputError(f"{case.grid.label}: expected slices that are wider than they are far apart")
        profile = thick.estimate_profile()
        profiles = SimulatedProfiles(profile, thick.find_narrower_profile(profile) or profile)
        if not thick.is_label_map:
            case.notes.append(f"training for {profile}")
        if profiles.validation != profile:
            case.notes.append(f"its edges suggest, and validation uses, {profiles.validation}")

        box = _find_anatomy_box(self.find_foreground(series[0]))
        series = [{role: x[box[0], :, box[1], box[2]] for role, x in arrays.items()} for arrays in series]
        slice_count, _, height, width = series[0]["input"].shape
        for time, block in _select_blocks(len(series), slice_count, height * width):
            slices = torch.from_numpy(series[time]["input"][block].astype(np.float32))
            fine = {"input": minimise_total_variation(slices, profile, thick.pixel_sizes, FOLD)}
            if VALID in series[time]:
                nearest = np.rint(subdivide_indices(len(slices), FOLD)).astype(int)
                fine[VALID] = torch.from_numpy(series[time][VALID][block][nearest].astype(np.float32))
            for index, view in enumerate(_VIEWS):
                arrays = {
                    role: _resample_view(
                        x[index % FOLD :: FOLD], thick.pixel_sizes, thick.spacing / FOLD, *view
                    )
                    for role, x in fine.items()
                }
                arrays = {
                    role: x > 0.5 if role == VALID else x.clamp_(min=slices.min())
                    for role, x in arrays.items()
                }
                yield TrainingVolume({role: x.numpy() for role, x in arrays.items()}, profiles)


class BlurringExamples(ThroughPlaneExamples):
    has_simulation = True

    def simulate(self, crop: Crop, augmentation: Augmentation | None, rng: Generator) -> np.ndarray:
        assert isinstance(crop.acquisition, SimulatedProfiles)
        profile = crop.acquisition.training if augmentation else crop.acquisition.validation
        image = crop.batch.images[0, 0].numpy()
        return build_degradation_matrix(profile, image.shape[1], FOLD) @ image

    def select_example(self, batch: SliceBatch, simulated: Tensor | None) -> Example:
        assert simulated is not None
        return Example(
            batch._replace(images=simulated[:, None]), simulated, batch.images[:, 0], get_loss_weight(batch)
        )


class DeconvolutionValidator(ImageValidator):
    """The baseline also inverts the profile, so that no gain over it comes from knowing the profile alone."""

    def make_examples(self, crop: Crop, rng: Generator) -> list[Example]:
        assert isinstance(crop.acquisition, SimulatedProfiles)
        example = self.examples.make_example(crop, rng)
        rows = example.condition[0].transpose(0, 1) + 1  # 0 is now the bottom of the window
        indices = np.arange(len(rows)) / FOLD
        baseline = enforce_consistency(rows.clone(), rows[::FOLD], crop.acquisition.validation, indices)
        return [example._replace(batch=example.batch._replace(coarse=baseline.transpose(0, 1)[None] - 1))]

    def decode_baseline(self, example: Example) -> np.ndarray:
        assert example.batch.coarse is not None
        return self.decoder.denormalise(example.batch, example.batch.coarse)[0].numpy()


def build_task(config: ThroughPlaneConfig, options: ThroughPlaneOptions) -> Task:
    examples = BlurringExamples(config)
    validator = DeconvolutionValidator(examples, "deconvolved input")
    return Task(examples, validator, ThroughPlaneReconstructor(config, options))


SELF_SUPERRES = TaskDefinition(
    name="self-superres",
    command="superres",
    input_counts=range(1, 2),
    has_target=False,
    config_type=ThroughPlaneConfig,
    options_type=ThroughPlaneOptions,
    recipes={"fast": RECIPE},
    create_loader=lambda options: InPlaneLoader(has_common_units=True, thickness=options.thickness),
    build=build_task,
)
