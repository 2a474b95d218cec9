"""Separation of the anatomy from the air and padding around it."""

import numpy as np
from scipy import ndimage

from fastdiff.physics.noise.filters import blur_planes, pad_to_cells, pool_cells

_MAX_AIR_AMPLITUDE = 0.3  # of the anatomy's amplitude
_MAX_GHOST_AMPLITUDE = 0.06  # of the anatomy's amplitude; ghosts and scatter are air even above the noise
_MAX_AIR_SNR = 1.6
_NO_AIR_AMPLITUDE = 0.7  # if the lowest amplitudes exceed this fraction of the anatomy's, there is no air


def _compute_cell_moments(plane: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    plane = pad_to_cells(plane.astype(np.float32))
    mean = pool_cells(plane)
    deviation = plane.reshape(len(mean), -1, mean.shape[1], plane.shape[1] // mean.shape[1])
    return mean, pool_cells(np.square(deviation - mean[:, None, :, None]).reshape(plane.shape))


def _compute_upper_class_mean(values: np.ndarray) -> float:
    """The mean of the values above a third of that mean, so the count of low values does not affect it."""
    threshold = 0.25 * np.quantile(values, 0.99)
    for _ in range(3):
        threshold = 0.35 * values[values >= threshold].mean()
    return float(values[values >= threshold].mean())


def _find_air(means: np.ndarray, stds: np.ndarray, varying: np.ndarray) -> np.ndarray:
    """Cells near the lowest level that have no signal above their noise, and reach their slice's edge."""
    air_level = np.quantile(means[varying], 0.02)
    if 0 > air_level > -np.quantile(stds[varying], 0.9):
        air_level = 0  # signed data, such as a difference image, has values on both sides of the air's
    signal = abs(means - air_level)
    amplitude = np.hypot(signal, stds)
    amplitude /= _compute_upper_class_mean(amplitude[varying])
    # At a very low SNR the air's amplitude approaches the anatomy's, and the threshold lies between them.
    lowest = np.quantile(amplitude[varying], 0.1)
    threshold = (
        max(_MAX_AIR_AMPLITUDE, min(2 * lowest, (1 + lowest) / 2)) if lowest < _NO_AIR_AMPLITUDE else 0
    )
    is_empty = (amplitude < threshold) & (signal < _MAX_AIR_SNR * stds)
    is_empty |= (amplitude < _MAX_GHOST_AMPLITUDE) | ~varying
    tissue = ndimage.uniform_filter((~is_empty).astype(np.float32), (1, 3, 3)) > 0.4
    return ~ndimage.binary_fill_holes(tissue, axes=(1, 2))


def find_anatomy(volume: np.ndarray) -> np.ndarray:
    """Mask of the cells of (slices, rows, columns) that are neither air nor constant."""
    means, variances = map(np.stack, zip(*map(_compute_cell_moments, volume), strict=True))
    varying = variances > 0
    if not varying.any():
        return varying
    means, stds = blur_planes(means, 0.6), np.sqrt(blur_planes(variances, 0.6))
    air = _find_air(means, stds, varying)
    if len(volume) == 1:
        # The background of a radiograph or a bright-field micrograph is its brightest part.
        candidates = air, _find_air(-means, stds, varying)
        air = max(candidates, key=lambda mask: mask[0, [0, -1]].sum() + mask[0, :, [0, -1]].sum())
    anatomy = varying & ~air
    return anatomy if anatomy.any() else varying
