"""The slice model: how thick slices arise from thin ones, as matrices that act along the slice axis."""

import functools
import math
from typing import Literal, NamedTuple

import numpy as np

GAUSSIAN_EXPONENT, SQUARE_EXPONENT = 2.0, 8.0
FWHM_PER_STD = 2.355  # of a Gaussian

_SHAPE_NAMES = ((math.inf, "box"), (5, "nearly square"), (2.3, "rounded"), (0, "Gaussian"))
_QUADRATURE_POINT_COUNT = 48  # per slice spacing
_MIN_WEIGHT = 1e-7  # smaller matrix entries are set to 0, because denormal products are slow
# Overlapping slices hardly measure their finest alternations, and inverting those would only amplify noise.
_MIN_EIGENVALUE = 0.2  # relative to the median eigenvalue


class SliceProfile(NamedTuple):
    """The sensitivity 0.5 ** |2 * distance / thickness| ** exponent across a slice. Lengths are in mm.

    An exponent of 2 is a Gaussian, 8 is the nearly square profile of a slice-selective pulse, and infinity is
    the box of a CT's averaged detector rows.
    """

    spacing: float
    thickness: float  # the full width at half maximum
    exponent: float
    thickness_source: Literal["estimated", "from the header", "specified", "assumed"] = "specified"
    strength: float = 1.0  # the fraction of the change from cubic interpolation that is safe to make

    def __str__(self) -> str:
        shape = next(name for min_exponent, name in _SHAPE_NAMES if self.exponent >= min_exponent)
        remark = f"; edges disagree, so it is sharpened at {self.strength:.0%}" * (self.strength < 1)
        return (
            f"slices {self.thickness:.3g} mm thick and {self.spacing:.3g} mm apart (thickness "
            f"{self.thickness_source}), with a {shape} profile of standard deviation "
            f"{self.std:.3g} mm{remark}"
        )

    @property
    def std(self) -> float:
        return self.thickness * compute_relative_std(self.exponent)

    def evaluate(self, distances: np.ndarray) -> np.ndarray:
        """The sensitivity at `distances` from the slice's centre, where it is 1."""
        with np.errstate(over="ignore"):
            return 0.5 ** np.minimum(abs(2 * distances / self.thickness) ** self.exponent, 100)

    def compute_transfer_function(self, frequencies: np.ndarray) -> np.ndarray:
        """The profile's Fourier transform at `frequencies`, in cycles per mm."""
        distances = (np.arange(512) + 0.5) / 256 * self.thickness
        weights = self.evaluate(distances)
        return np.cos(2 * np.pi * frequencies[:, None] * distances) @ (weights / weights.sum())

    def build_matrix(self, slice_positions: np.ndarray, thin_positions: np.ndarray) -> np.ndarray:
        """(thick slices, thin slices): the measurement of evenly spaced, ascending `thin_positions`."""
        step = thin_positions[1] - thin_positions[0]
        if self.exponent == math.inf:
            distances = abs(slice_positions[:, None] - thin_positions)
            weights = (0.5 + (max(self.thickness, step) / 2 - distances) / step).clip(1e-12, 1)
        elif self.exponent == GAUSSIAN_EXPONENT and self.thickness >= 1.99 * step:
            weights = self.evaluate(slice_positions[:, None] - thin_positions)
        else:
            # Sampling any other profile would alias, so it is integrated against the thin slices' spline.
            count = math.ceil(_QUADRATURE_POINT_COUNT * step / min(self.spacing, 4 * self.thickness))
            indices = (np.arange(count * len(thin_positions)) + 0.5) / count - 0.5
            sensitivities = self.evaluate(slice_positions[:, None] - thin_positions[0] - step * indices)
            weights = sensitivities @ build_cubic_matrix(len(thin_positions), indices)
        return _to_float32(weights / weights.sum(1, keepdims=True))


def compute_relative_std(exponent: float) -> float:
    """The standard deviation of a profile whose full width at half maximum is 1."""
    if exponent == math.inf:
        return 1 / math.sqrt(12)
    return math.sqrt(math.gamma(3 / exponent) / math.gamma(1 / exponent)) / math.log(2) ** (1 / exponent) / 2


def build_cubic_matrix(count: int, indices: np.ndarray) -> np.ndarray:
    """(indices, count): a cubic spline through evenly spaced slices, at fractional `indices`."""
    from scipy.interpolate import CubicSpline  # slow to import, and no other task needs it

    if count == 1:
        return np.ones((len(indices), 1), np.float32)
    spline = CubicSpline(np.arange(count), np.eye(count), bc_type="natural")
    return _to_float32(spline(indices.clip(0, count - 1)))


def build_correction_matrix(measurement: np.ndarray) -> np.ndarray:
    """(thin slices, thick slices): the minimum-norm update that removes a residual of `measurement`."""
    eigenvalues, eigenvectors = np.linalg.eigh(measurement.astype(float) @ measurement.T)
    inverse = (
        eigenvectors / np.maximum(eigenvalues, _MIN_EIGENVALUE * np.median(eigenvalues)) @ eigenvectors.T
    )
    return _to_float32(measurement.T @ inverse)


@functools.lru_cache(64)
def build_degradation_matrix(profile: SliceProfile, row_count: int, fold: int) -> np.ndarray:
    """(rows, rows): every `fold`th row is measured as a thick slice, and the others are interpolated."""
    indices = np.arange(row_count) / fold
    positions = indices * profile.spacing
    return build_cubic_matrix(len(indices[::fold]), indices) @ profile.build_matrix(
        positions[::fold], positions
    )


def _to_float32(weights: np.ndarray) -> np.ndarray:
    return (weights * (abs(weights) > _MIN_WEIGHT)).astype(np.float32)
