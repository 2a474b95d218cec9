"""Reordering voxels, onto another scan's grid and into slices as displayed; resampling uneven slices."""

import math
from dataclasses import dataclass, replace
from itertools import permutations, product
from pathlib import Path
from typing import Literal, get_args

import numpy as np

from fastdiff.errors import InputError
from fastdiff.scans.formats.detection import IMAGE_2D_FORMATS, Format
from fastdiff.scans.scan import Scan, check_size, format_shape, is_padding

Axis = Literal["axial", "coronal", "sagittal"]
MIN_OVERLAP = 0.2  # of the smaller field of view, for two scans to form a case

# The RAS+ directions in which slices, rows and columns advance.
_DISPLAY: dict[Axis, np.ndarray] = {
    "axial": np.array([[0, 0, 1], [0, -1, 0], [-1, 0, 0]]),
    "coronal": np.array([[0, -1, 0], [0, 0, -1], [-1, 0, 0]]),
    "sagittal": np.array([[-1, 0, 0], [0, 0, -1], [0, -1, 0]]),
}
_THICK_RATIO = 1.5
_TOLERANCE_VOXELS = 0.05  # well above the rounding of headers, well below a half-voxel shift
_SEG_TOLERANCE_VOXELS = (
    0.15  # a SEG repeats its source's rounded positions, which the source's affine evens out
)


@dataclass(frozen=True)
class _Order:
    """New axis n is old axis `axes[n]`, reversed if `flips[n]`."""

    axes: tuple[int, ...]
    flips: tuple[bool, ...] = (False, False, False)

    def apply(self, voxels: np.ndarray) -> np.ndarray:
        return np.flip(voxels.transpose(*self.axes, 3, 4), self._get_flipped_axes())

    def invert(self, voxels: np.ndarray) -> np.ndarray:
        return np.flip(voxels, self._get_flipped_axes()).transpose(*np.argsort(self.axes), 3, 4)

    def transform_affine(self, scan: Scan) -> np.ndarray:
        affine = scan.affine[:, [*self.axes, 3]]
        for new in self._get_flipped_axes():
            affine[:, 3] += affine[:, new] * (scan.voxels.shape[self.axes[new]] - 1)
            affine[:, new] *= -1
        return affine

    def reorder_indices(self, scan: Scan) -> list[np.ndarray]:
        """Along each new axis, the indices at which the planes of voxels lie under the new affine."""
        old = _get_plane_indices(scan)
        return [
            len(old[axis]) - 1 - old[axis][::-1] if flip else old[axis]
            for axis, flip in zip(self.axes, self.flips, strict=True)
        ]

    def _get_flipped_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, flip in enumerate(self.flips) if flip)


def _get_plane_indices(scan: Scan) -> list[np.ndarray]:
    return [*(np.arange(length, dtype=np.float64) for length in scan.voxels.shape[:2]), scan.slice_indices]


def _get_directions(affine: np.ndarray) -> np.ndarray:
    """One unit vector a row, for each voxel axis."""
    steps = affine[:3, :3].T
    return steps / np.linalg.norm(steps, axis=1, keepdims=True)


def _find_nearest_order(scan: Scan, targets: np.ndarray) -> _Order:
    directions = _get_directions(scan.affine)
    cosines = targets @ directions.T

    def measure_closeness(axes: tuple[int, ...]) -> tuple[float, list[list[float]]]:
        # At 45° two orders tie. The directions themselves then decide, so that storage order cannot.
        selected = cosines[range(3), axes]
        signed = directions[list(axes)] * np.sign(selected)[:, None]
        return round(float(np.abs(selected).sum()), 4), signed.round(4).tolist()

    axes = max(permutations(range(3)), key=measure_closeness)
    return _Order(axes, tuple(cosines[range(3), axes] < 0))


def _get_plane(scan: Scan, voxel_axis: int) -> Axis:
    right_anterior_superior = _find_nearest_order(scan, np.eye(3)).axes
    planes: tuple[Axis, ...] = ("sagittal", "coronal", "axial")
    return planes[right_anterior_superior.index(voxel_axis)]


def _find_single_slice_axis(scan: Scan) -> int | None:
    return next((axis for axis in (2, 1, 0) if scan.voxels.shape[axis] == 1), None)


def _is_2d_images(scan: Scan) -> bool:
    return len(scan.shape) == 2 or scan.source.format in (*IMAGE_2D_FORMATS, Format.IMAGE_STACK)


def choose_axis(scan: Scan, otherwise: Axis = "axial", ratio: float = _THICK_RATIO) -> Axis:
    """The thickest axis if it is at least 1.5 times the others, else the one nearest to head–foot.

    Uneven slices keep their own plane.
    """
    if _is_2d_images(scan) or not scan.source.has_geometry:
        return "axial"
    if (single := _find_single_slice_axis(scan)) is not None:
        return _get_plane(scan, single)
    if scan.slice_positions is not None:
        return _get_plane(scan, 2)
    _, second, thickest = sorted(scan.spacing)
    if round(thickest / second, 4) >= ratio:
        return _get_plane(scan, scan.spacing.index(thickest))
    return otherwise


def _get_display_order(scan: Scan, axis: Axis) -> _Order:
    if axis not in _DISPLAY:
        raise InputError(f"expected an axis of {', '.join(get_args(Axis))}; got {axis!r}")
    if _is_2d_images(scan):
        return _Order((2, 0, 1))
    single = _find_single_slice_axis(scan)
    if single is not None and not scan.source.has_geometry:
        return _Order((single, *(other for other in range(3) if other != single)))
    plane = axis if single is None else _get_plane(scan, single)
    upright = _find_nearest_order(scan, np.eye(3))
    world_axes = np.abs(_DISPLAY[plane]).argmax(axis=1)
    backwards = _DISPLAY[plane].sum(axis=1) < 0
    flips = np.array(upright.flips)[world_axes] ^ backwards
    return _Order(tuple(upright.axes[world] for world in world_axes), tuple(flips))


def to_stack(scan: Scan, axis: Axis) -> np.ndarray:
    """A view shaped (volumes, slices, channels, rows, columns), the same for every storage order.

    Slices lie as a radiologist views them. The view may have negative strides, which torch does not accept.
    """
    return _get_display_order(scan, axis).apply(scan.voxels).transpose(3, 0, 4, 1, 2)


def get_stack_affine(scan: Scan, axis: Axis) -> np.ndarray:
    """Maps the (slice, row, column) of `to_stack` to RAS+ mm."""
    return _get_display_order(scan, axis).transform_affine(scan)


def get_stack_positions(scan: Scan, axis: Axis) -> np.ndarray:
    """For each slice of `to_stack`, its index under `get_stack_affine`: 0, 1, 2... if even."""
    return _get_display_order(scan, axis).reorder_indices(scan)[0]


def get_stack_spacing(scan: Scan, axis: Axis) -> np.ndarray:
    """The steps between the slices, rows and columns of `to_stack`."""
    return np.linalg.norm(get_stack_affine(scan, axis)[:3, :3], axis=0)


def from_stack(stack: np.ndarray, like: Scan, axis: Axis, *, mask: bool = False) -> Scan:
    """The inverse of `to_stack`. Given 2S − 1 slices for like's S, the new lie halfway between the old."""
    volumes, slices, _, rows, columns = to_stack(like, axis).shape
    if stack.shape not in product([volumes], [slices, 2 * slices - 1], [1, 3], [rows], [columns]):
        raise InputError(
            f"{like.label}: expected a stack of shape ({volumes}, {slices} or {2 * slices - 1}, 1 or 3, "
            f"{rows}, {columns}), got {stack.shape}"
        )
    order = _get_display_order(like, axis)
    affine = like.affine.copy()
    if stack.shape[1] != slices:
        affine[:, order.axes[0]] /= 2
    result = like.with_voxels(order.invert(stack.transpose(1, 3, 4, 0, 2)), affine, axes=len(like.shape))
    result.is_mask = mask
    if like.slice_positions is not None and order.axes[0] == 2 and stack.shape[1] != slices:
        result.slice_positions = 2 * np.interp(
            np.arange(2 * slices - 1) / 2, range(slices), like.slice_positions
        )
    return result


def compute_slice_positions(scan: Scan, axis: Axis, step: float) -> np.ndarray:
    """The indices in `to_stack` of new slices `step` old ones apart. The first stored one is fixed."""
    last = to_stack(scan, axis).shape[1] - 1
    # Headers round the spacing, so a new slice that lies just past the last one is kept, and moved onto it.
    positions = np.minimum(np.arange(math.floor(last / step + 0.02) + 1) * step, last)
    return last - positions[::-1] if _get_display_order(scan, axis).flips[0] else positions


def with_slices(stack: np.ndarray, like: Scan, axis: Axis, step: float) -> Scan:
    """The inverse of `to_stack`, for slices at `compute_slice_positions`."""
    order, affine = _get_display_order(like, axis), like.affine.copy()
    affine[:, order.axes[0]] *= step
    result = like.with_voxels(order.invert(stack.transpose(1, 3, 4, 0, 2)), affine, axes=len(like.shape))
    return replace(result, super_resolved=True)


def resample_to_even_spacing(scan: Scan) -> Scan:
    """Uneven slices interpolated at their finest step, from the first on: linearly, or nearest for a mask."""
    old = scan.slice_positions
    if old is None:
        return scan
    gaps = np.diff(old)
    # The finest step that occurs twice in a row: one narrow gap between two blocks sets no step.
    step = np.maximum(gaps[:-1], gaps[1:]).min() if len(gaps) > 1 else max(gaps, default=1.0)
    count = round((old[-1] - old[0]) / step) + 1
    check_size(Path(scan.label), (*scan.shape[:2], count, *scan.shape[3:]))
    positions = np.interp(old[0] + step * np.arange(count), old, range(len(old))).round(6)

    voxels = scan.voxels[:, :, np.rint(positions).astype(int)]
    if not scan.is_mask:
        voxels = voxels.astype(np.float32, copy=False)
        for n, position in enumerate(positions):
            pair = scan.voxels[:, :, [math.floor(position), math.ceil(position)]].astype(np.float32)
            blend = pair[:, :, 0] + position % 1 * (pair[:, :, 1] - pair[:, :, 0])
            measured = ~is_padding(pair, scan.padding).any(axis=2)
            np.copyto(voxels[:, :, n], blend, where=measured)
    affine = scan.affine.copy()
    affine[:, 3] += old[0] * affine[:, 2]
    affine[:, 2] *= step
    return replace(scan.with_voxels(voxels, affine, axes=len(scan.shape)), slice_positions=None)


def reorient_voxels(scan: Scan, towards: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The voxels and affine of the storage order whose axes point most nearly as those of another affine."""
    order = _find_nearest_order(scan, _get_directions(towards))
    return order.apply(scan.voxels), order.transform_affine(scan)


def align(scan: Scan, like: Scan) -> Scan:
    """`scan` in the voxel order of `like`. They must share a grid: nothing is resampled."""
    is_oriented = scan.source.has_orientation and like.source.has_orientation
    if is_oriented:
        order = _find_nearest_order(scan, _get_directions(like.affine))
        voxels, affine, indices = (
            order.apply(scan.voxels),
            order.transform_affine(scan),
            order.reorder_indices(scan),
        )
        if (
            scan.source.format is Format.DICOM_SEG
            and (full := _restore_empty_frames(voxels, affine, indices, like)) is not None
        ):
            voxels, affine, indices = full, like.affine, _get_plane_indices(like)
    elif Format.NUMPY in (scan.source.format, like.source.format):
        voxels = scan.voxels
    else:
        displayed = _get_display_order(scan, choose_axis(scan)).apply(scan.voxels)
        voxels = _get_display_order(like, choose_axis(like)).invert(displayed)

    if voxels.shape[:4] != like.voxels.shape[:4]:
        raise InputError(
            f"{scan.label}: expected the shape of {like.label}, {format_shape(like.shape)}; "
            f"got {format_shape(scan.shape)}"
        )
    if is_oriented:
        _require_same_position(scan, affine, indices, like)
    aligned = scan.with_voxels(voxels, like.affine, axes=len(like.shape))
    aligned.slice_positions = like.slice_positions
    if scan.palette_indices is not None:
        aligned.palette_indices = align(scan.with_data(scan.palette_indices), like).data
    # The new order is like's, so what decides how it is sliced must be like's too.
    return aligned if is_oriented else replace(aligned, source=like.source)


def _list_edge_indices(indices: list[np.ndarray]) -> np.ndarray:
    """The homogeneous indices, one a column, of the voxels along a grid's twelve edges."""
    ends = [along[[0, -1]] for along in indices]
    edges = [np.meshgrid(*ends[:axis], along, *ends[axis + 1 :], [1.0]) for axis, along in enumerate(indices)]
    return np.hstack([np.reshape(edge, (4, -1)) for edge in edges])


def _measure_voxel_distance(millimetres: np.ndarray, like: Scan) -> float:
    return float(np.abs(np.linalg.solve(like.affine, millimetres)).max())


def _require_same_position(scan: Scan, affine: np.ndarray, indices: list[np.ndarray], like: Scan) -> None:
    offsets = affine @ _list_edge_indices(indices) - like.affine @ _list_edge_indices(
        _get_plane_indices(like)
    )
    if _measure_voxel_distance(offsets, like) > _TOLERANCE_VOXELS:
        raise InputError(
            f"{scan.label}: expected the position and spacing of {like.label}; their voxels lie up to "
            f"{np.linalg.norm(offsets, axis=0).max():.3g} mm apart. Resample one onto the other's grid first"
        )


def _restore_empty_frames(
    voxels: np.ndarray, affine: np.ndarray, indices: list[np.ndarray], like: Scan
) -> np.ndarray | None:
    """A SEG may omit empty frames. Copy it into the grid of `like`, if all its labels fall on that grid."""
    to_like, targets = np.linalg.solve(like.affine, affine), _get_plane_indices(like)
    full = np.zeros(like.voxels.shape[:3] + voxels.shape[3:], voxels.dtype)
    if not voxels.any():
        return full
    kept, positions = [], []
    for axis, (along, target) in enumerate(zip(indices, targets, strict=True)):
        kept.append(np.flatnonzero(voxels.any(axis=tuple({*range(5)} - {axis}))))
        mapped = to_like[axis, axis] * along[kept[-1]] + to_like[axis, 3]
        positions.append(np.rint(np.interp(mapped, target, range(len(target)))).astype(int))
    source_points = affine @ _list_edge_indices([along[n] for along, n in zip(indices, kept, strict=True)])
    target_points = like.affine @ _list_edge_indices(
        [along[n] for along, n in zip(targets, positions, strict=True)]
    )
    # Coarser pixels can fall on like's too, but would cover only some of those within a segment.
    rescaled = np.count_nonzero(np.abs(to_like.diagonal()[:3] - 1) > _TOLERANCE_VOXELS)
    if rescaled > 1 or _measure_voxel_distance(source_points - target_points, like) > _SEG_TOLERANCE_VOXELS:
        return None
    full[np.ix_(*positions)] = voxels[np.ix_(*kept)]
    return full
