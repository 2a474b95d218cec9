"""A scan seen as thick slices: their axis, their geometry, and what is known of their profile."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
from torch import Tensor

from fastdiff.errors import InputError
from fastdiff.physics.profile_estimation import estimate_profile
from fastdiff.physics.slice_profile import GAUSSIAN_EXPONENT, SliceProfile
from fastdiff.physics.stack_model import Stack
from fastdiff.scans import Axis, Scan, choose_axis, resample_to_even_spacing, suggest_intensity, to_stack
from fastdiff.scans.geometry import get_stack_affine, get_stack_spacing
from fastdiff.scans.labels import is_label_map
from fastdiff.scans.padding import fill_padding
from fastdiff.tasks.parts.images import find_padding_stack

_MAX_THICKNESS = 4.0  # in slice spacings
_CONTRADICTION_RATIO = 0.7  # of an estimated profile's standard deviation to a stated one's


class ThickScan:
    """The slices lie along the axis with the largest voxels. `default_axis` decides among equal ones."""

    def __init__(self, scan: Scan, default_axis: Axis | None, thickness: float | None = None) -> None:
        self.axis = choose_axis(scan, default_axis or "axial", ratio=1.05)
        if min(scan.voxels.shape[:3]) < 2:
            raise InputError(f"{scan.label}: expected two or more slices to make thinner, got 1")
        if not scan.source.has_geometry:
            raise InputError(
                f"{scan.label}: expected a volume whose file gives its voxel size, such as NIfTI, DICOM or a "
                "calibrated TIFF"
            )
        self.is_label_map = not scan.colour and is_label_map(to_stack(fill_padding(scan), self.axis)[0])
        # Uneven labels must not be blended.
        self.scan = replace(resample_to_even_spacing(replace(scan, is_mask=self.is_label_map)), is_mask=False)
        spacings = get_stack_spacing(self.scan, self.axis)
        self.spacing, self.pixel_sizes = float(spacings[0]), spacings[1:]
        self._specified_thickness, self._thickness = thickness, thickness or scan.slice_thickness
        if self._thickness and self._thickness > _MAX_THICKNESS * self.spacing:
            raise InputError(
                f"{scan.label}: expected a thickness of at most {_MAX_THICKNESS:g} times the "
                f"{self.spacing:.3g} mm between its slices, got {self._thickness:g}; set it with --thickness"
            )

    @cached_property
    def volumes(self) -> np.ndarray:
        """(volumes, slices, channels, rows, columns), with padding filled."""
        return to_stack(fill_padding(self.scan), self.axis)

    @cached_property
    def stated_profile(self) -> SliceProfile:
        """From the options and the header alone. A CT averages detector rows, so its profile is a box."""
        exponent = math.inf if suggest_intensity(self.scan).mode == "ct" else GAUSSIAN_EXPONENT
        if not self._thickness:
            return SliceProfile(self.spacing, self.spacing, exponent, "assumed")
        source = "specified" if self._specified_thickness else "from the header"
        return SliceProfile(self.spacing, self._thickness, exponent, source)  # type: ignore[arg-type]

    def estimate_profile(self, prior: SliceProfile | None = None) -> SliceProfile:
        """What `prior`, by default the stated profile, leaves open is estimated from the first volume."""
        slices = self.volumes[0].mean(1, dtype=np.float32)
        return estimate_profile(slices, self.pixel_sizes.tolist(), prior or self.stated_profile)

    def find_narrower_profile(self, profile: SliceProfile) -> SliceProfile | None:
        """The profile by the scan's edges alone, if they contradict the stated thickness of `profile`."""
        if not self._thickness:
            return None
        free = self.estimate_profile(SliceProfile(self.spacing, self.spacing, GAUSSIAN_EXPONENT, "assumed"))
        is_measured = free.thickness_source == "estimated" and free.exponent > GAUSSIAN_EXPONENT
        return free if is_measured and free.std < _CONTRADICTION_RATIO * profile.std else None

    def get_affine(self, start: float = 0.0, step: float = 1.0) -> np.ndarray:
        """Maps (slice, row, column) to RAS+ mm, for slices at the indices `start`, `start` + `step`..."""
        affine = get_stack_affine(self.scan, self.axis)
        affine[:, 3] += start * affine[:, 0]
        affine[:, 0] *= step
        return affine

    def to_posed_stack(
        self, profile: SliceProfile, grid_affine: np.ndarray, upload: Callable[[np.ndarray], Tensor]
    ) -> Stack:
        """The first volume's grey slices, placed in the grid that `grid_affine` maps to RAS+ mm."""
        slices, padding = self.volumes[0, :, 0], find_padding_stack(self.scan, self.axis)
        is_measured = np.ones(slices.shape, bool) if padding is None else ~padding[0, :, 0]
        affine = np.linalg.solve(grid_affine, self.get_affine())
        return Stack(upload(slices.astype(np.float32)), upload(is_measured), profile, affine)
