"""The parts for through-plane super-resolution.

The network works on the planes that cut across the slices. Their rows are a cubic interpolation to `FOLD`
rows a slice, which it sharpens. That is finer than anything that can be recovered, so one model serves any
new spacing.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from pydantic import PositiveFloat
from torch import Tensor

from fastdiff.config.layout import SliceContext
from fastdiff.config.methods import SingleCallConfig
from fastdiff.config.tasks import ImageConfig, TaskOptions
from fastdiff.config.training import Augmentation
from fastdiff.errors import InputError
from fastdiff.methods.regression import FOLD
from fastdiff.physics.fusion import Fusion
from fastdiff.physics.slice_profile import SliceProfile
from fastdiff.physics.slice_upsampling import (
    combine_cross_sections,
    enforce_consistency,
    interpolate_labels,
    interpolate_slices,
    subdivide_indices,
)
from fastdiff.scans import MAX_VOXELS, Scan, to_stack
from fastdiff.scans.case import Alignment, Case, read_scans
from fastdiff.scans.geometry import compute_slice_positions, get_stack_spacing, with_slices
from fastdiff.scans.pairing import ScanCollection, Sources
from fastdiff.tasks.parts.examples import RandomDraws, flip_randomly
from fastdiff.tasks.parts.images import ImageDecoder, ImageExamples, find_padding_stack
from fastdiff.tasks.parts.reconstructor import Reconstruction, Reconstructor, SliceRunner
from fastdiff.tasks.parts.slicewise import SlabPredictor, measure_volume
from fastdiff.tasks.parts.stack_matching import describe_stack, match_stacks
from fastdiff.tasks.parts.thick_scan import ThickScan
from fastdiff.tasks.recipe import MUON, create_single_scan_recipe

CROSS_SECTIONS = ((2, 1, 0, 3), (3, 1, 0, 2))  # from (slices, channels, rows, columns) to the planes across
_FLIPS = ((), (2, 3))
RECIPE = replace(
    create_single_scan_recipe(
        SingleCallConfig(name="folded"),
        width=32,
        context=SliceContext(),
        hyperparameters=MUON.replace(batch_size=4, crop=64, adam_rate=5e-3, muon_rate=0.03).with_augmentation(
            foreground_fraction=0.95
        ),
    ),
    task_settings={"reconstruction_version": 2},
)


class ThroughPlaneConfig(ImageConfig):
    # Version 1 assumes a Gaussian profile, as its training did, and weights both cross-sections equally.
    reconstruction_version: Literal[1, 2] = 1


class ThroughPlaneOptions(TaskOptions):
    training_fields = frozenset({"thickness"})

    samples: Literal[1] = 1  # it draws no noise
    spacing: PositiveFloat | None = None
    thickness: PositiveFloat | None = None
    fuse: bool = False


class ThroughPlaneExamples(ImageExamples):
    """A crop's first and last rows are measured slices, so it is equally valid upside down."""

    def adjust_crop_size(self, height: int, width: int) -> tuple[int, int]:
        if height <= FOLD:
            raise InputError(f"crop: expected more than {FOLD}, got {height}")
        return (height - 1) // FOLD * FOLD + 1, width

    def flip_planes(self, planes: Tensor, augmentation: Augmentation, draws: RandomDraws) -> Tensor:
        return flip_randomly(flip_randomly(planes, 2, draws), 3, draws)


class ThroughPlaneReconstructor(Reconstructor[ImageConfig]):
    """A case is one scan; or with `fuse`, several stacks, whose affines `load` corrects for motion."""

    config: ThroughPlaneConfig

    def __init__(self, config: ThroughPlaneConfig, options: ThroughPlaneOptions) -> None:
        super().__init__(config, {})
        self.options = options

    def assign_roles(
        self, inputs: Sequence[ScanCollection], coarse: ScanCollection | None
    ) -> dict[str, ScanCollection]:
        if self.options.fuse != (len(inputs) > 1):
            expected = (
                "two or more stacks with --fuse" if self.options.fuse else "one, or --fuse to combine them"
            )
            raise InputError(f"inputs: expected {expected}; got {len(inputs)}")
        others = {f"stack {number}": scans for number, scans in enumerate(inputs[1:], 2)}
        return super().assign_roles(inputs[:1], coarse) | others

    def assign_training_roles(
        self, inputs: Sequence[ScanCollection], cases: Mapping[str, Sources]
    ) -> dict[str, ScanCollection]:
        if not self.options.fuse:
            return super().assign_training_roles(inputs, cases)
        return super().assign_roles([[x for sources in cases.values() for x in sources.values()]], None)

    def _open(self, scan: Scan) -> ThickScan:
        return ThickScan(scan, self.config.axis, self.options.thickness)

    def _choose_step(self, thick: ThickScan) -> float:
        """The new spacing, in slices of `thick`."""
        spacing, label = self.options.spacing or float(thick.pixel_sizes.min()), thick.scan.label
        if spacing > 0.99 * thick.spacing:
            raise InputError(
                f"{label}: expected a new spacing below the {thick.spacing:.3g} mm between its "
                f"slices, got {spacing:.3g} mm; set it with --spacing"
            )
        if (voxel_count := math.prod(thick.scan.shape) * thick.spacing / spacing) > MAX_VOXELS:
            raise InputError(
                f"spacing: {spacing:g} mm would give {label} {voxel_count:.3g} voxels; the limit is "
                f"{MAX_VOXELS:,}"
            )
        return spacing / thick.spacing

    def load(self, sources: Sources, alignment: Alignment) -> Case:
        stacks = [*map(self._open, read_scans(sources, ()).values())]
        self._choose_step(stacks[0])
        scans, notes = match_stacks(stacks) if self.options.fuse else ([stacks[0].scan], [])
        return Case(dict(zip(sources, scans, strict=True)), scans[0], notes=notes)

    def check_before_training(self, sources: Sources) -> None:
        self.load(sources, "exact")

    def needs_training(self, sources: Sources) -> bool:
        return self.options.fuse or not self._open(self.load(sources, "exact").grid).is_label_map

    def _get_profile(self, thick: ThickScan) -> SliceProfile:
        return thick.estimate_profile() if self.config.reconstruction_version > 1 else thick.stated_profile

    def reconstruct(self, case: Case, runner: SliceRunner) -> Reconstruction:
        thick = self._open(case.grid)
        source, axis, step = thick.scan, thick.axis, self._choose_step(thick)
        indices = compute_slice_positions(source, axis, step)
        if thick.is_label_map:
            case.notes.append("it is a label map, so the outlines of its labels were interpolated")
            spacings = get_stack_spacing(source, axis)
            labels = [interpolate_labels(x[:, 0], indices, spacings) for x in to_stack(source, axis)]
            return Reconstruction(with_slices(np.stack(labels)[:, :, None], source, axis, step))

        result = np.empty((len(thick.volumes), len(indices), *thick.volumes.shape[2:]), np.float32)
        if self.options.fuse:
            runner.download([self._fuse_stacks(case, step, indices, runner)], [result[0, :, 0]])
        else:
            case.notes.append(str(profile := self._get_profile(thick)))
            for volume, destination in zip(thick.volumes, result, strict=True):
                thin = self._upsample(
                    runner.upload(volume).float(), profile, indices, runner, 1 / len(result)
                )
                runner.download([thin], [destination])
        if source.storage_range:
            result.clip(*source.storage_range, out=result)
        if (padding := find_padding_stack(source, axis)) is not None:
            nearest = np.rint(indices).astype(int)
            np.copyto(result, to_stack(source, axis)[:, nearest], where=padding[:, nearest])
        return Reconstruction(with_slices(result, source, axis, step))

    def _upsample(
        self,
        slices: Tensor,
        profile: SliceProfile,
        indices: np.ndarray,
        runner: SliceRunner,
        work_fraction: float,
        flips: Sequence[tuple[int, ...]] = _FLIPS,
    ) -> Tensor:
        """Thin slices at the fractional `indices` of (slices, channels, rows, columns)."""
        fine = interpolate_slices(slices, subdivide_indices(len(slices), FOLD))
        predictor = SlabPredictor(self.layout, ImageDecoder(self.config))
        statistics = measure_volume(self.layout, [fine.cpu().numpy()])
        estimates, pass_fraction = fine.new_zeros((2, *fine.shape)), work_fraction / (2 * len(flips))
        for estimate, order in zip(estimates, CROSS_SECTIONS, strict=True):
            for axes in flips:
                output = predictor.predict_volume(
                    runner, fine.permute(order).flip(axes), statistics, pass_fraction
                )
                estimate.permute(order).add_(output.flip(axes), alpha=1 / len(flips))
        fine = (
            combine_cross_sections(*estimates)
            if self.config.reconstruction_version > 1
            else estimates.mean(0)
        )
        thin = enforce_consistency(interpolate_slices(fine, indices * FOLD), slices, profile, indices)
        if profile.strength == 1:
            return thin
        return interpolate_slices(slices, indices).clamp_(min=slices.min()).lerp_(thin, profile.strength)

    def _fuse_stacks(self, case: Case, step: float, indices: np.ndarray, runner: SliceRunner) -> Tensor:
        thick_scans = [*map(self._open, case.scans.values())]
        profiles, grid_affine = (
            [*map(self._get_profile, thick_scans)],
            thick_scans[0].get_affine(indices[0], step),
        )
        stacks = [
            x.to_posed_stack(p, grid_affine, runner.upload)
            for x, p in zip(thick_scans, profiles, strict=True)
        ]
        pass_fraction = 1 / (len(stacks) + 1)

        def upsample_stack(
            slices: Tensor, profile: SliceProfile, indices: np.ndarray, is_repeat: bool
        ) -> Tensor:
            """One pass in each cross-section is enough for a prior."""
            work_fraction = 0 if is_repeat else pass_fraction
            return self._upsample(slices[:, None], profile, indices, runner, work_fraction, _FLIPS[:1])[:, 0]

        first = self._upsample(stacks[0].slices[:, None], profiles[0], indices, runner, 2 * pass_fraction)[
            :, 0
        ]
        fusion = Fusion(stacks, first, grid_affine[:3, :3], upsample_stack)
        volume = fusion.fuse()
        case.notes += map(describe_stack, range(1, len(stacks) + 1), stacks, fusion.outliers)
        return volume.clamp_(min=0) if min(x.volumes.min() for x in thick_scans) >= 0 else volume

    def list_report_scans(self, case: Case, reconstruction: Reconstruction) -> dict[str, Scan]:
        thick = self._open(case.grid)
        step = self._choose_step(thick)
        indices = compute_slice_positions(thick.scan, thick.axis, step)
        nearest = thick.volumes[:1, np.rint(indices).astype(int)]
        cubic = interpolate_slices(torch.from_numpy(thick.volumes[0].astype(np.float32)), indices).numpy()[
            None
        ]
        stacks = {"first stack" if self.options.fuse else "input": nearest, "cubic interpolation": cubic}
        scans = {title: with_slices(stack, thick.scan, thick.axis, step) for title, stack in stacks.items()}
        return scans | {"result": reconstruction.result}
