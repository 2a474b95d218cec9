"""Checking that stacks show one patient in one contrast, and finding roughly how each has moved."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F

from fastdiff.errors import InputError
from fastdiff.physics.slice_upsampling import interpolate_slices, subdivide_indices
from fastdiff.physics.stack_calibration import StackCalibration
from fastdiff.physics.stack_model import Stack
from fastdiff.scans import Scan
from fastdiff.scans.identity import check_same_patient
from fastdiff.scans.registration import measure_displacement, register_rigid
from fastdiff.tasks.parts.thick_scan import ThickScan

_SUBDIVISION = 3  # voxels of the reference for each slice spacing
_MIN_LENGTH = 4  # pixels along a side of a slice
_POSE_ITERATION_COUNT = 25
_MIN_CORRELATION = 0.85
_MIN_OVERLAP = 0.02  # of a stack's pixels


class _Reference:
    """The first stack, interpolated to a coarse grid."""

    def __init__(self, first: ThickScan) -> None:
        slices = torch.from_numpy(first.volumes[0].astype(np.float32))
        max_bins = np.array(slices.shape[2:]) // _MIN_LENGTH
        bins = (first.spacing / _SUBDIVISION / first.pixel_sizes).clip(1, max_bins).astype(int)
        binned = F.avg_pool2d(slices, tuple(bins.tolist()))[:, 0]
        volume = interpolate_slices(binned, subdivide_indices(len(binned), _SUBDIVISION))
        padding = [_SUBDIVISION] * 6  # the calibration's convolution is circular
        self.volume, self.coverage = (
            F.pad(volume[None], padding, "replicate")[0],
            F.pad(torch.ones_like(volume), padding),
        )
        scaling = np.diag([1.0, *bins, 1])
        scaling[:3, 3] = (scaling.diagonal()[:3] - 1) / 2 - _SUBDIVISION * scaling.diagonal()[:3]
        self.affine = first.get_affine(step=1 / _SUBDIVISION) @ scaling

    def refine_motion(self, thick: ThickScan, motion: np.ndarray) -> tuple[np.ndarray, float, float]:
        """The map from the reference's RAS+ mm to the stack's, with the correlation and overlap there."""
        stack = thick.to_posed_stack(thick.stated_profile, motion @ self.affine, torch.tensor)
        calibration = StackCalibration(stack, self.volume, self.coverage, self.affine[:3, :3], 30_000)
        calibration.fit_pose(_POSE_ITERATION_COUNT)
        return thick.get_affine() @ np.linalg.inv(
            self.affine @ stack.affine
        ), *calibration.measure_agreement()


def _check_fusible(thick: ThickScan) -> None:
    volume_count, _, channel_count, *sides = thick.volumes.shape
    for is_wrong, actual in (
        (volume_count > 1, f"a series of {volume_count} volumes"),
        (channel_count > 1, "a colour scan"),
        (thick.is_label_map, "a label map"),
        (thick.volumes.min() == thick.volumes.max(), "a blank scan"),
        (min(sides) < _MIN_LENGTH, f"slices of {sides[0]}×{sides[1]} pixels"),
    ):
        if is_wrong:
            raise InputError(f"{thick.scan.label}: expected one grey image volume to fuse, got {actual}")


def _find_motion(thick: ThickScan, first: ThickScan, reference: _Reference) -> np.ndarray:
    scan, grid = thick.scan, first.scan
    check_same_patient(grid, scan)
    if scan.modality and grid.modality and scan.modality != grid.modality:
        raise InputError(f"{scan.label}: expected {grid.modality}, like {grid.label}; got {scan.modality}")
    motion, correlation, overlap = reference.refine_motion(thick, np.eye(4))
    if correlation >= _MIN_CORRELATION and overlap >= _MIN_OVERLAP:
        return motion

    # The headers are no good start. This search matches edges, so it also succeeds for another contrast.
    try:
        start = register_rigid(scan, grid)
    except InputError:
        raise InputError(
            f"{scan.label}: expected the anatomy of {grid.label}, but their edges match in no position; it "
            "seems to show another patient or body part"
        ) from None
    if start is not None:
        motion, correlation, overlap = reference.refine_motion(thick, start)
    if overlap < _MIN_OVERLAP:
        raise InputError(
            f"{scan.label}: expected an overlap with {grid.label}, got {overlap:.1%} of its pixels"
        )
    if correlation < _MIN_CORRELATION:
        raise InputError(
            f"{scan.label}: expected the contrast of {grid.label}, but their values correlate at only "
            f"{correlation:.2f} once aligned, where {_MIN_CORRELATION} is needed; it seems to have another "
            "contrast, or to show another patient"
        )
    return motion


def match_stacks(stacks: Sequence[ThickScan]) -> tuple[list[Scan], list[str]]:
    """The scans with their affines corrected for motion since the first, and a note on each motion."""
    for thick in stacks:
        _check_fusible(thick)
    first, reference = stacks[0], _Reference(stacks[0])
    scans, notes = [first.scan], []
    for number, thick in enumerate(stacks[1:], 2):
        motion = _find_motion(thick, first, reference)
        scans.append(replace(thick.scan, affine=np.linalg.solve(motion, thick.scan.affine)))
        notes.append(
            f"stack {number} has moved by {measure_displacement(motion, first.scan):.1f} mm on average"
        )
    return scans, notes


def describe_stack(number: int, stack: Stack, outliers: np.ndarray) -> str:
    """After fusion. Slices are numbered from 1, as a viewer displays them."""
    note = f"stack {number} has {stack.profile}" + f", and a gain of {stack.gain:.3g}" * (number > 1)
    if not len(outliers):
        return note
    numbers = ", ".join(str(index + 1) for index in outliers)
    return f"{note}; these slices fitted badly, and were moved or given less weight: {numbers}"
