"""Checks on a scan's values: finite, a label map, representable as integers."""

import numpy as np

from fastdiff.errors import InputError
from fastdiff.scans.formats.detection import Format
from fastdiff.scans.scan import Scan
from fastdiff.scans.smoothed_masks import find_smoothed_foreground

MAX_LABELS = 255
_MAX_LABEL_VALUE = 2**31 - 1
# A label saved through a float32 scale factor comes back this close to its integer.
_LABEL_ROUNDING = 1e-3


def compute_value_range(data: np.ndarray) -> tuple[float, float]:
    return float(data.min()), float(data.max())


def require_finite(scan: Scan) -> None:
    if scan.data.dtype.kind == "f" and not np.isfinite(compute_value_range(scan.data)).all():
        count = np.count_nonzero(~np.isfinite(scan.data))
        raise InputError(f"{scan.label}: expected finite values; {count:,} voxels are NaN or infinite")


def is_whole(data: np.ndarray) -> bool:
    return data.dtype.kind != "f" or bool((np.rint(data) == data).all())


def choose_integer_dtype(low: float, high: float) -> type[np.integer]:
    """The smallest of the integer types that every format can store."""
    dtypes: tuple[type[np.integer], ...] = (np.uint8, np.int16, np.uint16, np.int32)
    return next(
        (dtype for dtype in dtypes if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max), np.int64
    )


def list_mask_labels(scan: Scan) -> np.ndarray:
    """The sorted labels of a mask, background included."""
    return _extract_label_map(scan)[1]


def as_mask(scan: Scan) -> Scan:
    """The scan as a checked, grey, integer label map."""
    values, labels = _extract_label_map(scan)
    integers = np.rint(values) if values.dtype.kind == "f" else values
    return scan.with_data(integers.astype(choose_integer_dtype(labels[0], labels[-1]), copy=False), mask=True)


def _get_label_values(scan: Scan) -> np.ndarray:
    if scan.palette_indices is not None:
        return scan.palette_indices
    if not scan.colour:
        return scan.data
    if (scan.data != scan.data[..., :1]).any():
        raise InputError(f"{scan.label}: expected a mask with one label per pixel, got a colour image")
    return scan.data[..., 0]


def _extract_label_map(scan: Scan) -> tuple[np.ndarray, np.ndarray]:
    """The values, made binary again if smoothing had made them grey, and their sorted labels."""
    values = _get_label_values(scan)
    require_finite(scan)
    flat = values.ravel(order="K")
    # Masks are long runs of one label, so sorting only the start of each run is many times faster.
    distinct = np.unique(np.append(flat[1:][flat[1:] != flat[:-1]], flat[0])).astype(np.float64)
    invalid = distinct[
        (np.abs(distinct - distinct.round()) > _LABEL_ROUNDING) | (abs(distinct) > _MAX_LABEL_VALUE)
    ]
    if invalid.size:
        raise InputError(
            f"{scan.label}: expected a mask of integer labels, got values such as {invalid[0]:g}"
        )
    labels = np.unique(distinct.round()).astype(np.int64)
    # A scan that is marked as a mask was created from labels, or is already validated.
    is_jpeg = scan.source.format is Format.JPEG
    if not scan.is_mask and (foreground := find_smoothed_foreground(values, labels, is_jpeg, scan.label)):
        values = (values > foreground / 2) * choose_integer_dtype(0, foreground)(foreground)
        labels = np.unique(compute_value_range(values)).astype(np.int64)
    if np.count_nonzero(labels) > MAX_LABELS:
        raise InputError(
            f"{scan.label}: expected a mask of at most {MAX_LABELS} labels, got {labels.size:,} different "
            "values. Is it an image?"
        )
    return values, labels
