"""Between DICOM's stored integers and physical values."""

from dataclasses import dataclass, replace

import numpy as np
from pydicom import Dataset
from pydicom.valuerep import format_number_as_ds

from fastdiff.scans.scan import is_padding
from fastdiff.scans.values import compute_value_range

# A result that peaks below this many of its source's steps (such as a probability) gets finer steps.
_MIN_PEAK_STEPS = 128
_PALETTE_TAGS = slice(0x00281101, 0x00281225)


@dataclass(frozen=True)
class Encoding:
    """physical = slope × stored + intercept."""

    slope: float
    intercept: float
    signed: bool
    bits: int = 16

    @property
    def limits(self) -> np.iinfo:
        return np.iinfo(np.dtype(f"<{'i' if self.signed else 'u'}{self.bits // 8}"))

    def to_stored(self, values: np.ndarray, padding: tuple[float, float] | None = None) -> np.ndarray:
        """Rounding never turns a measured value into padding."""
        exact = np.subtract(values, self.intercept, dtype=np.float64)
        exact /= self.slope
        steps = np.rint(exact)
        steps = steps.clip(self.limits.min, self.limits.max, out=steps).astype(self.limits.dtype)
        if ends := self.to_stored_range(padding):
            low, high = map(int, ends)
            collisions = is_padding(steps, (low, high)) & ~is_padding(values, padding)
            goes_down = (exact[collisions] < (low + high) / 2) | (high == self.limits.max)
            steps[collisions] = np.where(goes_down & (low > self.limits.min), low - 1, high + 1)
        return steps

    def to_stored_range(self, ends: tuple[float, float] | None) -> tuple[np.integer, np.integer] | None:
        """The stored values within a physical range, if there are any."""
        if ends is None:
            return None
        low, high = np.sort(np.rint((np.array(ends) - self.intercept) / self.slope))
        if high < self.limits.min or low > self.limits.max:
            return None
        scalar_type = self.limits.dtype.type
        return scalar_type(max(low, self.limits.min)), scalar_type(min(high, self.limits.max))

    def fit_values(self, data: np.ndarray) -> "Encoding":
        """This encoding if it suits the data; else its slope with a new intercept; else a new slope."""
        low, high = compute_value_range(data)
        peak = max(-low, high)
        if self.slope > 0 and (peak >= _MIN_PEAK_STEPS * self.slope or self._is_exact(data)):
            lowest, highest = (round((value - self.intercept) / self.slope) for value in (low, high))
            if self.limits.min <= lowest and highest <= self.limits.max:
                return self
            if not self.signed and lowest < 0 and highest - lowest <= self.limits.max:
                start = self.intercept + lowest * self.slope
                return replace(self, intercept=_round_to_decimal_string(start))
        return self.fit_range(low, high)

    def fit_range(self, low: float, high: float) -> "Encoding":
        """The smallest slope that covers `low` to `high`."""
        # Zero stays exactly zero, and PET allows no other intercept, so use one only for unsigned negatives.
        start = 0.0 if self.signed else _round_to_decimal_string(min(low, 0.0))
        extent = max(-low if self.signed else 0, high - start)
        return replace(self, slope=_round_to_decimal_string(extent / self.limits.max) or 1.0, intercept=start)

    def _is_exact(self, data: np.ndarray) -> bool:
        steps = (data - np.float32(self.intercept)) / np.float32(self.slope)
        return bool(np.abs(steps - np.rint(steps)).max() == 0)


def _round_to_decimal_string(number: float) -> float:
    """Nine digits always fit the 16 characters of a decimal string."""
    return float(f"{number:.9g}")


def format_decimal(number: float) -> str:
    return format_number_as_ds(float(number) + 0.0)


def count_required_bits(stored: np.ndarray) -> int:
    low, high = int(stored.min()), int(stored.max())
    return max(high, -low - 1).bit_length() + (stored.dtype.kind == "i")


def set_pixels(dataset: Dataset, stored: np.ndarray, bits: int, photometric: str) -> None:
    """Store (frames, rows, columns, samples) uncompressed."""
    _, dataset.Rows, dataset.Columns, dataset.SamplesPerPixel = stored.shape
    dataset.PhotometricInterpretation = photometric
    if photometric == "RGB":
        dataset.PlanarConfiguration = 0
        del dataset[_PALETTE_TAGS]
    dataset.BitsAllocated = 8 if bits <= 8 else 16 if bits <= 16 else 32
    dataset.BitsStored, dataset.HighBit = bits, bits - 1
    dataset.PixelRepresentation = int(stored.dtype.kind == "i")
    narrowed = stored.astype(f"<{stored.dtype.kind}{dataset.BitsAllocated // 8}", copy=False)
    dataset.add_new("PixelData", "OB" if bits <= 8 else "OW", narrowed.tobytes())
