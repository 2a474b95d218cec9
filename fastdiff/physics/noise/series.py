"""A series of volumes as a few principal components over time, which all have the same noise."""

from dataclasses import dataclass, replace

import numpy as np

from fastdiff.physics.noise.anatomy import find_anatomy
from fastdiff.physics.noise.distribution import choose_distribution
from fastdiff.physics.noise.estimation import estimate_noise
from fastdiff.physics.noise.filters import CELL_SIZE, blur_planes, expand_cells
from fastdiff.physics.noise.model import Indices, NoiseModel
from fastdiff.physics.noise.sampling import sample_volume, select_slices
from fastdiff.physics.noise.volume import NoisePrior

MIN_COMPONENT_COUNT = 8  # that are denoised as volumes, if the series has as many
_MAX_SAMPLE_VALUES = 8_000_000
# A component is signal if its eigenvalue exceeds the noise's by this factor. Those below it are mostly
# physiological noise, and what they hold in any small region is restored afterwards.
_MIN_EIGENVALUE_RATIO = 4.0
_MIN_NOISE_COMPONENTS = 8  # from which the noise level is measured voxel by voxel


@dataclass(frozen=True)
class SeriesModel:
    """series[t] = scales[t] · (Σ basis[t, k] · component[k] + residual[t]). A series is (times, S, H, W)."""

    scales: np.ndarray  # each volume's noise level, relative to that of `noise`
    basis: np.ndarray  # (times, components), orthonormal, from the strongest
    noise: NoiseModel  # of each component; it is Gaussian whatever that of the volumes
    is_rician: bool  # the volumes are magnitudes

    def project(self, series: np.ndarray, count: int | None = None) -> np.ndarray:
        """The first `count` components, as (components, S, H, W)."""
        return _mix_volumes(series, self.basis[:, :count].T / self.scales)

    def synthesise_series(self, components: np.ndarray) -> np.ndarray:
        return np.tensordot(self.basis * self.scales[:, None], components, 1)


def _mix_volumes(series: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """weights @ series, a slice at a time, so that no float copy of the series is made."""
    result = np.empty((len(weights), *series.shape[1:]), np.float32)
    for index in range(series.shape[1]):
        result[:, index] = np.tensordot(weights.astype(np.float32), series[:, index].astype(np.float32), 1)
    return result


def _sample_time_courses(series: np.ndarray, anatomy: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(times, voxels) of the values in some slices of the anatomy, and likewise of their finest detail."""
    time_count, _, height, width = series.shape
    values, details = [], []
    for index in select_slices(anatomy, 0, max(1, _MAX_SAMPLE_VALUES // (time_count * height * width))):
        planes, mask = series[:, index].astype(np.float32), expand_cells(anatomy[index])[:height, :width]
        values.append(planes[:, mask])
        for axis in (1, 2):
            planes = 2 * planes - np.roll(planes, 1, axis) - np.roll(planes, -1, axis)
        details.append(planes[:, mask])
    return np.concatenate(values, 1, dtype=float), np.concatenate(details, 1, dtype=float)


def _estimate_scales(details: np.ndarray) -> np.ndarray:
    """Each volume's relative noise level, from the part of its detail that the others do not predict.

    It differs between the frames of a dynamic PET, or between b-values.
    """
    norms = np.sqrt(np.mean(details**2, 1, keepdims=True)) + 1e-30
    unit = details / norms
    precision = np.linalg.inv(unit @ unit.T / unit.shape[1] + 1e-9 * np.eye(len(unit)))
    residuals = precision @ unit / np.diag(precision)[:, None]
    scales = np.quantile(abs(residuals), 0.6, 1) * norms[:, 0]
    typical = np.median(scales)
    return (scales / typical).clip(1e-2, 1e2) if typical > 0 else np.ones(len(scales))


def _measure_residual_levels(series: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The root mean square of the components `weights` @ series, which are noise, around each voxel."""
    levels = np.empty(series.shape[1:], np.float32)
    for index in range(len(levels)):
        levels[index] = np.square(_mix_volumes(series[:, index, None], weights)).mean((0, 1))
    levels = np.sqrt(blur_planes(levels, 1))
    return np.maximum(levels, 1e-3 * levels.max())


def fit_series(series: np.ndarray, prior: NoisePrior) -> SeriesModel | None:
    """The model of two or more volumes, or None if they have no noise."""
    time_count = len(series)
    mean = _mix_volumes(series, np.full((1, time_count), 1 / time_count))[0]
    anatomy = find_anatomy(mean)
    region = anatomy if prior.region is None else prior.region
    if not anatomy.any():
        return None
    values, details = _sample_time_courses(series, anatomy)
    is_overdetermined = details.shape[1] > 4 * time_count
    scales = _estimate_scales(details) if prior.sigma is None and is_overdetermined else np.ones(time_count)
    values /= scales[:, None]
    eigenvalues, vectors = np.linalg.eigh(values @ values.T / values.shape[1])
    eigenvalues, vectors = eigenvalues[::-1], vectors[:, ::-1]

    weak = max(time_count // 2, min(time_count, MIN_COMPONENT_COUNT) - 1)
    component = _mix_volumes(series, vectors[None, :, weak] / scales)[0]
    noise = estimate_noise(component, distribution="gaussian", region=region, sigma=prior.sigma)
    if noise is None:
        return None
    cells = Indices(
        *(np.arange(0, size, step) for size, step in zip(mean.shape, (1, CELL_SIZE, CELL_SIZE), strict=True))
    )
    variance = float(np.mean(noise.compute_sigma(component, cells)[anatomy] ** 2))
    # If the weak component is not mostly noise, as with few volumes that differ much, none is discarded.
    is_noise = eigenvalues[weak] < 3 * variance
    rank = int((eigenvalues > _MIN_EIGENVALUE_RATIO * eigenvalues[weak]).sum()) if is_noise else time_count
    count = max(rank, min(time_count, MIN_COMPONENT_COUNT))
    if prior.sigma is None and prior.region is None and time_count - count >= _MIN_NOISE_COMPONENTS:
        levels = _measure_residual_levels(series, vectors[:, count:].T / scales)
        noise = replace(noise, levels=levels, knots=Indices.from_shape(levels.shape))

    sample = sample_volume(series[time_count // 2], anatomy)
    is_rician = (
        sample.anatomy.any()
        and choose_distribution(sample, prior.distribution, prior.modality)[0] == "rician"
    )
    return SeriesModel(
        scales.astype(np.float32), vectors[:, :count].astype(np.float32), noise, bool(is_rician)
    )
