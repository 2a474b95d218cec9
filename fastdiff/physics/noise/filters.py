"""In-plane filters and resampling of (..., rows, columns) arrays, shared by the noise estimator."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, ndimage

CELL_SIZE = 4  # pixels on a side of a cell, the resolution of noise-level maps


def blur_planes(planes: np.ndarray, sigma: float) -> np.ndarray:
    return ndimage.gaussian_filter(planes, sigma, axes=(-2, -1), truncate=2.5)


def convolve_planes(planes: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    """Convolution with a square `kernel` of odd size, with mirrored edges."""
    size = len(kernel) - 1
    padded = np.pad(planes, [(0, 0)] * (planes.ndim - 2) + [(size // 2, size // 2)] * 2, "symmetric")
    shape = [fft.next_fast_len(length, True) for length in padded.shape[-2:]]
    result = fft.irfft2(fft.rfft2(padded, shape) * fft.rfft2(kernel, shape), shape)
    return result[..., size : padded.shape[-2], size : padded.shape[-1]]


def find_constant_pixels(planes: np.ndarray) -> np.ndarray:
    """Mask of the pixels in any 3×3 square of one value. Masked and clipped regions contain no noise."""
    is_level = planes[..., 1:] == planes[..., :-1]
    if min(planes.shape[-2:]) > 1 and not (is_level[..., 1:, :] & is_level[..., :-1, :]).any():
        return np.zeros(planes.shape, bool)
    padding = [(0, 0)] * (planes.ndim - 2) + [(1, 1)] * 2
    squares = sliding_window_view(np.pad(planes, padding, "edge"), planes.shape[-2:], (-2, -1))
    centres = np.ones(planes.shape, bool)
    for row, column in np.ndindex(3, 3):
        centres &= squares[..., row, column, :, :] == planes
    padded = np.pad(centres, padding)
    rows = padded[..., :-2, :] | padded[..., 1:-1, :] | padded[..., 2:, :]
    return rows[..., :-2] | rows[..., 1:-1] | rows[..., 2:]


def pad_to_cells(planes: np.ndarray, min_size: int = 0) -> np.ndarray:
    """Mirror the bottom and right edges up to a whole number of cells, and at least `min_size` pixels."""
    padding = [(0, max(-size % CELL_SIZE, min_size - size)) for size in planes.shape[-2:]]
    return np.pad(planes, [(0, 0)] * (planes.ndim - 2) + padding, "symmetric")


def pool_cells(planes: np.ndarray) -> np.ndarray:
    """The mean of each cell. Both in-plane sizes must be multiples of `CELL_SIZE`."""
    rows = reduce(
        np.add, (planes[..., offset::CELL_SIZE, :].astype(np.float32) for offset in range(CELL_SIZE))
    )
    return reduce(np.add, (rows[..., offset::CELL_SIZE] for offset in range(CELL_SIZE))) / CELL_SIZE**2


def pool_mask(mask: np.ndarray) -> np.ndarray:
    """The cells that contain any pixel of `mask`."""
    return np.stack([pool_cells(pad_to_cells(plane)) > 0 for plane in mask])


def expand_cells(cells: np.ndarray) -> np.ndarray:
    return cells.repeat(CELL_SIZE, -2).repeat(CELL_SIZE, -1)


def interpolate_grid(
    values: np.ndarray, knots: Sequence[np.ndarray], positions: Sequence[np.ndarray]
) -> np.ndarray:
    """Separable linear interpolation of `values`, which is constant beyond the outer `knots` of each axis."""
    indices = [np.interp(p, k, np.arange(len(k))) for p, k in zip(positions, knots, strict=True)]
    lowers = [index.astype(np.intp) for index in indices]
    firsts = [int(lower.min()) for lower in lowers]
    values = values[tuple(slice(first, lower.max() + 2) for first, lower in zip(firsts, lowers, strict=True))]
    for axis, (index, lower, first) in enumerate(zip(indices, lowers, firsts, strict=True)):
        fraction = (index - lower).astype(np.float32).reshape(-1, *[1] * (values.ndim - 1 - axis))
        below = values.take(lower - first, axis)
        values = below + fraction * (values.take(lower - first + 1, axis, mode="clip") - below)
    return values
