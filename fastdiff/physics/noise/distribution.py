"""How noise depends on the signal: not at all, as in counting statistics, or as in a magnitude image."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import ndimage

from fastdiff.physics.noise.filters import blur_planes, expand_cells, pool_cells
from fastdiff.physics.noise.level import compute_flatness_weights, compute_local_mean, get_smoothing_sigmas
from fastdiff.physics.noise.sampling import Sample

Distribution = Literal["gaussian", "rician", "poisson"]

_EXPONENTS = 0.5, 1.0, 1.5  # of variance against signal; iterative PET reconstruction exceeds Poisson's 1
_MIN_LIKELIHOOD_GAIN = 0.01  # nats per pixel
_MAX_ZERO_FRACTION = 0.02
_MIN_AIR_PIXELS = 500
_PROBABILITIES = np.array([0.03, 0.25, 0.5, 0.9])
_QUANTILE_TOLERANCES = np.array([0.25, 0.08, 0.04, 0.06])


@dataclass(frozen=True)
class SignalLaw:
    """Variance is proportional to ((signal − offset) / scale)^exponent."""

    exponent: float = 0.0
    offset: float = 0.0
    scale: float = 1.0

    def compute_variance_gain(self, signal: np.ndarray) -> np.ndarray:
        return (np.maximum((signal - self.offset) / self.scale, 0) + np.float32(0.04)) ** self.exponent


def fit_signal_law(sample: Sample, is_required: bool) -> SignalLaw:
    """The most likely law in the anatomy, given a noise level that also varies smoothly with position.

    Unless `is_required`, the law is constant for signed data, or if no other is clearly more likely.
    """
    squares, signal, mask = sample.detail**2, sample.signal, sample.anatomy
    min_signal = float(np.quantile(blur_planes(signal, 2)[sample.valid], 0.005))
    mean_signal = float(signal[mask].mean())
    if not is_required and np.quantile(signal[sample.valid], 0.01) < 0:
        return SignalLaw()
    # Flat pixels are selected at each signal level, since the darkest would otherwise be the flattest.
    bins = np.digitize(signal, np.quantile(signal[mask], [0.2, 0.4, 0.6, 0.8]))
    selections = (mask & (bins == index) for index in range(5))
    weights = np.sum([compute_flatness_weights(sample.structure, x, 1.5) for x in selections if x.any()], 0)
    counts, sigmas = pool_cells(weights) + 1e-12, 1.5 * get_smoothing_sigmas(sample.slice_stride)

    def compute_loss(law: SignalLaw) -> float:
        gain = law.compute_variance_gain(signal)
        normalised = squares / gain
        variances = np.float32(np.inf)
        for _ in range(2):  # edges are outliers, so the level is clipped and the likelihood is Student's
            cells = pool_cells(weights * np.minimum(normalised, 6 * variances)) / counts
            variances = expand_cells(compute_local_mean(cells, counts, sigmas)) + 1e-20
        loss = np.log(variances * gain) + 11 * np.log1p(normalised / (10 * variances))
        return float(np.average(loss, weights=weights)) / 2

    offsets = [offset for offset in sorted({min_signal, min(min_signal, 0.0)}) if offset < mean_signal]
    laws = [SignalLaw(power, offset, mean_signal - offset) for power in _EXPONENTS for offset in offsets]
    losses = {law: compute_loss(law) for law in laws}
    if not (is_required and laws):
        losses[SignalLaw()] = compute_loss(SignalLaw()) - _MIN_LIKELIHOOD_GAIN - 40 / float(np.sum(weights))
    return min(losses, key=losses.__getitem__)


def has_rayleigh_background(values: np.ndarray, air: np.ndarray) -> bool:
    """Whether the pixels of `air` are clearly distributed as the magnitude of complex Gaussian noise."""
    air = ndimage.minimum_filter(air, 5, axes=(1, 2))
    mean, wide_mean = (
        blur_planes(values * air, sigma) / (blur_planes(air.astype(np.float32), sigma) + 1e-9)
        for sigma in (4, 8)
    )
    uniform = air & (abs(wide_mean - mean) < 0.15 * mean)
    if uniform.sum() < _MIN_AIR_PIXELS:
        return False
    # Poisson counts with a mean of 3 or 4 look alike, so values that coarsely quantised are no evidence.
    levels = np.unique(values[uniform])
    step = float(np.median(np.diff(levels))) if len(levels) > 1 else np.inf
    if step > 0.2 * np.median(mean[uniform]):
        return False
    dither = step * np.random.default_rng(0).uniform(-0.5, 0.5, uniform.sum())
    quantiles = np.quantile((values[uniform] + dither) / mean[uniform], _PROBABILITIES)
    expected = np.sqrt(-4 / np.pi * np.log1p(-_PROBABILITIES))
    return bool((abs(quantiles / expected - 1) < _QUANTILE_TOLERANCES).all())


def _is_magnitude(sample: Sample) -> bool:
    """Whether no value is negative, and the anatomy is not clipped at 0, as a fitted map can be."""
    return bool(sample.values.min() >= 0 and np.mean(sample.values[sample.anatomy] == 0) < _MAX_ZERO_FRACTION)


def choose_distribution(
    sample: Sample, requested: Distribution | None, modality: str | None
) -> tuple[Distribution, SignalLaw]:
    """The `requested` distribution, or else the one that `modality` implies, or else the evident one.

    Only "rician" changes the image's mean, so without a modality it needs a clear Rayleigh background.
    """
    if requested is None and modality in ("PT", "NM"):
        requested = "poisson"
    elif requested is None and modality == "CT":
        requested = "gaussian"
    elif requested is None and modality == "MR":
        requested = "rician" if _is_magnitude(sample) else "gaussian"
    elif requested is None and modality in (None, "", "OT") and _is_magnitude(sample):
        requested = (
            "rician" if has_rayleigh_background(sample.values, sample.valid & ~sample.anatomy) else None
        )
    if requested in ("gaussian", "rician"):
        return requested, SignalLaw()
    law = fit_signal_law(sample, is_required=requested == "poisson")
    return "poisson" if law.exponent else "gaussian", law
