"""Scores of images. Each takes two arrays of shape (..., H, W), scaled so that their range is [0, 1].

`valid_mask` broadcasts to that shape. Only its true voxels are scored, and only slices that have any.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import fft, ndimage

from fastdiff.errors import InputError

# An error of 1e-5 of the range is less than one step of a 16-bit image.
IDENTICAL_PSNR = 100.0
IDENTICAL_MSE = 10 ** (-IDENTICAL_PSNR / 10)

# The constants of Wang et al. for a range of 1, with scikit-image's default window.
SSIM_WINDOW = 7
SSIM_C1 = 0.01**2
SSIM_C2 = 0.03**2

# Rings of spatial frequency, in cycles a pixel. Below the first, anatomy outweighs texture.
TEXTURE_RINGS = np.linspace(1 / 8, 1 / 2, 13)


def check_same_shape(a: np.ndarray, b: np.ndarray) -> None:
    if a.shape != b.shape:
        raise InputError(f"expected two arrays of one shape, got {a.shape} and {b.shape}")


def to_unit_range(values: np.ndarray, window: tuple[float, float], clip: bool = True) -> np.ndarray:
    """(values − low) / (high − low), clipped to [0, 1] if `clip`, as contiguous float32."""
    low, high = window
    scaled = np.subtract(values, low, dtype=np.float32, order="C")
    scaled /= high - low
    return scaled.clip(0, 1, out=scaled) if clip else scaled


def _iterate_slices(
    a: np.ndarray, b: np.ndarray, valid_mask: np.ndarray | None = None
) -> Iterator[tuple[np.ndarray, np.ndarray, Any]]:
    """One slice at a time, so that the temporaries stay in the cache and a volume is never copied."""
    check_same_shape(a, b)
    if a.ndim < 2 or not a.size:
        raise InputError(f"expected at least one slice, of shape (..., H, W), got {a.shape}")
    for index in np.ndindex(a.shape[:-2]):
        where = True if valid_mask is None else np.broadcast_to(valid_mask, a.shape)[index]
        if np.any(where):
            yield (
                np.ascontiguousarray(a[index], np.float32),
                np.ascontiguousarray(b[index], np.float32),
                where,
            )


def _compute_mean_square(values: np.ndarray) -> float:
    return float(np.square(values).mean(dtype=np.float64))


def compute_slice_errors(a: np.ndarray, b: np.ndarray, valid_mask: np.ndarray | None = None) -> np.ndarray:
    """Each slice's mean squared error."""
    return np.array(
        [
            np.square(x - y).mean(dtype=np.float64, where=where)
            for x, y, where in _iterate_slices(a, b, valid_mask)
        ]
    )


def to_decibels(errors: np.ndarray) -> float:
    """Identical slices (100 dB or more) are excluded, as their infinite PSNR would dominate the mean.

    If every slice is identical, the score is 100.
    """
    errors = errors[~(errors <= IDENTICAL_MSE)]  # keeps NaN, so that a broken image cannot score 100
    return float(-10 * np.log10(errors).mean()) if errors.size else IDENTICAL_PSNR


def psnr(a: np.ndarray, b: np.ndarray, valid_mask: np.ndarray | None = None) -> float:
    """The mean over slices of −10·log10(mean squared error), in dB, background included."""
    return to_decibels(compute_slice_errors(a, b, valid_mask))


def mae(a: np.ndarray, b: np.ndarray, valid_mask: np.ndarray | None = None) -> float:
    """The mean over voxels of the absolute error, in any units."""
    total = sum(
        np.abs(x - y).sum(dtype=np.float64, where=where) for x, y, where in _iterate_slices(a, b, valid_mask)
    )
    return float(
        total / (a.size if valid_mask is None else np.count_nonzero(np.broadcast_to(valid_mask, a.shape)))
    )


def _compute_window_means(image: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """The mean of each window that lies wholly inside. Shifted views are faster than scipy's filter."""
    height, width = image.shape[0] - rows + 1, image.shape[1] - columns + 1
    strips = image[:height].copy()
    for row in range(1, rows):
        strips += image[row : row + height]
    windows = strips[:, :width].copy()
    for column in range(1, columns):
        windows += strips[:, column : column + width]
    return windows / (rows * columns)


def _compute_slice_ssim(a: np.ndarray, b: np.ndarray, where: Any) -> float:
    rows, columns = (min(SSIM_WINDOW, size) for size in a.shape)
    unbiased = rows * columns / max(rows * columns - 1, 1)

    def compute_moments(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        squared_mean = np.square(_compute_window_means(image, rows, columns))
        return squared_mean, unbiased * (
            _compute_window_means(np.square(image), rows, columns) - squared_mean
        )

    # With s = a + b and d = a − b, 2ab = (s² − d²)/2 and a² + b² = (s² + d²)/2, for means and variances
    # alike. That takes four filters instead of five, and keeps a small difference exact in float32.
    mean2_s, variance_s = compute_moments(a + b)
    mean2_d, variance_d = compute_moments(a - b)
    mean2_s += 2 * SSIM_C1
    variance_s += 2 * SSIM_C2
    luminance = (mean2_s - mean2_d) / (mean2_s + mean2_d)
    structure = (variance_s - variance_d) / (variance_s + variance_d)
    similarity = luminance * structure
    if where is not True:  # by each window's centre, unless only the border is valid
        centres = where[rows // 2 :, columns // 2 :][: similarity.shape[0], : similarity.shape[1]]
        where = (
            centres if centres.any() else _compute_window_means(where.astype(np.float32), rows, columns) > 0
        )
    return float(similarity.mean(dtype=np.float64, where=where))


def ssim(a: np.ndarray, b: np.ndarray, valid_mask: np.ndarray | None = None) -> float:
    """The mean over slices of scikit-image's default SSIM. The 7×7 window shrinks to fit a smaller slice."""
    return float(np.mean([_compute_slice_ssim(*parts) for parts in _iterate_slices(a, b, valid_mask)]))


def seam_ratio(result: np.ndarray, truth: np.ndarray) -> float:
    """The error's RMS change from slice to slice, over its RMS change from pixel to pixel within a slice.

    The arrays are (S, ..., H, W). White noise scores 1, and slices that flicker score more.
    """
    check_same_shape(result, truth)
    if result.ndim < 3 or min(len(result), *result.shape[-2:]) < 2:
        raise InputError(f"expected shape (S, ..., H, W) with S, H and W of 2 or more, got {result.shape}")
    error = np.subtract(result, truth, dtype=np.float32)
    across, down, along = (_compute_mean_square(np.diff(error, axis=axis)) for axis in (0, -2, -1))
    return float(np.sqrt((across + IDENTICAL_MSE) / ((down + along) / 2 + IDENTICAL_MSE)))


def texture_distance(result: np.ndarray, truth: np.ndarray) -> float:
    """The RMS difference, in dB, between the radial power spectra from 1/8 to 1/2 cycles a pixel.

    Two realisations of the same noise score 0. Half the noise amplitude, or twice it, scores 6.
    """
    height, width = truth.shape[-2:]
    if min(height, width) < 4:
        raise InputError(f"expected slices of 4×4 or more, got {height}×{width}")
    # The taper keeps the jump between opposite borders from leaking into every frequency.
    taper = np.outer(np.hanning(height), np.hanning(width))
    taper = (taper / np.linalg.norm(taper)).astype(np.float32)
    frequencies = fft.fftfreq(height)[:, None], fft.rfftfreq(width)
    radius = np.hypot(*frequencies)
    # Smooth anatomy has far more power than noise, and would still leak into the rings through the taper's
    # side lobes. So a Laplacian removes it first, and its frequency response is divided out afterwards.
    response = np.maximum(sum(4 * np.sin(np.pi * frequency) ** 2 for frequency in frequencies), 1e-3)

    power = np.zeros((2, *radius.shape))
    for *pair, _ in _iterate_slices(result, truth):
        power += [np.abs(fft.rfft2(ndimage.laplace(image) * taper)) ** 2 for image in pair]
    power /= truth.size // (height * width) * response**2

    counts = np.histogram(radius, TEXTURE_RINGS)[0]
    sums = np.array([np.histogram(radius, TEXTURE_RINGS, weights=spectrum)[0] for spectrum in power])
    decibels = 10 * np.log10(sums[:, counts > 0] / counts[counts > 0] + IDENTICAL_MSE)
    return float(np.sqrt(_compute_mean_square(decibels[0] - decibels[1])))
