"""Distinguishing a binary mask that a resize or JPEG has made grey from a map of many labels.

A label fills regions, and its number says nothing of where it lies. A grey from smoothing is found only on
the slope of an edge, and is the darker the more background it touches.
"""

from typing import Literal

import numpy as np

from fastdiff.errors import InputError

_WHITE = 255
_MIN_FOREGROUND = 32  # below this, rounding leaves too few greys to tell them from labels
_MIN_VALUES = 4  # the best JPEG gives 0, 1, 254 and 255
_MAX_SAMPLES = 200_000
_FLAT_ERROR = 0.04  # of the foreground's value: in a JPEG, whole blocks may be off by so much
_EDGE_DISTANCES = (1, 2, 4, 8)  # in voxels
# Resized masks of blobs and vessels give −0.5 to −0.9, and labels in an arbitrary order about 0.
_MAX_CORRELATION_WITH_BACKGROUND = -0.3


class _Sample:
    """Some nonzero voxels, and how the voxels of each value (a level) lie among their neighbours."""

    def __init__(self, data: np.ndarray) -> None:
        order: Literal["C", "F"] = "F" if data.flags.f_contiguous else "C"
        step = np.count_nonzero(data) // _MAX_SAMPLES | 1
        self.data = data
        self.indices = np.unravel_index(np.flatnonzero(data.ravel(order)[::step]) * step, data.shape, order)
        self.values = values = data[self.indices].astype(np.float32)
        before, after = neighbours = self.get_neighbours(1)
        self.touched_background = (neighbours <= _FLAT_ERROR * values.max(initial=0)).sum((0, 1))
        self.on_slope = (((before - values) * (after - values) < 0) & (abs(after - before) > 2)).any(0)
        is_thin = ((before != values) & (after != values)).any(0)
        is_flat = ((before == values) & (after == values)).sum(0) >= 2

        self.levels, self.level_of, counts = np.unique(values, return_inverse=True, return_counts=True)
        thin, flat, slope = (
            np.bincount(self.level_of, t) / counts for t in (is_thin, is_flat, self.on_slope)
        )
        # A label that is one slice thick is thin too, but flat in its slice and seldom on a slope.
        self.is_grey = ((thin >= 0.5) & (flat < 0.25)) | (slope >= 0.6)
        self.regions = self.levels[(thin < 0.25) & (flat * counts >= max(9, 0.002 * len(values)))]

    def get_neighbours(self, distance: int) -> np.ndarray:
        """(before and after, axes of space, voxels)."""
        axes = [axis for axis, length in enumerate(self.data.shape[:3]) if length > 1]
        result = np.empty((2, len(axes), len(self.values)), np.float32)
        for side, step in enumerate((-distance, distance)):
            for row, axis in enumerate(axes):
                moved = (self.indices[axis] + step).clip(0, self.data.shape[axis] - 1)
                result[side, row] = self.data[(*self.indices[:axis], moved, *self.indices[axis + 1 :])]
        return result


def find_smoothed_foreground(data: np.ndarray, distinct: np.ndarray, is_jpeg: bool, label: str) -> int | None:
    """The foreground's value if this was a binary mask, or None if its values are labels.

    Raises `InputError` if it is neither: several labels that were smoothed, or an image.
    """
    top = float(distinct[-1])
    if np.count_nonzero(distinct) <= 1 and (top == 0 or top >= _MIN_FOREGROUND or not is_jpeg):
        return None
    if not is_jpeg and (len(distinct) < _MIN_VALUES or top < _MIN_FOREGROUND):
        return None
    sample = _Sample(data)
    has_plateau = bool(sample.regions.size) and sample.regions[-1] >= 0.7 * top  # sharp filters overshoot it
    foreground = float(sample.regions[-1]) if has_plateau else _WHITE
    if top <= _WHITE and foreground >= (1 - _FLAT_ERROR) * _WHITE:
        foreground = _WHITE
    middle = (0.15 * foreground < sample.levels) & (sample.levels < 0.85 * foreground)
    is_jpeg = is_jpeg or _has_jpeg_ringing(sample)
    if not (is_jpeg or _is_smoothed(sample, middle)):
        return None

    others = sample.regions[sample.regions < (1 - _FLAT_ERROR) * foreground]
    if top < _MIN_FOREGROUND or (others > is_jpeg * _FLAT_ERROR * foreground).any():
        raise InputError(
            f"{label}: expected a mask, but a resize or JPEG has blurred its labels into {len(distinct):,} "
            "values. Resize masks to the nearest neighbour, and save them as PNG"
        )
    between = middle[sample.level_of]
    is_wide_blur = has_plateau and between.any() and sample.on_slope[between].mean() >= 0.9
    if (has_plateau or _WHITE / 2 < top <= _WHITE) and (
        is_wide_blur or _is_near_background(sample, between, top)
    ):
        return round(foreground)
    raise InputError(f"{label}: expected a mask, got {len(distinct):,} shades of grey. Is it an image?")


def _has_jpeg_ringing(sample: _Sample) -> bool:
    """Whether white has specks in it and edges are still steps, as in a JPEG that was saved again as PNG."""
    if np.mean(abs(sample.values / _WHITE - 0.5) < 0.1) > 0.001:
        return False
    specks = (sample.levels > _WHITE / 2) & (sample.levels != _WHITE)
    if sample.levels[-1] != _WHITE or not specks.any() or sample.is_grey[specks].mean() < 0.6:
        return False
    is_speck = specks[sample.level_of]
    if specks.sum() < 4 and is_speck.sum() > 0.25 * np.count_nonzero(sample.values == _WHITE):
        return False  # a thin label or two
    return bool(
        (sample.get_neighbours(1)[..., is_speck] > _WHITE / 2).mean() > 0.5
    ) and _is_darker_near_background(sample)


def _is_smoothed(sample: _Sample, middle: np.ndarray) -> bool:
    is_grey = sample.is_grey
    if is_grey.sum() < 0.6 * (len(is_grey) - 1) or ((is_grey & middle).sum() < 3 and is_grey.sum() < 8):
        return False
    on_slope = sample.on_slope[is_grey[sample.level_of]].mean()
    if sample.regions.size and on_slope >= 0.85:
        return True
    has_background = np.mean(sample.data <= _FLAT_ERROR * sample.levels[-1]) >= 0.1
    return bool(has_background and on_slope >= 0.15 and _is_darker_near_background(sample))


def _is_darker_near_background(sample: _Sample) -> bool:
    if not (np.ptp(sample.touched_background) and np.ptp(sample.values)):
        return False
    return bool(
        np.corrcoef(sample.values, sample.touched_background)[0, 1] < _MAX_CORRELATION_WITH_BACKGROUND
    )


def _is_near_background(sample: _Sample, selected: np.ndarray, top: float) -> bool:
    """Whether the selected voxels lie beside the background, as those of an image do not."""
    near = np.zeros(len(selected), bool)
    for distance in _EDGE_DISTANCES:
        near |= (sample.get_neighbours(distance) <= _FLAT_ERROR * top).any((0, 1))
    return not selected.any() or bool(near[selected].mean() >= 0.9)
