"""A bounded sample of a volume, split into fine detail and structure."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fastdiff.physics.noise.filters import CELL_SIZE, blur_planes, find_constant_pixels
from fastdiff.physics.noise.spectrum import TILE_SIZE

HIGH_PASS_SIGMA = 4.0  # pixels; of the blur that is subtracted from a difference of slices
_MAX_SAMPLE_VOXELS = 700_000
_MIN_SAMPLE_SLICES = 3
_MAX_PLANE_SIZE = 768  # a larger plane is sampled as a mosaic of evenly spaced blocks
_BLOCK_SIZE = 64
# For each lag from 1: slices count as interpolated if the second difference at that lag has less than this
# fraction of its power at the next. Zero-filling by 2 gives 0.15 at a lag of 1; anatomy alone gives over 0.3.
_INTERPOLATED_POWER_RATIOS = 0.26, 0.4
_DIFFERENCE_WEIGHTS = {1: [1], 2: [1, -1], 3: [1, -2, 1]}


@dataclass(frozen=True)
class Sample:
    """Arrays of (sampled slices, rows, columns).

    In noise, `detail` and `structure` are independent, so selecting pixels by one does not bias the other.
    """

    slices: np.ndarray  # indices in the volume
    rows: np.ndarray  # indices in the volume, mirrored past its edge up to whole cells
    columns: np.ndarray
    lag: int  # between the slices that are differenced
    values: np.ndarray
    signal: np.ndarray  # `values` smoothed
    detail: np.ndarray  # the high-passed second difference across slices; for one slice, its high-pass
    structure: np.ndarray  # the local variance of the mean and gradient across slices
    noise_structure: float  # what `structure` would be in pure noise, per unit of the variance of `detail`
    valid: np.ndarray  # not constant
    anatomy: np.ndarray  # a subset of `valid`
    scale: float  # by which the volume's values were multiplied

    @property
    def slice_stride(self) -> float:
        return float(np.diff(self.slices).mean()) if len(self.slices) > 1 else 1.0

    @cached_property
    def edge_strength(self) -> float:
        """From 0, where noise hides all structure, as in a difference image, to 1 where edges stand out."""
        contrast = np.ptp(np.quantile(self.signal[self.anatomy], [0.01, 0.99]))
        std = np.median(abs(self.detail[self.anatomy])) / 0.6745
        return float(np.interp(contrast / (std + 1e-20), (5, 7), (0, 1)))

    def read_slices(self, volume: np.ndarray, slices: np.ndarray) -> np.ndarray:
        return _read_planes(volume, slices, self.rows, self.columns) * np.float32(self.scale)


def _read_planes(volume: np.ndarray, slices: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return np.stack([volume[index][np.ix_(rows, columns)] for index in slices], dtype=np.float32)


def _select_pixels(size: int) -> np.ndarray:
    if size <= _MAX_PLANE_SIZE:
        return np.pad(np.arange(size), (0, max(-size % CELL_SIZE, TILE_SIZE - size)), "symmetric")
    starts = np.linspace(0, size - _BLOCK_SIZE, _MAX_PLANE_SIZE // _BLOCK_SIZE).astype(int)
    return (starts[:, None] + np.arange(_BLOCK_SIZE)).ravel()


def select_slices(mask: np.ndarray, margin: int, count: int) -> np.ndarray:
    """Up to `count` slices of `mask` that are not empty, moved to at least `margin` from either end."""
    occupied = np.unique(np.flatnonzero(mask.any((1, 2))).clip(margin, len(mask) - 1 - margin))
    return occupied[np.unique(np.linspace(0, len(occupied) - 1, count).round().astype(int))]


def _find_slice_lag(volume: np.ndarray, anatomy: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> int:
    """The smallest lag at which slices are not mostly interpolated from each other."""

    def compute_amplitude(slices: np.ndarray, lag: int) -> float:
        below, centre, above = (_read_planes(volume, slices + k, rows, columns) for k in (-lag, 0, lag))
        difference = below - 2 * centre + above
        mask = anatomy[np.ix_(slices, rows // CELL_SIZE, columns // CELL_SIZE)]
        band = abs(blur_planes(difference, 0.5) - blur_planes(difference, 1.2))[mask]
        return float(np.quantile(band, 0.7)) if band.size else 0.0

    for lag, ratio in enumerate(_INTERPOLATED_POWER_RATIOS, 1):
        if len(volume) < 4 * lag + 4:
            return lag
        slices = select_slices(anatomy, lag + 1, 3)
        if compute_amplitude(slices, lag) ** 2 >= ratio * compute_amplitude(slices, lag + 1) ** 2:
            return lag
    return len(_INTERPOLATED_POWER_RATIOS) + 1


def compute_structure(planes: np.ndarray, sigma: float = 0.5) -> np.ndarray:
    """The local variance of the band between Gaussian blurs of `sigma` and 2 pixels."""
    smooth = blur_planes(planes, sigma)
    return blur_planes((smooth - blur_planes(smooth, 2)) ** 2, 2)


def sample_volume(volume: np.ndarray, anatomy: np.ndarray) -> Sample:
    """`anatomy` is a mask of the cells of `volume`, and must not be empty."""
    rows, columns = map(_select_pixels, volume.shape[1:])
    lag = _find_slice_lag(volume, anatomy, rows, columns)
    if len(volume) > 2:
        count = max(_MIN_SAMPLE_SLICES, _MAX_SAMPLE_VOXELS // (len(rows) * len(columns)))
        slices, offsets = select_slices(anatomy, lag, count), [-lag, 0, lag]
    else:
        slices, offsets = np.zeros(1, int), list(range(len(volume)))
    planes = np.stack([_read_planes(volume, slices + offset, rows, columns) for offset in offsets])
    # A power of 2 is exact, and keeps squares of very small or very large units in the range of float32.
    scale = float(2 ** -np.round(np.log2(planes.std(dtype=float) or 1)))
    planes *= np.float32(scale)
    weights = np.array(_DIFFERENCE_WEIGHTS[len(planes)], np.float32)
    difference, mean = np.tensordot(weights / np.linalg.norm(weights), planes, 1), planes.mean(0)
    detail = difference - blur_planes(difference, HIGH_PASS_SIGMA if len(planes) > 1 else 3)
    structure = compute_structure(mean, 0.5 if len(planes) > 1 else 1.2)
    valid = np.asarray(~find_constant_pixels(planes).any(0))
    mask = valid & anatomy[np.ix_(slices, rows // CELL_SIZE, columns // CELL_SIZE)]
    noise_structure = 0.0
    if len(planes) == 3 and mask.any():
        structure = (structure + compute_structure(planes[2] - planes[0]) / 6) / 2
        ratios = compute_structure(difference)[mask] / (blur_planes(detail**2, 2)[mask] + 1e-20)
        noise_structure = float(np.median(ratios[structure[mask] <= np.quantile(structure[mask], 0.2)])) / 3
    values, signal = planes[offsets.index(0)], blur_planes(mean, 1)
    return Sample(
        slices, rows, columns, lag, values, signal, detail, structure, noise_structure, valid, mask, scale
    )
