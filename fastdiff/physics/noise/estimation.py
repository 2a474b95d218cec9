"""Estimation of a volume's noise from the volume alone."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import fft, ndimage

from fastdiff.physics import rician
from fastdiff.physics.noise import spectrum
from fastdiff.physics.noise.anatomy import find_anatomy
from fastdiff.physics.noise.distribution import Distribution, SignalLaw, choose_distribution
from fastdiff.physics.noise.filters import (
    CELL_SIZE,
    blur_planes,
    convolve_planes,
    expand_cells,
    find_constant_pixels,
    interpolate_grid,
    pool_cells,
)
from fastdiff.physics.noise.level import (
    compute_flatness_weights,
    compute_independence,
    compute_local_mean,
    fit_variance,
    get_smoothing_sigmas,
)
from fastdiff.physics.noise.model import Indices, NoiseModel
from fastdiff.physics.noise.sampling import HIGH_PASS_SIGMA, Sample, compute_structure, sample_volume
from fastdiff.physics.noise.spectrum import RADIUS, TILE_STEP, average_spectrum

MIN_PIXEL_COUNT = 32  # from which noise is measured
_MAX_RUN_LENGTH = 8  # slices over which the through-plane spectrum is measured
_FLAT_STRUCTURE = 2.0  # pixels with up to this multiple of the structure of pure noise are flat
# In a single slice, the flattest pixels are also those where the coarse noise happens to be weak. This is the
# fraction of white noise's power that they retain.
_SINGLE_SLICE_RESPONSE = np.interp(RADIUS, np.arange(7) / 16, (0.05, 0.15, 0.3, 0.52, 0.79, 0.95, 1))
_HIGH_PASS_RESPONSE = (1 - np.exp(-2 * (np.pi * HIGH_PASS_SIGMA * RADIUS) ** 2)) ** 2 + 1e-3
# Values of `compute_independence`. Over this range, a spectrum's slope goes from anatomy to noise.
_SLOPE_INDEPENDENCE = 0.55, 0.78
# Below this, the finest detail is mostly anatomy, as in large voxels at a high SNR, and the level is reduced.
_MIN_INDEPENDENCE = 0.75
# Further below, anatomy dominates and its fraction cannot be measured. Too high a level then does harm, while
# the true one would gain little, so over this range the variance falls to a tenth.
_ANATOMY_INDEPENDENCE, _MIN_VARIANCE_FRACTION = (0.55, 0.7), 0.1


class _InPlaneFit(NamedTuple):
    variances: np.ndarray  # of the sample's detail, for each pixel
    noise_spectrum: np.ndarray  # of the sample's detail, on average
    passband: np.ndarray  # the amplitude response of a filter that passes noise and rejects anatomy
    spectra: np.ndarray  # of unit variance, for each tile
    noise_fractions: np.ndarray  # of each tile's variance
    decay_weight: float
    flatness: (
        float  # 1 if the flattest pixels have no more structure than noise does, 0 if they have far more
    )


def _fit_in_plane_spectra(sample: Sample, mask: np.ndarray, gain: np.ndarray, is_planar: bool) -> _InPlaneFit:
    squares, threshold = sample.detail**2, _FLAT_STRUCTURE * sample.noise_structure or np.inf
    fit = fit_variance(squares / gain, sample.structure / gain, mask, sample, threshold)
    variances = expand_cells(fit.variances) * gain
    # Isolated strong edges would dominate the periodograms even with a small weight.
    scale = np.sqrt(
        fit.weights ** (1 if is_planar else 1 + 3 * sample.edge_strength)
        / np.maximum(variances, blur_planes(squares, 1.5) / 3)
    )
    tile_spectra = spectrum.compute_tile_spectra(sample.detail * scale)
    measured = tile_spectra.mean((0, 1), float) + 1e-20
    measured /= average_spectrum(measured)

    structure = (sample.structure / variances)[mask]
    fine_squares = (sample.detail - blur_planes(sample.detail, 0.8)) ** 2 / variances
    independence = compute_independence(np.minimum(fine_squares[mask], 12), structure)
    flat_structure, typical_structure = np.quantile(structure, [0.15, 0.4]) / (sample.noise_structure + 1e-20)
    flatness = float(np.interp(flat_structure, (1.4, 2.2), (1, 0)))
    decay_weight = float(np.interp(max(independence, flatness), _SLOPE_INDEPENDENCE, (0, 1)))
    # Where typical pixels have no more structure than noise does, the whole spectrum is noise.
    noise_weight = np.interp(typical_structure, (1.25, 1.75), (1, 0))

    total = measured / _SINGLE_SLICE_RESPONSE if is_planar else measured
    noise = spectrum.separate_noise_spectrum(
        total, 0.15 if is_planar else 0.09, decay_weight, 1 - noise_weight
    )
    if not is_planar:
        noise = np.minimum(noise, total / _HIGH_PASS_RESPONSE)  # a CT's noise has little power near f = 0
    passband = np.minimum(noise / total, 1) ** 2 * ((0.2 if is_planar else 0.09) <= RADIUS)
    spectra, fractions = spectrum.compute_directional_spectra(
        tile_spectra, measured, noise, prior_weight=0.2 if is_planar else 0.02
    )
    return _InPlaneFit(variances, noise, passband, spectra, fractions, decay_weight, flatness)


def _fit_slice_correlations(
    volume: np.ndarray, sample: Sample, mask: np.ndarray, fit: _InPlaneFit
) -> tuple[np.ndarray, float]:
    """The noise's correlations across slices, and the relative variance of its second difference."""
    length, lag = min(_MAX_RUN_LENGTH, len(volume)), sample.lag
    kernel, _ = spectrum.design_filter(fit.passband * np.minimum(RADIUS / 0.25, 1))
    power, difference_power = np.zeros(length), 0.0
    positions = range(len(sample.slices) // 2 % 3, len(sample.slices), 3)
    starts = {int(np.clip(sample.slices[k] - length // 2, 0, len(volume) - length)): k for k in positions}
    for start, position in starts.items() if length >= 4 else ():
        run = sample.read_slices(volume, start + np.arange(length))
        if (flags := mask[position] & ~find_constant_pixels(run).any(0)).any():
            variances, fine = fit.variances[position], convolve_planes(run, kernel)
            weights = (
                compute_flatness_weights(compute_structure(run, 0.7).mean(0) / variances, flags) / variances
            )
            power += (fft.dct(fine, axis=0, norm="ortho") ** 2 * weights).sum((1, 2))
            differences = fine[2 * lag :] - 2 * fine[lag:-lag] + fine[: -2 * lag]
            difference_power += float(((differences**2).mean(0) * weights).sum()) / 6
    if not difference_power or not power.all():
        return np.array([1.0, 0.0]), 1.0
    correlations, variance = spectrum.compute_slice_correlations(power, fit.decay_weight)
    return correlations, difference_power / variance


def _fit_noise_variances(
    sample: Sample, fit: _InPlaneFit, gain: np.ndarray, slice_gain: float, is_rician: bool, measure_air: bool
) -> np.ndarray:
    """The variance in each cell of the sample. Air is fitted apart from the anatomy."""
    kernel, response = spectrum.design_filter(fit.passband)
    filter_gain = (
        average_spectrum(fit.noise_spectrum * response) / average_spectrum(fit.noise_spectrum)
    ).item()
    squares = convolve_planes(sample.detail, kernel) ** 2 / np.float32(filter_gain * slice_gain)
    threshold = _FLAT_STRUCTURE * sample.noise_structure * slice_gain or np.inf
    means = blur_planes(sample.values, 1.5)

    def fit_region(mask: np.ndarray) -> np.ndarray:
        def fit_cells(divisor: np.ndarray) -> np.ndarray:
            structure = sample.structure / divisor
            return fit_variance(squares / divisor, structure, mask, sample, threshold).variances

        variances = fit_cells(gain)
        if not is_rician:
            return variances
        sigma = rician.compute_sigma(blur_planes(means, 2.5), expand_cells(np.sqrt(variances)))
        return fit_cells(rician.compute_std(means / sigma) ** 2)

    mask, air = sample.anatomy, sample.valid & ~sample.anatomy
    normalised = np.minimum(squares * slice_gain / fit.variances, 12)[mask]
    independence = compute_independence(normalised, (sample.structure / fit.variances)[mask])
    independence = max(independence, fit.flatness)
    limit = float(np.interp(independence, _ANATOMY_INDEPENDENCE, (_MIN_VARIANCE_FRACTION, 1)))
    variances = fit_region(mask) * min(limit, (independence / _MIN_INDEPENDENCE) ** 2.5)
    cells = [(np.arange(count) + 0.5) * CELL_SIZE / TILE_STEP for count in variances.shape[1:]]
    tiles = [np.arange(count) for count in fit.noise_fractions.shape]
    variances = variances * interpolate_grid(fit.noise_fractions, tiles, cells) ** 1.5
    if not measure_air or air.mean() < 0.01:
        return variances
    # The anatomy's outline moves between sampled slices, and must not fall into the air's level.
    near_anatomy = ndimage.maximum_filter1d(
        pool_cells(mask) > 0, 3 if sample.slice_stride > 1.5 else 1, axis=0
    )
    air_variances = fit_region(air)
    if is_rician:  # the mean of pure magnitude noise gives its level more precisely than its variance does
        coverage, sigmas = pool_cells(air), get_smoothing_sigmas(sample.slice_stride)
        mean = compute_local_mean(pool_cells(sample.values), coverage**8 + 1e-9, sigmas)
        air_variances = ((mean / rician.BACKGROUND_MEAN) ** 2).clip(air_variances / 1.5, 1.5 * air_variances)
    # Dark tissue can pass for Rician air, and too high a level would subtract its signal as bias.
    return np.where(near_anatomy, variances, np.minimum(air_variances, (1 if is_rician else 4) * variances))


def _get_centres(pixels: np.ndarray, offset: float, step: int, count: int) -> np.ndarray:
    """The coordinates in the volume of `count` evenly spaced positions along a sample's `pixels`."""
    unmirrored = pixels[0] + np.r_[0, np.maximum(np.diff(pixels), 1).cumsum()]
    return np.interp(offset + step * np.arange(count), np.arange(len(pixels)), unmirrored)


def estimate_noise(
    volume: np.ndarray,
    *,
    distribution: Distribution | None = None,
    modality: str | None = None,
    region: np.ndarray | None = None,
    sigma: float | np.ndarray | None = None,
) -> NoiseModel | None:
    """The noise of (slices, rows, columns), or None if it has none.

    Args:
        distribution: by default it follows from `modality`, a DICOM code, and the data.
        region: a mask of the cells in which to measure; by default, the anatomy and the air, separately.
        sigma: a known level, or one for each voxel. The correlations are still measured.
    """
    anatomy = find_anatomy(volume) if region is None else region
    if not anatomy.any():
        return None
    sample = sample_volume(volume, anatomy)
    detail = abs(sample.detail[sample.anatomy])
    if detail.size < MIN_PIXEL_COUNT or np.quantile(detail, 0.9) <= 1e-6 * abs(sample.values).max():
        return None
    unit = np.float32(1 / sample.scale)
    chosen, law = choose_distribution(sample, distribution, modality)
    gain, mask = law.compute_variance_gain(sample.signal), sample.anatomy
    if chosen == "rician":  # magnitude noise near 0 has a different spectrum
        mask = mask & (sample.signal >= 0.4 * np.median(sample.signal[mask]))
    fit = _fit_in_plane_spectra(sample, mask, gain, is_planar=len(volume) == 1)
    correlations, slice_gain = _fit_slice_correlations(volume, sample, mask, fit)

    if sigma is None:
        variances = _fit_noise_variances(sample, fit, gain, slice_gain, chosen == "rician", region is None)
        levels = unit * np.sqrt(variances + 1e-14).astype(np.float32)
        in_plane = zip((sample.rows, sample.columns), levels.shape[1:], strict=True)
        knots = Indices(sample.slices, *(_get_centres(x, 1.5, CELL_SIZE, count) for x, count in in_plane))
    else:
        levels = np.maximum(np.array(sigma, np.float32, ndmin=3), 1e-6 * unit)
        knots = Indices.from_shape(levels.shape)
        if levels.size > 1 or distribution != "poisson":
            chosen, law = "rician" if chosen == "rician" else "gaussian", SignalLaw()
    law = replace(law, offset=float(law.offset * unit), scale=float(law.scale * unit))
    tile_rows, tile_columns = (
        _get_centres(pixels, 0, TILE_STEP, count)
        for pixels, count in zip((sample.rows, sample.columns), fit.spectra.shape[:2], strict=True)
    )
    return NoiseModel(
        levels, knots, anatomy, fit.spectra, (tile_rows, tile_columns), correlations, chosen, law
    )
