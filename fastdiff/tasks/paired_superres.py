"""Thin slices, learnt from thick scans and real thin ones of the same patients."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from fastdiff.config.training import Budget
from fastdiff.errors import InputError
from fastdiff.methods.regression import FOLD
from fastdiff.physics.slice_upsampling import interpolate_slices, subdivide_indices
from fastdiff.scans import Axis
from fastdiff.scans.case import Alignment, Case, load_case, read_scans
from fastdiff.scans.geometry import get_stack_spacing, with_slices
from fastdiff.scans.padding import fill_padding
from fastdiff.scans.pairing import Sources
from fastdiff.tasks.definition import Task, TaskDefinition
from fastdiff.tasks.parts.images import ImageValidator
from fastdiff.tasks.parts.loader import Arrays, CaseLoader, TrainingVolume
from fastdiff.tasks.parts.roles import TARGET
from fastdiff.tasks.parts.thick_scan import ThickScan
from fastdiff.tasks.parts.through_plane import (
    CROSS_SECTIONS,
    RECIPE,
    ThroughPlaneConfig,
    ThroughPlaneExamples,
    ThroughPlaneOptions,
    ThroughPlaneReconstructor,
)


class CrossSectionLoader(CaseLoader):
    def load(self, sources: Sources, alignment: Alignment, axis: Axis | None) -> tuple[Case, Axis]:
        """Both scans are brought to the grid on which the network works."""
        scans = read_scans(sources, ())
        thick = ThickScan(fill_padding(scans["input"]), axis)
        if (thin_spacing := get_stack_spacing(scans[TARGET], thick.axis)[0]) > 0.99 * thick.spacing:
            raise InputError(
                f"{scans[TARGET].label}: expected thinner slices than the {thick.spacing:.3g} mm of "
                f"{thick.scan.label}, got {thin_spacing:.3g} mm"
            )
        indices = subdivide_indices(thick.volumes.shape[1], FOLD)
        fine = np.stack(
            [interpolate_slices(x, indices) for x in torch.from_numpy(thick.volumes.astype(np.float32))]
        )
        scans["input"] = with_slices(fine, thick.scan, thick.axis, 1 / FOLD)
        return load_case(scans, (), alignment), thick.axis

    def extract_volumes(self, case: Case, axis: Axis, series: Sequence[Arrays]) -> Iterator[TrainingVolume]:
        for arrays in series:
            for order in CROSS_SECTIONS:
                yield TrainingVolume({role: array.transpose(order) for role, array in arrays.items()})


class PairedExamples(ThroughPlaneExamples):
    row_alignment = FOLD


def build_task(config: ThroughPlaneConfig, options: ThroughPlaneOptions) -> Task:
    examples = PairedExamples(config)
    return Task(
        examples, ImageValidator(examples, "cubic interpolation"), ThroughPlaneReconstructor(config, options)
    )


PAIRED_SUPERRES = TaskDefinition(
    name="paired-superres",
    command="superres",
    input_counts=range(1, 2),
    config_type=ThroughPlaneConfig,
    options_type=ThroughPlaneOptions,
    recipes={"fast": replace(RECIPE, budget=Budget(minutes=10))},
    create_loader=lambda options: CrossSectionLoader(has_common_units=True),
    build=build_task,
)
