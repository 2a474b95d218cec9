"""Denoising test cases: real scans with simulated noise or injected lesions.

Nothing here uses fastdiff's own noise model.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from skimage.transform import iradon, radon

import fastdiff
from benchmarks.single_scan.common import iterate_brains
from fastdiff import Scan

CORRELATED_HU = 35.0  # as strong as the noise of ct/*/low
RICIAN_FRACTION = 0.05  # of the brain's 99.5th percentile
LESION_MM, LESION_STRENGTH, LESION_COUNT = 4.0, 3.0, 12


class NoisyCase(NamedTuple):
    name: str
    scan: Scan
    truth: Scan
    sigma: float
    rician: bool = False


def iterate_low_dose(data_directory: Path, split: str) -> Iterator[NoisyCase]:
    for path in sorted(data_directory.glob(f"ct/{split}/low/*")):
        low, full = fastdiff.read(path), fastdiff.read(path.parents[1] / "full" / path.name)
        yield NoisyCase(path.name.split(".")[0], low, full, float((low.data - full.data).std()))


def iterate_correlated(data_directory: Path, split: str) -> Iterator[NoisyCase]:
    """Photon noise in 360 views, back-projected with a smooth kernel, so that it is streaky and uneven."""
    angles, rng = np.arange(360) / 2, np.random.default_rng(0)
    for name, _, full, *_ in iterate_low_dose(data_directory, split):
        planes = []
        for plane in np.moveaxis(full.data, 2, 0):
            paths = radon((plane / 1000 + 1).clip(0) * 0.019 * full.spacing[0], angles, circle=False)
            views = ndimage.gaussian_filter1d(np.exp(paths / 2) * rng.standard_normal(paths.shape), 0.7, 0)
            planes.append(iradon(views, angles, len(plane), "hann", circle=False))
        noise = np.stack(planes, 2)
        yield NoisyCase(
            name, full.with_data(full.data + noise * (CORRELATED_HU / noise.std())), full, CORRELATED_HU
        )


def iterate_rician(data_directory: Path, split: str) -> Iterator[NoisyCase]:
    rng = np.random.default_rng(0)
    for name, scan in iterate_brains(data_directory, split):
        sigma = RICIAN_FRACTION * float(np.percentile(scan.data[scan.data > 0], 99.5))
        real, imaginary = sigma * rng.standard_normal((2, *scan.shape), np.float32)
        yield NoisyCase(name, scan.with_data(np.hypot(scan.data + real, imaginary)), scan, sigma, True)


class LesionCase(NamedTuple):
    name: str
    scan: Scan  # as it was measured
    lesions: np.ndarray  # what to add to it: balls, as each voxel's volume fraction times their contrast
    labels: np.ndarray  # the number of the lesion that fills most of a voxel
    uniform: list[tuple[slice, slice, int]]  # squares of soft tissue that hold no lesion


def iterate_lesion_cases(data_directory: Path, split: str) -> Iterator[LesionCase]:
    """The soft tissue's most uniform 15×15 squares, apart from each other; every third gets a lesion."""
    for path in sorted(data_directory.glob(f"sarcoma/{split}/*/ct.nii.gz")):
        scan = fastdiff.read(path)
        values = scan.data.astype(np.float32)
        smooth, square = ndimage.gaussian_filter(values, (2, 2, 0)), (15, 15, 1)
        low, high = ndimage.minimum_filter(smooth, square), ndimage.maximum_filter(smooth, square)
        ranges = np.where((low > 0) & (high < 100), high - low, np.inf)
        ranges[:8] = ranges[-8:] = ranges[:, :8] = ranges[:, -8:] = np.inf
        lesions, labels, uniform = np.zeros_like(values), np.zeros(values.shape, int), []
        fine = (np.arange(15 * 8) + 0.5) / 8 - 7.5, (np.arange(16) + 0.5) / 16 - 0.5
        x, y, z = np.ix_(*(along * step for along, step in zip((fine[0], *fine), scan.spacing, strict=True)))
        ball = (x**2 + y**2 + z**2 <= (LESION_MM / 2) ** 2).reshape(15, 8, 15, 8, 16).mean((1, 3, 4))
        for number in range(3 * LESION_COUNT):
            if not np.isfinite(ranges.min()):
                break
            i, j, k = np.unravel_index(ranges.argmin(), ranges.shape)
            ranges[max(i - 15, 0) : i + 16, max(j - 15, 0) : j + 16, max(k - 1, 0) : k + 2] = np.inf
            box = slice(i - 7, i + 8), slice(j - 7, j + 8), int(k)
            if number % 3:
                uniform.append(box)
            else:
                lesions[box] = ball * LESION_STRENGTH * values[box].std() * (-1) ** number
                labels[box] = (ball > 0.5) * (number // 3 + 1)
        yield LesionCase(path.parent.name, scan, lesions, labels, uniform)


class RealCase(NamedTuple):
    name: str
    scan: Scan
    reference: np.ndarray  # for a series, of the differences within its pairs of volumes
    mask: np.ndarray  # of the voxels that are scored


def _find_head(volume: np.ndarray, fraction: float) -> np.ndarray:
    mask = ndimage.gaussian_filter(volume, (2, 2, 0)) > fraction * np.percentile(volume, 99)
    return ndimage.binary_fill_holes(mask, axes=(0, 1))


def subtract_pairs(series: np.ndarray) -> np.ndarray:
    """The perfusion images of an ASL series."""
    return series[..., 1::2] - series[..., ::2]


def iterate_real_cases(data_directory: Path) -> Iterator[RealCase]:
    """A T1 with simulated parallel-imaging noise, and an ASL series with its own noise."""
    source, rng = fastdiff.read(data_directory / "real/train/t1_raw.nii.gz"), np.random.default_rng(0)
    raw = source.data[..., -12:].astype(np.float32)
    mask = _find_head(raw, 0.15)
    inside, depth = (
        ndimage.gaussian_filter(mask * 1.0, 1),
        ndimage.distance_transform_edt(mask.any(2))[..., None],
    )
    clean = ndimage.gaussian_filter(raw, 0.55) * inside
    sigma = 0.08 * np.percentile(clean, 99) * (0.4 + 0.6 * depth / depth.max()) * (0.4 + 0.6 * inside)
    real, imaginary = sigma * rng.standard_normal((2, *clean.shape))
    yield RealCase("uneven noise", Scan(np.hypot(clean + real, imaginary), source.affine), clean, mask)

    # The series cycles through 6 delays, so a pair's reference is the mean of the others at its delay.
    source = fastdiff.read(data_directory / "real/train/asl_series.nii.gz")
    series = source.data.astype(np.float32)
    perfusion, mask = (
        subtract_pairs(series),
        ndimage.binary_erosion(_find_head(series.mean(3), 0.4), np.ones((3, 3, 1))),
    )
    yield RealCase(
        "perfusion", Scan(perfusion[..., 11], source.affine), perfusion[..., [5, 17, 23, 29]].mean(3), mask
    )
    control = series[..., [21, 45]].mean(3)
    yield RealCase("high SNR", Scan(series[..., 33], source.affine), control, mask)
    others = np.stack([perfusion[..., 12 + index % 6 :: 6].mean(3) for index in range(12)], 3)
    yield RealCase("series", Scan(series[..., :24], source.affine), others, mask)
