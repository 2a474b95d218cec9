"""A volume's noise, and simulation of more noise like it."""

from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy import fft

from fastdiff.physics import rician
from fastdiff.physics.noise.distribution import Distribution, SignalLaw
from fastdiff.physics.noise.filters import CELL_SIZE, blur_planes, interpolate_grid
from fastdiff.physics.noise.spectrum import TILE_SIZE

_SIGNAL_BLUR = 1.0  # pixels; the Gaussian that estimates the signal on which the noise depends


class Indices(NamedTuple):
    """The voxels in the outer product of three index arrays."""

    slices: np.ndarray
    rows: np.ndarray
    columns: np.ndarray

    @classmethod
    def from_shape(cls, shape: tuple[int, ...]) -> "Indices":
        return cls(*map(np.arange, shape))


@dataclass(frozen=True)
class NoiseModel:
    """noise = level(position) · gain(signal) · u, where u is Gaussian with unit variance.

    The in-plane spectrum of u changes slowly with position, as a CT's streaks do, and u is correlated across
    slices.
    """

    levels: np.ndarray  # standard deviations at `knots`; for Rician noise, those of the complex noise
    knots: Indices
    anatomy: np.ndarray  # mask of the volume's cells where noise was measured
    spectra: np.ndarray  # of unit variance: (tile rows, tile columns, TILE_SIZE, TILE_STEP + 1)
    tile_centres: tuple[np.ndarray, np.ndarray]
    slice_correlations: np.ndarray  # at lags of 0, 1... slices
    distribution: Distribution = "gaussian"
    law: SignalLaw = field(default_factory=SignalLaw)

    @cached_property
    def correlations(self) -> tuple[float, float, float]:
        """With the next row, the next column and the next slice."""
        covariance = fft.irfft2(self.spectra.mean((0, 1)))
        return float(covariance[1, 0]), float(covariance[0, 1]), float(self.slice_correlations[1])

    def get_anatomy_mask(self, indices: Indices) -> np.ndarray:
        cells = self.anatomy[indices.slices]
        return cells.take(indices.rows // CELL_SIZE, 1, mode="clip").take(
            indices.columns // CELL_SIZE, 2, mode="clip"
        )

    def compute_sigma(self, values: np.ndarray, indices: Indices) -> np.ndarray:
        """The noise level at `indices`, where the volume has these `values`."""
        sigma = interpolate_grid(self.levels, self.knots, indices)
        if self.law.exponent:
            sigma *= np.sqrt(
                self.law.compute_variance_gain(
                    blur_planes(values.astype(np.float32, copy=False), _SIGNAL_BLUR)
                )
            )
        return sigma

    def compute_std(self, values: np.ndarray, indices: Indices) -> np.ndarray:
        """The standard deviation of `values`. It is below the noise level where a magnitude is near 0."""
        sigma = self.compute_sigma(values, indices)
        if self.distribution == "rician":
            sigma *= rician.compute_std(
                blur_planes(values.astype(np.float32, copy=False), _SIGNAL_BLUR) / sigma
            )
        return sigma

    def sample_unit_noise(self, indices: Indices, rng: Generator) -> np.ndarray:
        """u at consecutive rows and columns, in independent tiles. A repeated slice has the same noise."""
        offsets = tuple((indices.slices - indices.slices.min()).tolist())
        mixing = _build_slice_mixing(offsets, tuple(self.slice_correlations.tolist()))
        nearest = []
        for positions, centres in zip(indices[1:], self.tile_centres, strict=True):
            starts = positions[::TILE_SIZE]
            middles = (starts + np.minimum(starts + TILE_SIZE, positions[-1] + 1)) / 2
            nearest.append(abs(centres - middles[:, None]).argmin(1))
        amplitudes = np.sqrt(self.spectra[nearest[0][:, None], nearest[1]])
        white = rng.standard_normal(
            (mixing.shape[1], *amplitudes.shape[:2], TILE_SIZE, TILE_SIZE), np.float32
        )
        tiles = fft.irfft2(fft.rfft2(white) * amplitudes).swapaxes(2, 3)
        planes = (mixing @ tiles.reshape(len(tiles), -1)).reshape(
            len(mixing), TILE_SIZE * len(amplitudes), -1
        )
        return planes[:, : len(indices.rows), : len(indices.columns)]


@lru_cache(256)
def _build_slice_mixing(offsets: tuple[int, ...], correlations: tuple[float, ...]) -> np.ndarray:
    """The matrix that turns independent planes into those of the slices `offsets`."""
    slices, inverse = np.unique(offsets, return_inverse=True)
    covariance = np.interp(abs(slices[:, None] - slices), range(len(correlations)), correlations, right=0)
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    return (eigenvectors * np.sqrt(eigenvalues.clip(0))).astype(np.float32)[inverse]
