"""The local variance of noise, from the flat pixels near each position."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from fastdiff.physics.noise.filters import blur_planes, expand_cells, pool_cells
from fastdiff.physics.noise.sampling import Sample

_FLAT_FRACTION = 0.08  # of the pixels, which have nearly full weight
_SMOOTHING_CELLS, _SMOOTHING_SLICES = 2.0, 3.0
_FLAT_SPREADS = 3.0, 1.35  # without and with strong edges; chance alone spreads noise's structure by about 2
_MIN_WEIGHT = 0.003  # with less weight than this nearby, the variance comes from further away


class VarianceFit(NamedTuple):
    variances: np.ndarray  # of each cell, extrapolated beyond the mask
    weights: np.ndarray  # of each pixel: 1 where flat, 0 at edges and outside the mask


def get_smoothing_sigmas(slice_stride: float) -> np.ndarray:
    return np.array([_SMOOTHING_SLICES / slice_stride, _SMOOTHING_CELLS, _SMOOTHING_CELLS])


def _blur_cells(cells: np.ndarray, sigmas: np.ndarray) -> np.ndarray:
    """A Gaussian filter as matrix products, whose cost does not grow with `sigmas`."""
    across_slices, down, across = map(_build_gaussian_matrix, cells.shape, sigmas.tolist())
    return np.tensordot(across_slices, down @ cells.astype(np.float32) @ across.T, 1)


@lru_cache(64)
def _build_gaussian_matrix(size: int, sigma: float) -> np.ndarray:
    return ndimage.gaussian_filter1d(np.eye(size, dtype=np.float32), sigma, axis=0)


def compute_local_mean(values: np.ndarray, weights: np.ndarray, sigmas: np.ndarray) -> np.ndarray:
    """A weighted Gaussian mean, whose support widens where there is little weight."""
    mean = np.float32(np.average(values, weights=weights))
    for scale in (3, 1):
        sums, counts = (_blur_cells(x, scale * sigmas) for x in (values * weights, weights))
        mean = (sums + _MIN_WEIGHT * mean) / (counts + _MIN_WEIGHT)
    return np.asarray(mean)


def compute_flatness_weights(
    structure: np.ndarray, mask: np.ndarray, spread: float = 1.0, max_threshold: float = np.inf
) -> np.ndarray:
    """Weights near 1 for the pixels of `mask` with the least `structure`.

    So are those with up to `spread` times as much, as long as that stays under `max_threshold`.
    """
    flat_structure = np.quantile(structure[mask], _FLAT_FRACTION)
    threshold = max(np.clip(max_threshold, flat_structure, spread * flat_structure), 1e-12)
    return mask / (1 + np.square(np.square((structure / np.float32(threshold)).clip(max=1e3))))


def fit_variance(
    squares: np.ndarray, structure: np.ndarray, mask: np.ndarray, sample: Sample, max_threshold: float
) -> VarianceFit:
    """The local mean of `squares` over the pixels of `mask` that have little `structure` relative to it."""
    sigmas = get_smoothing_sigmas(sample.slice_stride)
    spread = np.interp(sample.edge_strength, (0, 1), _FLAT_SPREADS)
    power, coverage = pool_cells(squares * mask), pool_cells(mask)
    epsilon = 1e-6 * float(power.sum() / coverage.sum()) + 1e-20
    local = blur_planes(power, 0.7) / (blur_planes(coverage, 0.7) + 1e-9) + epsilon
    # Anatomy only adds power, so the initial estimate is a harmonic mean, which favours the quietest cells.
    variances = 1 / compute_local_mean(1 / local, coverage, sigmas)
    ceiling = 1.7 / compute_local_mean(1 / local, coverage, 3 * sigmas)
    for _ in range(3):
        # Without the limit, a region of nothing but edges would pass for one of strong noise.
        limited = np.minimum(variances, 2 * np.median(variances[coverage > 0]))
        weights = compute_flatness_weights(structure / expand_cells(limited), mask, spread, max_threshold)
        counts, clipped = pool_cells(weights) + 1e-12, np.minimum(squares, 12 * expand_cells(variances))
        variances = compute_local_mean(pool_cells(weights * clipped) / counts, counts, sigmas) + epsilon
        variances = np.minimum(variances, ceiling)
    return VarianceFit(np.minimum(variances, 1.3 * compute_local_mean(local, coverage, sigmas / 2)), weights)


def compute_independence(squares: np.ndarray, structure: np.ndarray) -> float:
    """The mean of `squares` in the flattest pixels over that in those with a little more `structure`.

    It is 1 for noise, and less for fine anatomy, which accompanies coarser anatomy.
    """
    flattest, low, high = np.quantile(structure, [0.05, 0.15, 0.3], method="nearest")
    power = squares[(low <= structure) & (structure <= high)].mean()
    return float(squares[structure <= flattest].mean() / (power + 1e-20))
