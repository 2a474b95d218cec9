"""Conversion of float results to the integer types of PNG, TIFF and DICOM."""

import numpy as np

from fastdiff.errors import InputError
from fastdiff.scans.formats.detection import Format
from fastdiff.scans.scan import Scan
from fastdiff.scans.values import compute_value_range, is_whole

# Below this peak, fractions carry information (probabilities, standard deviations) and are not rounded.
_MIN_PEAK = 32
# Predictions overshoot the storage range slightly. More than this fraction of the span implies other units.
_MAX_OVERSHOOT = 0.1


def choose_storage_dtype(scan: Scan) -> type[np.integer] | None:
    """The 8- or 16-bit type that holds an image's values after rounding, if there is one."""
    low, high = compute_value_range(scan.data)
    has_storage = scan.storage_range is not None and not scan.is_mask
    has_integer_source = has_storage or scan.colour or scan.source.format is Format.DICOM
    may_round = has_integer_source and high >= min(_MIN_PEAK, scan.source.peak / 4)
    if not np.isfinite([low, high]).all() or not (may_round or is_whole(scan.data)):
        return None
    tolerance = max(0.5, _MAX_OVERSHOOT * (high - low)) if has_storage else 0.5
    dtypes: list[type[np.integer]] = [np.uint8, np.uint16]
    if scan.colour:
        dtypes = [np.uint8]
    elif has_storage and scan.storage_range != (0, 255):
        dtypes = [np.uint16]
    return next(
        (dtype for dtype in dtypes if -tolerance < low and high < np.iinfo(dtype).max + tolerance), None
    )


def round_to_dtype(data: np.ndarray, dtype: type[np.integer]) -> np.ndarray:
    if data.dtype == dtype:
        return data
    limits = np.iinfo(dtype)
    return np.rint(data, dtype=np.float32).clip(limits.min, limits.max).astype(dtype)


def make_range_error(scan: Scan, storage: str, advice: str) -> InputError:
    low, high = compute_value_range(scan.data)
    return InputError(f"{storage} cannot hold these values ({low:g} to {high:g}); use {advice}")


def to_colour_bytes(scan: Scan) -> np.ndarray:
    if choose_storage_dtype(scan) is None:
        raise make_range_error(scan, "8-bit colour", ".npy")
    return round_to_dtype(scan.data, np.uint8)
