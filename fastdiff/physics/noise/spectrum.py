"""The power spectrum of noise, in the plane and across slices.

Measured spectra also contain anatomy, most of it at low frequencies. Reconstruction filters, zero-filling and
interpolation give noise a log-spectrum that is concave in f² within the passband, while anatomy's power law
is convex. `compute_noise_fraction` uses that to separate them.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, ndimage

TILE_SIZE = 32  # pixels on a side of a tile, which has one spectrum
TILE_STEP = TILE_SIZE // 2  # between tile centres; the first centre is the image's corner
RADIUS = np.hypot(fft.fftfreq(TILE_SIZE)[:, None], fft.rfftfreq(TILE_SIZE))  # cycles per pixel

_WINDOW = np.sin(np.pi * (np.arange(TILE_SIZE, dtype=np.float32) + 0.5) / TILE_SIZE)
_TAPER = np.outer(_WINDOW, _WINDOW)
_ANGLE = np.arctan2(fft.fftfreq(TILE_SIZE)[:, None], fft.rfftfreq(TILE_SIZE))
_ANGLE_BANDWIDTH = 0.07  # radians
# Windows and gaps blur a streak's direction, and a network takes any streak that is longer than those of the
# simulated noise for anatomy. This exponent of each direction's gain sharpens it again.
_STREAK_EXPONENT = 1.4
_MULTIPLICITY = np.r_[1, [2] * (TILE_STEP - 1), 1] * np.ones((TILE_SIZE, 1))  # of the bins of a real FFT
_RING = np.rint(RADIUS * TILE_SIZE).astype(int)
_RING_SIZES = np.bincount(_RING.ravel(), _MULTIPLICITY.ravel())
_RING_FREQUENCIES = np.arange(_RING.max() + 1) / TILE_SIZE

_MIN_EDGE_EXPONENT = 5.0  # power that falls faster than f⁻⁵ marks a filter's edge; anatomy falls more slowly
_MIN_PASSBAND = 0.17  # cycles per pixel
_MAX_PASSBAND_DECAY = 55.0  # of log power per f²: that of a Gaussian filter with a sigma of 1.2 pixels


def average_spectrum(spectra: np.ndarray, band: np.ndarray | bool = True) -> np.ndarray:
    """The mean of (..., TILE_SIZE, TILE_STEP + 1) over a frequency `band`; over all of it, the variance."""
    weights = _MULTIPLICITY * band
    return np.tensordot(spectra, weights / weights.sum(), 2)[..., None, None]


def compute_tile_spectra(planes: np.ndarray) -> np.ndarray:
    """Periodograms of overlapping tiles, summed over `planes`: (tile rows, tile columns, *RADIUS.shape)."""
    total = np.float32(0)
    for plane in planes:
        tiles = sliding_window_view(np.pad(plane, TILE_STEP), _TAPER.shape)[::TILE_STEP, ::TILE_STEP]
        total = total + abs(fft.rfft2(tiles * _TAPER)) ** 2
    return np.asarray(total)


def compute_noise_fraction(
    frequencies: np.ndarray, power: np.ndarray, lag: int, decay_weight: float
) -> np.ndarray:
    """The fraction of `power` under its concave envelope, at increasing `frequencies`.

    A line through each run of `lag` + 1 samples of log power against f² is extended towards f = 0. Unless the
    spectrum has a filter's edge, the slopes are multiplied by `decay_weight`; 0 makes the noise white.
    """
    squares, log_power = frequencies**2, np.log(power)
    drops = log_power[:-lag] - log_power[lag:]
    decays = np.maximum(drops / (squares[lag:] - squares[:-lag]), 0)
    exponents = drops / np.log(frequencies[lag:] / frequencies[:-lag])
    starts = np.flatnonzero(frequencies[lag:] >= _MIN_PASSBAND)
    edge = starts[exponents[starts].argmax()]
    passband_end = edge  # leakage flattens a filter's tail, so the passband ends where the decay peaks
    while passband_end > max(starts[0], edge - lag) and decays[passband_end - 1] > decays[passband_end]:
        passband_end -= 1
    passband = starts[starts <= passband_end]
    if exponents[edge] > _MIN_EDGE_EXPONENT and decays[passband].min() < _MAX_PASSBAND_DECAY:
        starts = passband  # beyond the edge there is only leakage and rounding
    else:
        decays *= decay_weight
    envelope = log_power.copy()
    for start in starts:
        run = slice(start, start + lag + 1)
        line = log_power[run].mean() + decays[start] * (squares[run].mean() - squares)
        envelope[: start + 1] = np.minimum(envelope, line)[: start + 1]
    return np.exp(envelope - log_power)


def separate_noise_spectrum(
    spectrum: np.ndarray, min_frequency: float, decay_weight: float, anatomy_weight: float
) -> np.ndarray:
    """The part of an in-plane `spectrum` that is noise. It is taken to be flat below `min_frequency`.

    Power above the concave envelope is removed if `anatomy_weight` is 1, and kept if it is 0.
    """
    ring_power = np.bincount(_RING.ravel(), (spectrum * _MULTIPLICITY).ravel()) / _RING_SIZES
    in_range = (min_frequency <= _RING_FREQUENCIES) & (_RING_FREQUENCIES <= 0.6)
    frequencies, ring_power = _RING_FREQUENCIES[in_range], ring_power[in_range]
    fraction = compute_noise_fraction(frequencies, ring_power, 4, decay_weight) ** anatomy_weight
    noise, ring_noise = spectrum * np.interp(RADIUS, frequencies, fraction), ring_power * fraction
    return np.where(frequencies[0] > RADIUS, min(ring_noise[0], ring_noise[:2].mean()), noise)


def design_filter(response: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A 15×15 kernel with about this amplitude `response`, and its exact power response."""
    window = np.hanning(17)[1:-1]
    kernel = fft.fftshift(fft.irfft2(response))[TILE_STEP - 7 : TILE_STEP + 8, TILE_STEP - 7 : TILE_STEP + 8]
    kernel = (kernel * np.outer(window, window)).astype(np.float32)
    return kernel, abs(fft.rfft2(kernel, _TAPER.shape)) ** 2


def compute_slice_correlations(power: np.ndarray, decay_weight: float) -> tuple[np.ndarray, float]:
    """The noise's correlations at lags of 0 to 4 slices, and its variance.

    `power` is that of each DCT coefficient across a run of slices. The first one holds the anatomy.
    """
    frequencies = np.arange(1, len(power)) / (2 * len(power))
    noise = power[1:] * compute_noise_fraction(frequencies, power[1:], 2, decay_weight)
    grid = (np.arange(64) + 0.5) / 128
    covariances = np.cos(2 * np.pi * np.arange(5)[:, None] * grid) @ np.interp(grid, frequencies, noise) / 64
    return covariances / covariances[0], float(covariances[0])


def compute_directional_spectra(
    tile_spectra: np.ndarray, measured: np.ndarray, noise: np.ndarray, prior_weight: float
) -> tuple[np.ndarray, np.ndarray]:
    """A unit-variance spectrum for each tile, and the fraction of the tile's variance that is noise.

    A scan has one reconstruction kernel, and only the rays through each position differ. So a tile's spectrum
    is the scan's `noise` spectrum times a gain for each direction, by which the tile differs from the scan's
    `measured` spectrum. `prior_weight` pulls tiles with few flat pixels towards the latter.
    """
    local = ndimage.gaussian_filter(tile_spectra, 0.6, axes=(0, 1))
    measured = measured / average_spectrum(measured)
    local = local + prior_weight * np.quantile(average_spectrum(local), 0.8) * measured + 1e-20
    angles = _ANGLE.ravel()
    weights = np.exp(-0.5 * (np.sin(angles[:, None] - angles) / _ANGLE_BANDWIDTH) ** 2)
    weights *= (_MULTIPLICITY * noise * RADIUS**2).ravel()  # anatomy's power falls as 1/f²
    weights /= weights.sum(1, keepdims=True)
    ratios = local / average_spectrum(local) / measured
    gains = (ratios.reshape(-1, len(angles)) @ weights.T).reshape(local.shape)
    spectra = noise * gains**_STREAK_EXPONENT
    fractions = np.minimum(average_spectrum(measured * gains)[..., 0, 0], 1)
    return (spectra / average_spectrum(spectra)).astype(np.float32), fractions
