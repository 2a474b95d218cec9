"""The magnitude of a signal plus complex Gaussian noise, as in MRI. Values are in units of that noise."""

import numpy as np
from scipy import special

_SIGNALS = np.linspace(0, 8, 400)
_QUARTER = _SIGNALS**2 / 4
_MEANS = np.sqrt(np.pi / 2) * (
    (1 + 2 * _QUARTER) * special.i0e(_QUARTER) + 2 * _QUARTER * special.i1e(_QUARTER)
)
_STDS = np.sqrt(2 + _SIGNALS**2 - _MEANS**2)
BACKGROUND_MEAN = float(_MEANS[0])

# Tables over evenly spaced means, since indexing is several times faster than `np.interp`.
_STEP = 1 / 256
_GRID = np.arange(0, 128, _STEP)
_STD_TABLE = np.interp(_GRID, _MEANS, _STDS, right=1).astype(np.float32)
_BIAS_TABLE = np.where(
    _MEANS[-1] > _GRID, _GRID - np.interp(_GRID, _MEANS, _SIGNALS), _GRID - np.sqrt(abs(_GRID**2 - 1))
).astype(np.float32)


def _read_table(table: np.ndarray, mean: np.ndarray) -> np.ndarray:
    return table.take(np.rint(np.clip(mean / _STEP, 0, len(table) - 1)).astype(np.intp))


def compute_std(mean: np.ndarray) -> np.ndarray:
    """The standard deviation of a magnitude with this mean: from 0.655 with no signal, up to 1."""
    return _read_table(_STD_TABLE, mean)


def compute_bias(mean: np.ndarray) -> np.ndarray:
    """How far a magnitude with this mean lies above its signal."""
    return _read_table(_BIAS_TABLE, mean)


def compute_sigma(mean: np.ndarray, std: np.ndarray) -> np.ndarray:
    """The level of the complex noise in a magnitude with this `mean` and `std`, in their units."""
    return (std / np.interp(mean / std, _MEANS / _STDS, _STDS)).astype(np.float32)
