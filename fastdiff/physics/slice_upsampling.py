"""Thin slices without a network: edge-preserving estimates, consistency with the measurement, and labels."""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from fastdiff.physics.slice_profile import SliceProfile, build_correction_matrix, build_cubic_matrix

_ITERATION_COUNT = 20
_EDGE_GRADIENT = 0.15  # per slice spacing, of the range of values; total variation is quadratic below it
_PROJECTION_COUNT = 3


def apply_along_slices(matrix: np.ndarray, volume: Tensor) -> Tensor:
    return torch.tensordot(volume.new_tensor(matrix), volume, 1)


def interpolate_slices(slices: Tensor, indices: np.ndarray) -> Tensor:
    """A cubic spline along the first axis, at fractional `indices`."""
    return apply_along_slices(build_cubic_matrix(len(slices), indices), slices)


def subdivide_indices(slice_count: int, factor: int) -> np.ndarray:
    return np.arange((slice_count - 1) * factor + 1) / factor


def combine_cross_sections(across_rows: Tensor, across_columns: Tensor) -> Tensor:
    """The weighted mean of two (..., rows, columns) estimates, each made in planes of one row or one column.

    A plane of one row shows the structure that varies along that row, so it gets more of the weight there.
    """
    height, width = across_rows.shape[-2:]
    vertical = torch.fft.fftfreq(height, device=across_rows.device)[:, None] ** 2
    horizontal = torch.fft.rfftfreq(width, device=across_rows.device) ** 2
    weights = 0.5 + 0.25 * (horizontal - vertical) / (horizontal + vertical + 1e-9)
    spectrum = torch.fft.rfft2(across_rows - across_columns).mul_(weights)
    return torch.fft.irfft2(spectrum, (height, width)).add_(across_columns)


def enforce_consistency(thin: Tensor, slices: Tensor, profile: SliceProfile, indices: np.ndarray) -> Tensor:
    """Change `thin`, which lies at the fractional `indices` of `slices`, so that measuring it gives them.

    If `slices` has no negative value, the result has none, and is 0 between two voxels that are 0.
    """
    measurement = profile.build_matrix(np.arange(len(slices)) * profile.spacing, indices * profile.spacing)
    correction, is_non_negative = build_correction_matrix(measurement), bool(slices.min() >= 0)
    below, above = np.floor(indices).clip(0).astype(int), np.ceil(indices - 1e-4).astype(int)
    is_blank = (slices == 0)[below] & (slices == 0)[above]
    for _ in range(_PROJECTION_COUNT if is_non_negative else 1):
        thin += apply_along_slices(correction, slices - apply_along_slices(measurement, thin))
        if is_non_negative:
            thin.clamp_(min=0).masked_fill_(is_blank, 0)
    return thin


def minimise_total_variation(
    slices: Tensor, profile: SliceProfile, pixel_sizes: np.ndarray, factor: int
) -> Tensor:
    """`factor` thin slices for each of (slices, channels, rows, columns), with sharp and straight edges.

    These are accelerated gradient steps, each followed by a projection onto the measured slices.
    """
    indices = subdivide_indices(len(slices), factor)
    measurement = profile.build_matrix(np.arange(len(slices)) * profile.spacing, indices * profile.spacing)
    correction = build_correction_matrix(measurement)
    sample = slices.flatten()[:: slices.numel() // 2**16 | 1]
    low, high = torch.quantile(sample, sample.new_tensor([0.005, 0.995])).tolist()
    minimum, maximum = slices.min().item(), slices.max().item()
    threshold = _EDGE_GRADIENT * ((high - low) or (maximum - minimum) or 1)
    # For each axis, the number of voxels per slice spacing.
    densities = dict(zip((0, 2, 3), (factor, *(profile.spacing / pixel_sizes).tolist()), strict=True))
    step = 0.28 / sum(density**2 for density in densities.values())  # about the limit of stability

    def apply_constraints(volume: Tensor) -> Tensor:
        volume += apply_along_slices(correction, slices - apply_along_slices(measurement, volume))
        return volume.clamp_(min=minimum)

    current = previous = apply_constraints(interpolate_slices(slices, indices))
    for iteration in range(_ITERATION_COUNT):
        volume = current.lerp(previous, -iteration / (iteration + 3))
        differences, weights = {axis: volume.diff(dim=axis) for axis in densities}, torch.ones_like(volume)
        for axis, difference in differences.items():
            scaled = difference * (densities[axis] / threshold)
            weights.narrow(axis, 0, difference.shape[axis]).addcmul_(scaled, scaled)
        weights.rsqrt_()
        for axis, difference in differences.items():
            length, rate = difference.shape[axis], step * densities[axis] ** 2
            difference *= weights.narrow(axis, 0, length)
            volume.narrow(axis, 0, length).add_(difference, alpha=rate)
            volume.narrow(axis, 1, length).sub_(difference, alpha=rate)
        current, previous = apply_constraints(volume), current
    return current


def interpolate_labels(labels: np.ndarray, indices: np.ndarray, spacings: np.ndarray) -> np.ndarray:
    """(slices, rows, columns) at fractional slice `indices`. `spacings` holds the three voxel sizes.

    Each label's signed in-plane distance is interpolated, and the largest wins.
    """
    values, compact = np.unique(labels, return_inverse=True)
    result = labels[np.rint(indices).astype(int)]
    best = np.full(result.shape, -np.inf, np.float32)
    margins = np.ceil(spacings[0] / spacings).astype(int) + 1
    for index, bounds in enumerate(ndimage.find_objects(compact + 1)):
        box = tuple(slice(max(b.start - m, 0), b.stop + m) for b, m in zip(bounds, margins, strict=True))
        distances = np.stack([_compute_signed_distance(mask, spacings) for mask in compact[box] == index])
        start, stop = np.searchsorted(
            indices, [box[0].start - 1e-6, box[0].start + len(distances) - 1 + 1e-6]
        )
        matrix = build_cubic_matrix(len(distances), indices[start:stop] - box[0].start)
        scores, region = np.tensordot(matrix, distances, 1), (slice(start, stop), *box[1:])
        result[region][scores > best[region]] = values[index]
        np.maximum(best[region], scores, out=best[region])
    return result


def _compute_signed_distance(mask: np.ndarray, spacings: np.ndarray) -> np.ndarray:
    """In slice spacings, and saturating, so that a label's end is not placed by its size alone."""
    if mask.all() or not mask.any():
        return np.where(mask, 1, -1).astype(np.float32)
    inside, outside = (ndimage.distance_transform_edt(side, spacings[1:]) for side in (mask, ~mask))
    half_pixel = spacings[1:].min() / 2
    return np.tanh(np.where(mask, inside - half_pixel, half_pixel - outside) / spacings[0]).astype(np.float32)
