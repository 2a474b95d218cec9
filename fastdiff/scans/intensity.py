"""The rule that picks the range of physical values a network sees."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fastdiff.errors import InputError
from fastdiff.scans.formats.detection import Format
from fastdiff.scans.scan import Scan, is_padding
from fastdiff.scans.values import compute_value_range

_CT_WINDOW = (-1024.0, 3071.0)
_PERCENTILE = 99.5
_CHUNK_VOXELS = 2**20
_AIR_HU = (-1100, -900)
_MIN_AIR_FRACTION = 0.01
_SAMPLE_VOXELS = 2**17
_MIN_PEAK_HU = 16  # noise alone reaches further; z-scores and values scaled to 0–1 do not
_BRAIN_HU, _BONE_HU = (15, 100), (200, 850)
_MAX_BRAIN_HU = 150
_SOFT_TISSUE_HU = 200
_SHIFTED_WATER = 1024  # as scanners store it, before the rescale


@dataclass(frozen=True)
class Intensity:
    """`ct`: fixed Hounsfield units. `relative`: set by each volume's own values. `fixed`: `bounds`."""

    mode: Literal["ct", "relative", "fixed"]
    bounds: tuple[float, float] | None = None

    @classmethod
    def parse(cls, text: str) -> "Intensity":
        """From "ct", "relative" or "LO:HI"."""
        match text.strip().lower():
            case "ct":
                return cls("ct", _CT_WINDOW)
            case "relative":
                return cls("relative")
        error = InputError(f"expected an intensity of ct, relative or LO:HI with LO below HI; got {text!r}")
        try:
            low, high = map(float, text.split(":"))
        except ValueError:
            raise error from None
        if not 0 < high - low < math.inf:
            raise error
        return cls("fixed", (low, high))

    def __str__(self) -> str:
        if self.mode == "fixed" and self.bounds:
            return ":".join(str(float(bound)).removesuffix(".0") for bound in self.bounds)
        return self.mode

    def compute_window(self, data: np.ndarray) -> tuple[float, float]:
        """The (low, high) for one volume; high is always above low."""
        if self.bounds:
            return self.bounds
        if 0 < (high := _compute_nonzero_percentile(data)) < math.inf:
            return 0.0, high
        low, high = compute_value_range(data) if data.size else (0.0, 0.0)
        return (low, high) if 0 < high - low < math.inf else (0.0, 1.0)


def _compute_nonzero_percentile(data: np.ndarray) -> float:
    """np.percentile(data[data != 0], 99.5), holding only the brightest voxels instead of two copies."""
    count = np.count_nonzero(data)
    if not count:
        return 0.0
    rank = (count - 1) * _PERCENTILE / 100
    keep = count - math.floor(rank)
    brightest, threshold = np.empty(0, data.dtype), -math.inf
    for chunk in np.nditer(data, ["external_loop", "buffered"], buffersize=_CHUNK_VOXELS):
        values = np.asarray(chunk)
        brightest = np.concatenate([brightest, values[(values != 0) & (values > threshold)]])
        if brightest.size >= 2 * keep:
            brightest = np.partition(brightest, -keep)[-keep:]
            threshold = brightest[0]
    neighbours = np.sort(brightest)[-keep:][:2].astype(np.float64)
    return float(neighbours[0] + (neighbours[-1] - neighbours[0]) * (rank % 1)) if neighbours.size else 0.0


def sample_values(scan: Scan) -> np.ndarray:
    """An even sample of the measured values, enough for any statistic here."""
    values = scan.data.ravel(order="K")
    values = values[:: values.size // _SAMPLE_VOXELS | 1].astype(np.float32)
    if scan.padding and (measured := values[~is_padding(values, scan.padding)]).size:
        return measured
    return values


def _has_air(values: np.ndarray) -> bool:
    air = np.count_nonzero((values > _AIR_HU[0]) & (values < _AIR_HU[1]))
    return bool(air >= _MIN_AIR_FRACTION * values.size)


def _is_single_tissue(values: np.ndarray) -> bool:
    """Whether these mostly positive values fit a CT that was cropped or masked to brain or to bone."""
    is_masked = np.mean(values == 0) > 0.05
    tissue = values[values != 0] if is_masked else values
    lowest, low, first_quartile, median, third_quartile, high = np.percentile(
        tissue, [0.5, 10, 25, 50, 75, 90]
    )
    is_bone = _BONE_HU[0] < median < _BONE_HU[1]
    if not is_masked:  # one peak, where an MRI has dark and bright tissues
        return bool(is_bone and low > 0.35 * median and high < 2.2 * median)
    is_brain = _BRAIN_HU[0] < median < high < _BRAIN_HU[1] and third_quartile - first_quartile < 0.6 * median
    is_thresholded = lowest >= _BRAIN_HU[1] and low - lowest < 0.25 * (median - lowest)
    return bool(is_brain or (is_bone and is_thresholded))


def can_be_hounsfield(scan: Scan) -> bool:
    """Whether the values fit a CT in HU, however it is cropped. Water is 0, so tissue lies on both sides."""
    if scan.colour or scan.modality not in (None, "OT", "CT"):
        return False
    values = sample_values(scan)
    if _has_air(values):
        return True
    lowest, low, median, high = np.percentile(values, [0, 10, 50, 99.5]).tolist()
    # Magnitudes, and values made positive, have nothing below 0.
    stops_at_zero = np.mean(values < 1) > 1e-3 and high > _MAX_BRAIN_HU
    is_positive = low > _SOFT_TISSUE_HU or (lowest >= 0 and (stops_at_zero or median > _SOFT_TISSUE_HU))
    is_magnitude = is_positive and not _is_single_tissue(values)
    is_shifted = np.mean(abs(values - _SHIFTED_WATER) < 100) > max(0.05, np.mean(abs(values - 600) < 250))
    is_scaled = max(-lowest, high) < _MIN_PEAK_HU
    return not (is_magnitude or is_shifted or is_scaled)


def suggest_intensity(scan: Scan) -> Intensity:
    """The rule that suits one scan."""
    if scan.modality not in (None, "OT"):
        return Intensity.parse("ct" if scan.modality == "CT" else "relative")
    if _has_air(scan.data):
        return Intensity.parse("ct")
    if scan.storage_range == (0, 255):
        return Intensity.parse("0:255")
    if scan.source.format is Format.NUMPY and max(map(abs, compute_value_range(scan.data))) <= 1:
        return Intensity.parse("-1:1")
    return Intensity.parse("relative")


def choose_intensity(suggestions: Iterable[Intensity], all_hounsfield: bool = False) -> Intensity:
    """The rule that every scan suggests, or `relative` if they differ.

    A CT that is cropped to have no air suggests nothing, so one CT decides if all `can_be_hounsfield`.
    """
    distinct, ct = set(suggestions), Intensity.parse("ct")
    if all_hounsfield and ct in distinct:
        return ct
    return distinct.pop() if len(distinct) == 1 else Intensity.parse("relative")
