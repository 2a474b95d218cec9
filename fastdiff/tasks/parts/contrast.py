"""The brightness and contrast of a scan in arbitrary units, relative to the training scans.

A scan is scaled until its histogram overlaps theirs most. Unlike a percentile, that scale follows the peaks
of the common tissues, whatever their proportions, and ignores the brightest voxels.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from fastdiff.config.layout import ContrastReference
from fastdiff.config.tasks import Window
from fastdiff.scans.foreground import find_foreground

_BIN_WIDTH, _BIN_COUNT = 0.04, 151  # of the natural logarithm of a value, centred on the median
_SLICE_COUNT = 12
_MIN_VOXEL_COUNT, _MIN_INTERIOR_COUNT = 100, 5000
_FIT_ITERATIONS = 3


class Contrast(NamedTuple):
    median: float  # of the foreground
    histogram: np.ndarray
    polarity: float | None  # from −1 to 1: negative where thin structures are dark, as sulci are in a T1


def _measure_polarity(planes: np.ndarray, foreground: np.ndarray) -> float | None:
    """The quantile skewness of the band-passed slices, away from the foreground's edges."""
    interior = ndimage.minimum_filter(foreground, (1, 21, 21))
    if np.count_nonzero(interior) < _MIN_INTERIOR_COUNT:
        return None
    fine, wide = (ndimage.uniform_filter(planes, (1, side, side)) for side in (3, 11))
    low, median, high = np.percentile((fine - wide)[interior], [5, 50, 95]).tolist()
    return (high + low - 2 * median) / (high - low) if high > low else None


def measure_contrast(volume: np.ndarray, has_polarity: bool = True) -> Contrast | None:
    """Of (S, C, H, W). None if it has almost no positive foreground."""
    filled = np.flatnonzero(volume[:, 0, ::4, ::4].max((1, 2)) > 0)
    if not len(filled):
        return None
    indices = np.unique(filled[np.linspace(0, len(filled) - 1, _SLICE_COUNT).round().astype(int)])
    planes = volume[indices].mean(1, dtype=np.float32)
    foreground = find_foreground(planes) & (planes > 0)
    if len(values := planes[foreground]) < _MIN_VOXEL_COUNT:
        return None
    median, limit = float(np.median(values)), _BIN_WIDTH * _BIN_COUNT / 2
    counts = np.histogram(np.log(values / median), _BIN_COUNT, (-limit, limit))[0]
    histogram = ndimage.gaussian_filter1d(counts / counts.sum(), 1)
    return Contrast(median, histogram, _measure_polarity(planes, foreground) if has_polarity else None)


def match_histogram(histogram: np.ndarray, reference: ArrayLike) -> tuple[float, float]:
    """The shift in bins of `histogram` from `reference`, and 1 less their Bhattacharyya coefficient there."""
    overlaps = np.correlate(np.sqrt(histogram), np.sqrt(reference), "same")
    index = int(overlaps[1:-1].argmax()) + 1
    left, peak, right = overlaps[index - 1 : index + 2].tolist()
    vertex = (right - left) / (2 * max(2 * peak - left - right, 1e-9))  # of a parabola
    return index + vertex - len(histogram) // 2, 1 - peak


def _compute_scale(contrast: Contrast, reference: ArrayLike) -> float:
    return contrast.median * math.exp(_BIN_WIDTH * match_histogram(contrast.histogram, reference)[0])


def compute_matched_window(contrast: Contrast, reference: ContrastReference) -> Window:
    return 0.0, reference.window_top * _compute_scale(contrast, reference.histogram)


def fit_reference(contrasts: Sequence[Contrast], window_tops: Sequence[float]) -> ContrastReference:
    """The median scan keeps its value in `window_tops` as the top of its window."""
    # The fit starts from one typical scan, as the mean has false peaks if the medians are of other tissues.
    mean = np.mean([x.histogram for x in contrasts], 0)
    histogram = min((x.histogram for x in contrasts), key=lambda x: match_histogram(x, mean)[1])
    for _ in range(_FIT_ITERATIONS):
        shifts = [match_histogram(x.histogram, histogram)[0] for x in contrasts]
        aligned = [ndimage.shift(x.histogram, -n, order=1) for x, n in zip(contrasts, shifts, strict=True)]
        histogram = np.mean(aligned, 0).round(5)
    polarities = [x.polarity for x in contrasts if x.polarity is not None]
    tops = [top / _compute_scale(x, histogram) for x, top in zip(contrasts, window_tops, strict=True)]
    return ContrastReference(
        histogram=histogram.tolist(),
        window_top=float(np.median(tops)),
        max_distance=max(match_histogram(x.histogram, histogram)[1] for x in contrasts),
        polarities=(min(polarities), max(polarities)) if polarities else None,
    )
