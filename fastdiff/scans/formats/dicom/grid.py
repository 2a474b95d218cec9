"""The order and affine of DICOM frames, derived from their positions."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fastdiff.errors import InputError
from fastdiff.scans.formats.dicom.headers import Frame, is_cine
from fastdiff.scans.formats.dicom.identity import MANUFACTURER
from fastdiff.scans.formats.dicom.spacing import find_missing_slices
from fastdiff.scans.geometry import (
    choose_axis,
    get_stack_affine,
    get_stack_positions,
    reorient_voxels,
    to_stack,
)
from fastdiff.scans.scan import LPS_TO_RAS, Scan, Source, check_size, make_image_affine

_POSITION_TOLERANCE_MM = 1e-3
# Some scanners round positions to 0.1 mm, 8% of a 0.625 mm step. A missing slice shows as 33% or more.
_STEP_TOLERANCE = 0.15
_PLANE_TOLERANCE = 1e-3
_CENTIMETRES = 3  # as a PhysicalUnitsXDirection
# What may tell the volumes of a 4-D series apart, the most explicit first.
_VOLUME_KEYWORDS = (
    *("TemporalPositionIndex", "TemporalPositionIdentifier", "EchoNumbers", "EffectiveEchoTime"),
    *("TriggerTime", "FrameReferenceTime", "AcquisitionNumber", "NominalCardiacTriggerDelayTime"),
)
# These have the same values at every slice, so several together can name a volume.
_DIMENSION_KEYWORDS = (
    *("TemporalPositionIndex", "TemporalPositionIdentifier", "EchoNumbers", "EffectiveEchoTime"),
    *("DiffusionBValue", "ComplexImageComponent", "EnergyWindowVector", "RRIntervalVector", "TimeSlotVector"),
)


@dataclass(frozen=True, eq=False)
class Grid:
    """Frames by slice, and within a slice by volume or segment. A slice that a SEG leaves out has none."""

    slices: list[list[Frame]]
    affine: np.ndarray  # of (columns, rows, slices), or of (rows, columns) if not `has_geometry`
    has_geometry: bool = True
    positions: np.ndarray | None = None  # as Scan.slice_positions

    @property
    def first(self) -> Frame:
        return self.slices[0][0]

    @property
    def indices(self) -> np.ndarray:
        return np.arange(len(self.slices)) if self.positions is None else self.positions

    def to_scan(self, values: np.ndarray, path: Path, source: Source) -> Scan:
        """From values shaped (volumes, slices, rows, columns, samples), without copying them."""
        voxels = values.transpose(3, 2, 1, 0, 4) if self.has_geometry else values.transpose(2, 3, 1, 0, 4)
        blank = Scan(np.zeros((1, 1)), path=path, source=source)
        scan = blank.with_voxels(voxels, self.affine, axes=3 if self.has_geometry else 2)
        return replace(scan, slice_positions=self.positions)


@dataclass(frozen=True, eq=False)
class Planes:
    """A scan as DICOM frames. A DICOM scan keeps its source's axes; any other has display orientation."""

    values: np.ndarray  # (volumes, slices, rows, columns, samples)
    affine: np.ndarray  # of (columns, rows, slices)
    indices: np.ndarray  # at which the affine places each slice

    @classmethod
    def from_scan(cls, scan: Scan) -> "Planes":
        grid = scan.source.header
        if isinstance(grid, Grid) and grid.has_geometry:
            # Uneven slices stay slices. They keep their order, as the affine says where each one lies.
            is_even = scan.slice_positions is None
            voxels, affine = reorient_voxels(scan, grid.affine) if is_even else (scan.voxels, scan.affine)
            indices = np.arange(voxels.shape[2]) if is_even else scan.slice_indices
            return cls(voxels.transpose(3, 2, 1, 0, 4), affine, indices)
        axis = choose_axis(scan)
        values = np.moveaxis(to_stack(scan, axis), 2, -1)
        return cls(values, get_stack_affine(scan, axis)[:, [2, 1, 0, 3]], get_stack_positions(scan, axis))

    def is_on_grid(self, grid: Grid) -> bool:
        """Whether these are exactly the grid's frames."""
        shape = (len(grid.slices[0]), len(grid.slices), grid.first.dataset.Rows, grid.first.dataset.Columns)
        return self.values.shape[:4] == shape and (
            not grid.has_geometry
            or (np.allclose(self.affine, grid.affine, 0, 1e-5) and np.allclose(self.indices, grid.indices))
        )

    def get_origin(self, slice_number: int) -> np.ndarray:
        return self.affine @ [0, 0, self.indices[slice_number], 1]


def build_image_grid(path: Path, frames: Sequence[Frame]) -> Grid:
    """Rejects frames that are missing or repeated."""
    if is_cine(frames[0].dataset) and frames[-1].file == frames[0].file:
        return _build_2d_grid(frames)
    if not _has_plane(frames[0]):
        if len(frames) > 1:
            raise InputError(f"{path}: its {len(frames)} images have no positions, so they form no volume")
        return _build_2d_grid(frames)
    plane = _get_common_plane(frames)
    slices, positions = _group_by_position(frames, plane)
    if any(len(group) > 1 for group in slices):
        slices = _sort_by_volume(path, slices)
    grid = _build_volume_grid(path, slices, plane, positions)
    gaps = np.linalg.norm(np.diff(positions, axis=0), axis=1)
    if (
        grid.positions is not None
        and (gap_index := find_missing_slices(gaps, [group[0] for group in slices])) is not None
    ):
        neighbours = np.delete(gaps, gap_index)[max(gap_index - 1, 0) : gap_index + 1]
        raise InputError(
            f"{path}: a slice is missing: {_format_frame_name(slices[gap_index][0])} and "
            f"{_format_frame_name(slices[gap_index + 1][0])} lie "
            f"{gaps[gap_index]:.4g} mm apart, their neighbours {neighbours.min():.4g} mm"
        )
    return grid


def build_segmentation_grid(path: Path, frames: Sequence[Frame]) -> Grid:
    """A SEG has a frame for each segment and slice, but may leave out the empty ones."""
    if not _has_plane(frames[0]):
        return _build_2d_grid(frames)
    plane = _get_common_plane(frames)
    stored, positions = _group_by_position(frames, plane)
    numbers = np.append(
        0, _count_gap_steps(stored, np.diff(positions @ _compute_normal(plane))).cumsum()
    ).astype(int)
    count = int(numbers[-1]) + 1
    check_size(path, (frames[0].dataset.Columns, frames[0].dataset.Rows, count))
    by_number = dict(zip(numbers.tolist(), stored, strict=True))
    positions = np.column_stack([np.interp(range(count), numbers, along) for along in positions.T])
    return _build_volume_grid(path, [by_number.get(number, []) for number in range(count)], plane, positions)


def _count_gap_steps(stored: list[list[Frame]], gaps: np.ndarray) -> np.ndarray:
    """How many of its source's steps each of a SEG's gaps spans."""
    first = stored[0][0]
    stated, thickness = (
        abs(float(first.get(key) or 0)) for key in ("SpacingBetweenSlices", "SliceThickness")
    )
    if not len(gaps) or (first.get("Manufacturer") == MANUFACTURER and not stated):
        return np.ones(len(gaps))  # of uneven slices, fastdiff writes all
    fitting = [step for step in (stated, thickness, gaps.min()) if step and _is_common_step(gaps, step)]
    if not fitting and find_missing_slices(gaps, [group[0] for group in stored]) is None:
        return np.ones(len(gaps))
    return np.maximum((gaps / (fitting[0] if fitting else max(gaps.min(), thickness))).round(), 1)


def _is_common_step(gaps: np.ndarray, step: float) -> bool:
    return bool(np.abs(gaps / step - np.maximum((gaps / step).round(), 1)).max() < _STEP_TOLERANCE)


def _has_plane(frame: Frame) -> bool:
    return bool(frame.get("ImagePositionPatient") and frame.get("ImageOrientationPatient"))


def _get_pixel_spacing(frame: Frame) -> list[float]:
    """Between rows, then between columns."""
    spacing = frame.get_numbers("PixelSpacing") or frame.get_numbers("ImagerPixelSpacing")
    spacing = spacing or _get_ultrasound_spacing(frame) or [0.0]
    return spacing if min(spacing) > 0 else [1.0, 1.0]


def _get_ultrasound_spacing(frame: Frame) -> list[float] | None:
    """The spacing in mm of the image's 2-D regions, if they agree. Doppler regions have other units."""
    spacings = {
        (abs(region.get("PhysicalDeltaY") or 0), abs(region.get("PhysicalDeltaX") or 0))
        for region in frame.get("SequenceOfUltrasoundRegions") or []
        if region.get("PhysicalUnitsXDirection") == region.get("PhysicalUnitsYDirection") == _CENTIMETRES
    }
    return [10 * step for step in spacings.pop()] if len(spacings) == 1 else None


def _build_2d_grid(frames: Sequence[Frame]) -> Grid:
    return Grid([list(frames)], make_image_affine(*_get_pixel_spacing(frames[0])), has_geometry=False)


def _get_common_plane(frames: Sequence[Frame]) -> np.ndarray:
    """The LPS steps to the next column and to the next row."""
    for frame in frames:
        if not _has_plane(frame):
            raise InputError(f"{frame.file}: has no position or orientation, unlike the rest of its series")
    planes = np.array(
        [(f.get_numbers("ImageOrientationPatient") or []) + _get_pixel_spacing(f) for f in frames]
    )
    differs = np.abs(planes - planes[0]).max(axis=1) > _PLANE_TOLERANCE
    if differs.any():
        raise InputError(
            f"{frames[differs.argmax()].file}: expected the orientation and pixel spacing of "
            f"{frames[0].file.name}, {planes[0].tolist()}; got {planes[differs.argmax()].tolist()}"
        )
    return planes[0, :6].reshape(2, 3) * planes[0, [7, 6], None]


def _compute_normal(plane: np.ndarray) -> np.ndarray:
    normal = np.cross(*plane)
    return normal / np.linalg.norm(normal)


def _group_by_position(frames: Sequence[Frame], plane: np.ndarray) -> tuple[list[list[Frame]], np.ndarray]:
    positions = np.array([frame.get_numbers("ImagePositionPatient") for frame in frames])
    order = np.argsort(positions @ _compute_normal(plane), kind="stable")
    moves = np.linalg.norm(np.diff(positions[order], axis=0), axis=1) > _POSITION_TOLERANCE_MM
    groups = np.split(order, np.flatnonzero(moves) + 1)
    return [[frames[n] for n in group] for group in groups], positions[[group[0] for group in groups]]


def _sort_by_volume(path: Path, slices: list[list[Frame]]) -> list[list[Frame]]:
    """Frames at one position are volumes only if a tag tells them apart, and every position has them all."""
    largest = max(slices, key=len)
    if all(len(group) == len(largest) for group in slices):
        for keyword in _VOLUME_KEYWORDS:
            keyed = [{frame.get(keyword): frame for frame in group} for group in slices]
            if all(len(frames) == len(largest) and None not in frames for frames in keyed):
                return [[frames[key] for key in sorted(frames)] for frames in keyed]
        named = [_group_by_dimensions(group) for group in slices]
        if all(len(frames) == len(largest) and frames.keys() == named[0].keys() for frames in named):
            return [[frames[key] for key in named[0]] for frames in named]
    names = " and ".join(_format_frame_name(frame) for frame in largest[:2])
    raise InputError(f"{path}: a slice is repeated: {names} lie at the same position")


def _group_by_dimensions(group: list[Frame]) -> dict[tuple, Frame]:
    """One position's frames in the order of acquisition, by the names of their volumes.

    Diffusion and other echo-planar series repeat a volume, or tell volumes apart only in private tags. There
    the order of acquisition completes the name. A copy of a file has the same sort key as its original.
    """
    first = group[0]
    may_repeat = len({frame.order for frame in group}) == len(group) and (
        first.get("DiffusionBValue") is not None
        or "DIFFUSION" in (first.get("ImageType") or "")
        or "EP" in (first.get("ScanningSequence") or "")
    )
    frames = {}
    seen: Counter[tuple] = Counter()
    for frame in sorted(group, key=lambda frame: (frame.order, frame.get("DiffusionBValue") or 0)):
        gradient = (frame.get("DiffusionGradientDirectionSequence") or [frame.dataset])[0]
        direction = np.round(gradient.get("DiffusionGradientOrientation") or [], 3)
        name = (*map(frame.get, _DIMENSION_KEYWORDS), *direction)
        seen[name] += may_repeat
        frames[*name, seen[name]] = frame
    return frames


def _build_volume_grid(
    path: Path, slices: list[list[Frame]], plane: np.ndarray, positions: np.ndarray
) -> Grid:
    first = slices[0][0]
    if len(positions) > 1:
        # Not the normal: with a tilted gantry the slices advance at an angle to it.
        step = (positions[-1] - positions[0]) / (len(positions) - 1)
    else:
        step = _compute_normal(plane) * abs(
            float(first.get("SpacingBetweenSlices") or first.get("SliceThickness") or 1)
        )
    affine = np.eye(4)
    affine[:3] = np.column_stack([*plane, step, positions[0]])

    offsets, length = positions - positions[0], np.linalg.norm(step)
    indices = offsets @ step / length**2
    offsets_from_line = np.linalg.norm(offsets - indices[:, None] * step, axis=1)
    if (
        offsets_from_line.max() > _STEP_TOLERANCE * length
        or abs(step @ _compute_normal(plane)) < _POSITION_TOLERANCE_MM
    ):
        raise InputError(
            f"{path}: its slices are not stacked along one line: "
            f"{_format_frame_name(slices[offsets_from_line.argmax()][0])} is shifted sideways"
        )
    is_even = np.abs(indices - range(len(indices))).max() <= _STEP_TOLERANCE
    return Grid(slices, LPS_TO_RAS @ affine, positions=None if is_even else indices)


def _format_frame_name(frame: Frame) -> str:
    return f"{frame.file.name} frame {frame.index + 1}" if frame.get("NumberOfFrames") else frame.file.name
