"""Scores of masks. Each takes two boolean arrays of one shape, and is finite even when they are empty."""

from collections.abc import Callable, Sequence

import numpy as np

from fastdiff.errors import InputError
from fastdiff.evaluation.metrics import check_same_shape


def dice(a: np.ndarray, b: np.ndarray) -> float:
    """2·|a ∩ b| / (|a| + |b|). Two empty masks score 1, and one empty mask 0."""
    check_same_shape(a, b)
    total = np.count_nonzero(a) + np.count_nonzero(b)
    return float(2 * np.count_nonzero(np.logical_and(a, b)) / total) if total else 1.0


def list_present_labels(a: np.ndarray, b: np.ndarray, background: int = 0) -> list[int]:
    """The labels of two label maps that are scored: a label absent from both would score 1."""
    return sorted({*np.unique(a[a != background]).tolist(), *np.unique(b[b != background]).tolist()})


def compute_mean_dice(a: np.ndarray, b: np.ndarray, background: int = 0) -> float:
    """Of two label maps, over the labels in either. Two empty ones score 1."""
    return float(
        np.mean([dice(a == label, b == label) for label in list_present_labels(a, b, background)] or [1])
    )


def iou(a: np.ndarray, b: np.ndarray) -> float:
    """|a ∩ b| / |a ∪ b|. Two empty masks score 1, and one empty mask 0."""
    overlap = dice(a, b)
    return overlap / (2 - overlap)


def find_bounding_box(mask: np.ndarray) -> tuple[slice, ...]:
    axes = set(range(mask.ndim))
    filled = [np.flatnonzero(mask.any(axis=tuple(axes - {axis}))) for axis in range(mask.ndim)]
    return tuple(slice(indices[0], indices[-1] + 1) for indices in filled)


def extract_surface(mask: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """The voxels of a mask that touch the background, or the array's border, along one of `axes`."""
    # Shifted views erode a large volume many times faster than scipy's binary_erosion.
    interior = mask.copy(order="K")
    for axis in axes:
        source, eroded = np.moveaxis(mask, axis, 0), np.moveaxis(interior, axis, 0)
        eroded[1:] &= source[:-1]
        eroded[:-1] &= source[1:]
        eroded[[0, -1]] = False
    return mask & ~interior


def _compute_distances(
    source: np.ndarray, target: np.ndarray, to_millimetres: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """From each voxel of `source` to the nearest of `target`. A tree's cost follows area, not volume."""
    from scipy.spatial import KDTree

    # The default tree, with small and tight leaves, is eight times slower for a surface deep inside another.
    tree = KDTree(to_millimetres(np.argwhere(target)), leafsize=64, compact_nodes=False, balanced_tree=False)
    distances = tree.query(to_millimetres(np.argwhere(source & ~target)))[0]
    return np.concatenate([np.zeros(np.count_nonzero(source & target)), distances])


def hd95(a: np.ndarray, b: np.ndarray, spacing: Sequence[float] | np.ndarray | None = None) -> float:
    """The 95th percentile of the distances from each surface to the other, pooled, as in MedPy.

    The result is in the units of `spacing` (one value an axis), or in pixels. Two empty masks score 0, and
    one empty mask the diagonal of the image, which is worse than any guess. An axis of length 1 has no
    surface, so a volume of one slice scores as that slice.
    """
    steps = np.ones(a.ndim) if spacing is None else np.asarray(spacing, np.float64)
    if steps.shape != (a.ndim,):
        raise InputError(f"spacing: expected {a.ndim} values, one an axis, got {spacing}")
    return compute_hd95_on_grid(a, b, np.diag(steps))


def compute_hd95_on_grid(
    a: np.ndarray, b: np.ndarray, steps: np.ndarray, slices: np.ndarray | None = None
) -> float:
    """Column n of `steps` is one step along axis n. `slices` has the last axis's positions, in steps.

    The grid may therefore be sheared and uneven, as a head CT's is.
    """
    check_same_shape(a, b)
    a, b = np.asarray(a, bool), np.asarray(b, bool)
    if np.array_equal(a, b):
        return 0.0
    axes = [axis for axis, size in enumerate(a.shape) if size > 1]
    if not (a.any() and b.any()):
        return float(np.linalg.norm((steps * a.shape)[:, axes]))
    box = find_bounding_box(a | b)

    def to_millimetres(indices: np.ndarray) -> np.ndarray:
        points = indices.astype(np.float64)
        if slices is not None:
            points[:, -1] = slices[box[-1]][indices[:, -1]]
        return points @ steps.T

    first, second = extract_surface(a[box], axes), extract_surface(b[box], axes)
    pooled = np.concatenate(
        [_compute_distances(first, second, to_millimetres), _compute_distances(second, first, to_millimetres)]
    )
    return float(np.percentile(pooled, 95))
