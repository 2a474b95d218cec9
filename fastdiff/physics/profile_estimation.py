"""Estimating the slice profile from one stack.

The slices are thickened along an in-plane axis with a candidate profile, and sampled at the slice spacing.
With the true profile, that axis is then measured as the slice axis was, so both have equally sharp edges.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from fastdiff.physics.slice_profile import (
    GAUSSIAN_EXPONENT,
    SQUARE_EXPONENT,
    SliceProfile,
    compute_relative_std,
)

_MIN_SAMPLE_COUNT = 6  # along an axis, for its edges to be measured
# Standard deviations are in slice spacings. The last candidates lie past any result, to bracket it.
_CANDIDATE_STDS = np.array([0.06, 0.2, 0.3, 0.42, 0.55, 0.7])
_MAX_SAMPLE_COUNT = 100_000  # voxels of a thickened stack, for each phase of the sampling
_PHASES = (0.0, 0.5)
_MIN_STEP = 0.05  # of the strongest steps; weaker ones have no weight to speak of
_SHARP_EDGE_SCALE = 0.15
# The strongest edges give the more precise variance, but too large a one if the anatomy is smoother across
# the slices than along them. The sharpest edges are less affected by that, so they bound it.
_MAX_EXCESS_VARIANCE = 0.03
_MIN_MASKED_FRACTION, _MIN_INTERIOR_COUNT = 0.1, 5000
# The strength falls linearly as the variance within a mask exceeds that of the whole scan.
_INTERIOR_EXCESS_VARIANCES, _STRENGTHS = (0.04, 0.11), (1.0, 0.3)
_MAX_REFERENCE_VARIANCE = 0.21  # a little above that of the widest profile
_FALLBACK_STD = 0.2  # for a stack too small to measure


def fit_profile(profile: SliceProfile, std: float) -> SliceProfile:
    """The profile with the standard deviation nearest to `std` mm. A known thickness or a box is kept.

    With decreasing `std`, a Gaussian as thick as the spacing becomes nearly square, and then thinner.
    """
    is_box = profile.exponent == math.inf
    is_thickness_known = profile.thickness_source in ("specified", "from the header")
    thickness = profile.thickness if is_thickness_known else profile.spacing
    exponents = np.linspace(SQUARE_EXPONENT, GAUSSIAN_EXPONENT, 61)
    relative_stds = [compute_relative_std(exponent) for exponent in exponents]
    exponent = math.inf if is_box else round(float(np.interp(std / thickness, relative_stds, exponents)), 2)
    if is_thickness_known:
        return profile._replace(exponent=exponent)
    thickness = float(np.clip(std / compute_relative_std(exponent), 0.2 * thickness, thickness))
    return SliceProfile(profile.spacing, thickness, exponent, "estimated")


def _measure_edge_widths(volume: np.ndarray, axis: int, region: np.ndarray | None) -> np.ndarray:
    """Two measures that grow with the width of edges along `axis`: of the strongest, and of the sharpest.

    Both compare a step between two samples with the steps on either side, so they do not depend on contrast.
    """
    steps = np.diff(np.moveaxis(volume, axis, 0), axis=0)
    steps /= abs(steps).max() + 1e-30
    is_edge = abs(steps[1:-1]) > _MIN_STEP
    if region is not None:
        inside = np.moveaxis(region, axis, 0)
        is_edge &= inside[1:-2] & inside[2:-1]
    before, step, after = steps[:-2][is_edge], steps[1:-1][is_edge], steps[2:][is_edge]
    energies = step * step
    strongest = ((before + after) * step * energies).sum() / ((energies * energies).sum() + 1e-30)
    energies *= abs(step) >= np.maximum(abs(before), abs(after))
    sharpness = np.exp((abs(before) + abs(after)) / abs(step) * (-1 / _SHARP_EDGE_SCALE))
    return np.array([strongest, -np.log(((sharpness * energies).sum() + 1e-30) / (energies.sum() + 1e-30))])


def _compare_edge_widths(
    slices: np.ndarray, spacing: float, pixel_size: float, region: np.ndarray | None
) -> np.ndarray:
    """(candidates, measures): the edge widths along the thickened rows, less those across the slices."""
    slice_count, row_count, column_count = slices.shape
    pixel_positions = np.arange(row_count) * pixel_size
    stride = math.ceil(slice_count * pixel_positions[-1] / spacing * column_count / _MAX_SAMPLE_COUNT)
    slices = np.ascontiguousarray(slices[:, :, stride // 2 :: stride], np.float32)
    differences = np.zeros((len(_CANDIDATE_STDS), 2))
    for difference, std in zip(differences, _CANDIDATE_STDS * spacing, strict=True):
        profile = fit_profile(SliceProfile(spacing, spacing, GAUSSIAN_EXPONENT, "assumed"), std)
        profile = profile._replace(thickness=std / compute_relative_std(profile.exponent))  # may overlap
        for phase in _PHASES:
            positions = np.arange(phase * spacing, pixel_positions[-1], spacing)
            thickened = profile.build_matrix(positions, pixel_positions) @ slices
            rows = np.rint(positions / pixel_size).astype(int)
            inside = None if region is None else region[:, rows, stride // 2 :: stride]
            difference += _measure_edge_widths(thickened, 1, inside) - _measure_edge_widths(
                thickened, 0, inside
            )
    return differences


def _estimate_variances(
    slices: np.ndarray, spacing: float, pixel_sizes: Sequence[float], region: np.ndarray | None = None
) -> list[float]:
    """In squared spacings: by the strongest edges in `region`, and by the sharpest. Empty if too small."""
    differences = [
        _compare_edge_widths(
            slices.swapaxes(1, axis), spacing, size, None if region is None else region.swapaxes(1, axis)
        )
        for axis, size in enumerate(pixel_sizes, 1)
        if min(len(slices), slices.shape[axis] * size / spacing) >= _MIN_SAMPLE_COUNT
    ]
    curves = np.mean(differences, 0).T if differences else ()
    return [float(np.interp(0, np.maximum.accumulate(curve), _CANDIDATE_STDS**2)) for curve in curves]


def _estimate_strength(
    slices: np.ndarray, spacing: float, pixel_sizes: Sequence[float], variance: float
) -> float:
    """A scan that was interpolated and then masked is smoother across its slices than the mask's outline is.

    Its slices then hold detail that no other plane has, and the network would invent it there.
    """
    if (slices == slices.min()).mean() < _MIN_MASKED_FRACTION:
        return 1.0
    is_unmasked = slices > slices.min() + 0.01 * np.ptp(slices)
    interior = ndimage.minimum_filter(
        is_unmasked, (3, *(2 * round(spacing / size) + 1 for size in pixel_sizes))
    )
    if interior.sum() < _MIN_INTERIOR_COUNT:
        return 1.0
    excess = _estimate_variances(slices, spacing, pixel_sizes, interior)[0] - variance
    return round(float(np.interp(excess, _INTERIOR_EXCESS_VARIANCES, _STRENGTHS)), 2)


def estimate_profile(slices: np.ndarray, pixel_sizes: Sequence[float], prior: SliceProfile) -> SliceProfile:
    """The profile of (slices, rows, columns), with what is known of it in `prior`. See `fit_profile`."""
    variances = _estimate_variances(slices, prior.spacing, pixel_sizes)
    if not variances or slices.min() == slices.max():
        profile = fit_profile(prior, _FALLBACK_STD * prior.spacing)
        return profile._replace(thickness_source=prior.thickness_source)
    variance = min(variances[0], variances[1] + _MAX_EXCESS_VARIANCE)
    profile = fit_profile(prior, math.sqrt(variance) * prior.spacing)
    if profile.thickness_source != "estimated":
        return profile
    variance = min(variance, _MAX_REFERENCE_VARIANCE)
    return profile._replace(strength=_estimate_strength(slices, prior.spacing, pixel_sizes, variance))
