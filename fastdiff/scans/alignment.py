"""Bringing the scans of a case to one grid: by reordering, by their headers, or by registration."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from fastdiff.errors import InputError, raise_all
from fastdiff.scans.formats.detection import Format
from fastdiff.scans.geometry import MIN_OVERLAP, align, choose_axis, from_stack, to_stack
from fastdiff.scans.identity import check_same_patient, compare_frames_of_reference
from fastdiff.scans.padding import fill_padding, find_padding
from fastdiff.scans.scan import Scan, format_shape
from fastdiff.scans.transforms import Transform, get_cached_transform

# "auto" is "deformable" for a scan on another grid, and leaves one on the same grid alone.
Alignment = Literal["exact", "header", "rigid", "deformable", "auto"]
REGION = "region"  # the role of a mask that restricts the valid voxels

_MIN_FRACTION = 0.99  # of an interpolated voxel that must come from valid voxels, for it to be valid
_DICOM_FORMATS = (Format.DICOM, Format.DICOM_SEG)


class AlignedScan(NamedTuple):
    """A scan on the grid. Each mask broadcasts to `Scan.voxels`, and None stands for the usual value."""

    scan: Scan
    field_mask: np.ndarray | None = None  # false outside its field of view
    measured_mask: np.ndarray | None = None  # false in its padding
    blank_mask: np.ndarray | None = None  # true in its slices of a single value
    displacement_mm: float = 0.0  # the mean, by which rigid registration moved it


def align_scans(
    scans: Mapping[str, Scan], grid_role: str, alignments: Mapping[str, Alignment]
) -> tuple[dict[str, AlignedScan], list[str]]:
    """Each scan on the grid of `grid_role`, and notes on what was done. One error lists every failure."""
    aligner, errors = _Aligner(grid_role, scans[grid_role], len(scans) > 1), []
    aligned: dict[str, AlignedScan] = {}
    for role in sorted(scans, key=lambda role: scans[role].is_mask):  # a mask follows its image
        try:
            for other in aligned:
                check_same_patient(scans[other], scans[role])
            aligned[role] = aligner.align(role, scans[role], alignments[role])
        except InputError as error:
            errors.append(str(error))
    raise_all(errors)
    return {role: aligned[role] for role in scans}, aligner.notes


def reorder_onto(scan: Scan, grid: Scan) -> Scan | None:
    """`scan` in the voxel order of `grid`, or None if it lies on another grid."""
    try:
        return align(scan, grid)
    except InputError:
        return None


class _Aligner:
    def __init__(self, grid_role: str, grid: Scan, finds_blank_slices: bool) -> None:
        self._grid_role, self._grid, self._finds_blank_slices = grid_role, grid, finds_blank_slices
        self._transforms: list[tuple[Scan, Transform]] = []
        self.notes: list[str] = []

    def align(self, role: str, scan: Scan, alignment: Alignment) -> AlignedScan:
        grid = self._grid
        if role == REGION and scan.voxels.shape[3] == 1 < grid.voxels.shape[3]:  # one region for all volumes
            grid = grid.with_voxels(grid.voxels[:, :, :, :1], grid.affine, axes=3)
        if role == self._grid_role:
            return self._describe(scan)
        if not (scan.source.has_orientation and grid.source.has_orientation) or alignment == "exact":
            return self._describe(align(scan, grid))

        is_other_frame = compare_frames_of_reference(scan, grid) is False
        if (reordered := reorder_onto(scan, grid)) is not None:
            is_suspect = alignment == "deformable" or (is_other_frame and alignment != "header")
            transform = self._register(scan, alignment) if is_suspect and not scan.is_mask else None
            if transform is None or transform.is_identity:
                return self._describe(reordered)
            return self._resample(role, scan, grid, transform)

        transform = self._find_shared_transform(scan, alignment)
        if transform is None and (_has_lost_geometry(scan, grid) or _has_unit_affine(grid, scan)):
            return self._pair_by_index(role, scan, grid)
        _require_resampleable(scan, grid)
        if transform is None and not scan.is_mask and (transform := self._register(scan, alignment)):
            self._transforms.append((scan, transform))
        if transform is None and is_other_frame:
            raise InputError(
                f"{scan.label}: expected the FrameOfReferenceUID of {grid.label}, without which their "
                "positions cannot be compared. --align rigid registers images of four or more slices"
            )
        return self._resample(role, scan, grid, transform or Transform())

    def _describe(self, scan: Scan) -> AlignedScan:
        padding = find_padding(scan)
        return AlignedScan(scan, None, None if padding is None else ~padding, self._find_blank_slices(scan))

    def _find_blank_slices(self, scan: Scan) -> np.ndarray | None:
        """The slices of a single value, as resampling tools leave them. A constant scan has none."""
        if scan.is_mask or not self._finds_blank_slices:
            return None
        stack = to_stack(scan, axis := choose_axis(scan))
        is_blank = stack.min((2, 3, 4)) == stack.max((2, 3, 4))
        if is_blank.all() or not is_blank.any():
            return None
        planes = np.broadcast_to(is_blank[..., None, None, None], (*is_blank.shape, 1, *stack.shape[3:]))
        return from_stack(planes, scan, axis).voxels.astype(bool)

    def _pair_by_index(self, role: str, scan: Scan, grid: Scan) -> AlignedScan:
        """An array that was saved without its affine keeps its voxel order. DICOM has no order to keep."""
        is_dicom = scan.source.format in _DICOM_FORMATS or grid.source.format in _DICOM_FORMATS
        is_only_shifted = np.allclose(scan.affine[:3, :3], grid.affine[:3, :3], atol=1e-4)  # it may be real
        if is_dicom or is_only_shifted or scan.voxels.shape[:4] != grid.voxels.shape[:4]:
            lost, other = (scan, grid) if _has_lost_geometry(scan, grid) else (grid, scan)
            raise InputError(
                f"{lost.label}: its affine is a default one, which says nothing of its position in "
                f"{other.label}. Save it with that scan's affine and voxel order"
            )
        self.notes.append(f"paired {role} with {self._grid_role} by voxel index, as one has a default affine")
        return self._describe(replace(scan, affine=grid.affine, slice_positions=grid.slice_positions))

    def _find_shared_transform(self, scan: Scan, alignment: Alignment) -> Transform | None:
        """Scans that came on one grid move together, and so does a mask with any image of its frame."""
        if alignment == "header" and not scan.is_mask:
            return None
        for other, transform in self._transforms:
            if reorder_onto(scan, other) is not None:
                return transform
        if scan.is_mask and compare_frames_of_reference(scan, self._grid) is False:
            return next(
                (t for other, t in self._transforms if compare_frames_of_reference(scan, other)), None
            )
        return None

    def _register(self, scan: Scan, alignment: Alignment) -> Transform | None:
        """None if `scan` has only its header to go by."""
        from fastdiff.scans.registration import can_register, register_rigid

        if alignment == "header" or not can_register(scan, self._grid):
            return None

        def register_scan() -> Transform:
            motion = register_rigid(scan, self._grid)
            motion = np.eye(4) if motion is None else motion
            if alignment == "rigid":
                return Transform(motion)
            from fastdiff.scans.deformable import register_deformable

            return Transform(motion, register_deformable(scan, self._grid, motion))

        return get_cached_transform(scan, self._grid, alignment != "rigid", register_scan)

    def _resample(self, role: str, scan: Scan, grid: Scan, transform: Transform) -> AlignedScan:
        from fastdiff.scans.registration import measure_displacement
        from fastdiff.scans.resampling import Resampler

        resampler = Resampler(fill_padding(scan), grid, transform)
        inside = resampler.resample_fraction(np.ones(scan.voxels.shape[:3], bool)) > 0
        if transform.is_identity:
            _require_overlap(scan, grid, inside)
        resampled, field_mask = resampler.resample_scan(), inside[..., None, None]
        self.notes.append(
            f"resampled {role} onto the grid of {self._grid_role}{_format_transform(transform, grid)}"
        )
        if scan.is_mask:
            resampled = resampled.with_data(
                (resampled.voxels * field_mask).reshape(resampled.shape), mask=True
            )
            return AlignedScan(resampled, None if scan.source.format is Format.DICOM_SEG else field_mask)

        def resample_fractions(mask: np.ndarray) -> np.ndarray:
            return np.stack([*map(resampler.resample_fraction, np.moveaxis(mask[..., 0], 3, 0))], -1)[
                ..., None
            ]

        padding, blank = find_padding(scan), self._find_blank_slices(scan)
        return AlignedScan(
            resampled,
            field_mask,
            None if padding is None else resample_fractions(~padding) > _MIN_FRACTION,
            None if blank is None else resample_fractions(blank) > 1 - _MIN_FRACTION,
            measure_displacement(transform.motion, grid),
        )


def _format_transform(transform: Transform, grid: Scan) -> str:
    from fastdiff.scans.registration import measure_displacement

    if transform.is_identity:
        return " by its header"
    text = f" and moved it by {measure_displacement(transform.motion, grid):.1f} mm"
    if deformation := transform.deformation:
        text += f", then deformed it by {deformation.mean_mm:.1f} mm (at most {deformation.max_mm:.1f} mm)"
    return text


def _is_at_origin(scan: Scan) -> bool:
    """Whether the file stores an affine that holds voxel sizes and nothing else."""
    is_diagonal = np.allclose(scan.affine, np.diag(scan.affine.diagonal()), atol=1e-6)
    return is_diagonal and scan.source.has_origin and scan.source.format not in _DICOM_FORMATS


def _has_same_shape(scan: Scan, other: Scan) -> bool:
    return sorted(scan.voxels.shape[:3]) == sorted(other.voxels.shape[:3])


def _has_unit_affine(scan: Scan, other: Scan) -> bool:
    """Whether `scan` has a default affine such as np.eye(4), and the shape but not the spacing of `other`."""
    has_unit_voxels = [np.allclose(one.spacing, 1, atol=0.01) for one in (scan, other)]
    return _is_at_origin(scan) and _has_same_shape(scan, other) and has_unit_voxels == [True, False]


def _has_lost_geometry(scan: Scan, other: Scan) -> bool:
    """A mask is drawn on its image, so less evidence shows that it was saved without a position."""
    if not (scan.is_mask and _is_at_origin(scan)):
        return _has_unit_affine(scan, other)
    if _has_same_shape(scan, other):
        sizes = [np.sort(np.linalg.norm(one.affine[:3, :3], axis=0)) for one in (scan, other)]
        return np.allclose(scan.spacing, 1) or np.allclose(sizes[0], sizes[1], rtol=0.01)
    return np.allclose(scan.spacing, 1) and not other.is_mask and not _is_at_origin(other)


def _require_resampleable(scan: Scan, grid: Scan) -> None:
    if scan.voxels.shape[3] != grid.voxels.shape[3]:
        raise InputError(
            f"{scan.label}: expected as many volumes as {grid.label}, of {format_shape(grid.shape)}; "
            f"got {format_shape(scan.shape)}"
        )
    for one in (scan, grid):
        if not one.source.has_origin:
            raise InputError(
                f"{scan.label}: expected the grid of {grid.label}. It cannot be resampled, as "
                f"{one.label} does not store its position in the patient"
            )


def _require_overlap(scan: Scan, grid: Scan, inside: np.ndarray) -> None:
    overlap = inside.mean() * grid.field_volume / min(scan.field_volume, grid.field_volume)
    if overlap < MIN_OVERLAP:
        advice = "" if scan.is_mask else " If only their origins differ, use --align rigid"
        raise InputError(
            f"{scan.label}: expected to overlap {grid.label}; by their headers they share only "
            f"{overlap:.0%} of the smaller field of view. Are they of the same study?{advice}"
        )
