"""The stored values of a result, and its rescale, padding and window attributes."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
from pydicom import Dataset
from pydicom.uid import ParametricMapStorage

from fastdiff.errors import InputError
from fastdiff.scans.formats.dicom.classes import UNSCALED_CLASSES, is_converted_to_ct
from fastdiff.scans.formats.dicom.frames import NewFrame
from fastdiff.scans.formats.dicom.headers import MAPPINGS, Frame, is_dose, is_enhanced
from fastdiff.scans.formats.dicom.pixels import Encoding, format_decimal
from fastdiff.scans.scan import Scan, is_padding
from fastdiff.scans.values import compute_value_range

_IDENTITY = (1.0, 0.0)
_SOFT_TISSUE_HU = (40, 400)  # centre and width
# Predictions undershoot zero slightly. More than this fraction of the peak is signal, and is not clipped.
_MAX_UNDERSHOOT = 0.1
_MIN_WHOLE_PEAK = 1000  # whole steps would be too coarse for a translation that peaks lower, as SUV does
_WINDOW_SAMPLES = 100_000


def can_class_store(source: Frame, values: np.ndarray) -> bool:
    """Whether the source's image class has a way to store these values."""
    if not _has_fixed_intercept(source):
        return True
    encoding = _get_source_encoding(source).fit_values(_clip_undershoot(values, source))
    return encoding.intercept == 0 if is_dose(source.dataset) else encoding == _get_source_encoding(source)


def encode_frames(
    frames: Sequence[NewFrame], values: np.ndarray, scan: Scan, *, inherit: bool, one_file: bool
) -> None:
    """Give each frame its stored values and their attributes. With `inherit`, its source's header is kept."""
    sources = [frame.source if inherit else None for frame in frames]
    padding = None if scan.is_mask or scan.colour else scan.padding
    clipped = _clip_undershoot(values, sources[0]) if sources[0] and not scan.is_mask else values
    encodings = _choose_encodings(frames, sources, clipped, scan, may_sign=inherit or not one_file)
    # One file has one padding value.
    if one_file and len({encoding.to_stored_range(padding) for encoding in encodings}) > 1:
        encodings = [max(encodings, key=lambda encoding: encoding.slope).fit_values(values)] * len(frames)
    if scan.is_mask and (encodings[0].slope, encodings[0].intercept) != _IDENTITY:
        raise InputError("DICOM images cannot hold labels of more than 16 bits; use .nii.gz")

    has_new_slope = len(set(encodings)) == 1 and sources[0] and encodings[0].slope != sources[0].scale[0]
    needs_window = scan.is_mask or scan.translated or has_new_slope or not inherit
    window = _choose_window(values, scan, padding) if needs_window and not scan.colour else None
    for frame, source, encoding in zip(frames, sources, encodings, strict=True):
        frame.stored = encoding.to_stored(values[frame.volume, frame.slice], padding)
        frame.changes |= _make_padding_attributes(encoding, padding, scan.inverted and inherit)
        if scan.colour:
            continue
        frame.changes |= _make_scale_attributes(encoding, source, scan)
        if window and not (source and is_dose(source.dataset)):
            frame.changes |= _make_window_attributes(window, encoding, frame.changes, source)


def _has_fixed_intercept(source: Frame) -> bool:
    return is_dose(source.dataset) or (
        source.get("SOPClassUID") in UNSCALED_CLASSES and source.scale == _IDENTITY
    )


def _clip_undershoot(values: np.ndarray, source: Frame) -> np.ndarray:
    """An unsigned class with no intercept has nothing below zero, and loses only ringing there."""
    if not _has_fixed_intercept(source) or source.get("PixelRepresentation"):
        return values
    low, high = compute_value_range(values)
    return values.clip(0) if -_MAX_UNDERSHOOT * high <= low < 0 else values


def _get_source_encoding(source: Frame) -> Encoding:
    bits = 32 if is_dose(source.dataset) and source.get("BitsAllocated") == 32 else 16
    return Encoding(*source.scale, bool(source.get("PixelRepresentation")), bits)


def _choose_encodings(
    frames: Sequence[NewFrame], sources: list[Frame | None], values: np.ndarray, scan: Scan, *, may_sign: bool
) -> list[Encoding]:
    """One encoding for all, unless the source needed one for each slice, as PET does.

    Multi-frame Secondary Capture is the class that may not be signed.
    """
    low, high = compute_value_range(values)
    # A translation has units of its own, but those of CT and PET are the same in every scan.
    first = sources[0]
    has_new_units = scan.translated and not (
        first and (first.get("Modality") in ("CT", "PT") or _has_fixed_intercept(first))
    )
    if first is None or scan.is_mask or has_new_units:
        signed = is_converted_to_ct(scan) or (may_sign and low < 0 and high <= np.iinfo(np.int16).max)
        identity = Encoding(*_IDENTITY, signed)
        is_small = (
            has_new_units
            and not (is_converted_to_ct(scan) or scan.is_mask or scan.colour)
            and high < _MIN_WHOLE_PEAK
        )
        return [identity.fit_range(low, high) if is_small else identity.fit_values(values)] * len(frames)
    source_encodings = [_get_source_encoding(source) for source in sources if source]
    if first.get("Modality") == "PT" and low < min(each.intercept for each in source_encodings):
        source_encodings = [
            replace(each, signed=True) for each in source_encodings
        ]  # PET allows no intercept
    if len(set(source_encodings)) == 1:
        return [source_encodings[0].fit_values(values)] * len(frames)
    return [
        each.fit_values(values[frame.volume, frame.slice])
        for each, frame in zip(source_encodings, frames, strict=True)
    ]


def _make_scale_attributes(encoding: Encoding, source: Frame | None, scan: Scan) -> dict[str, Any]:
    if source is None:
        return _make_rescale_attributes(
            encoding.slope, encoding.intercept, "HU" if is_converted_to_ct(scan) else "US"
        )
    if is_dose(source.dataset):
        return {"DoseGridScaling": format_decimal(encoding.slope)}
    # The source's stored value, as a function of the new one: gain × stored + offset.
    gain, offset = encoding.slope / source.scale[0], (encoding.intercept - source.scale[1]) / source.scale[0]
    changes: dict[str, Any] = {}
    rescale = encoding.slope, encoding.intercept
    has_same_units = not (scan.is_mask or scan.translated)
    if has_same_units and (mappings := source.get(MAPPINGS)):
        linear = [mapping for mapping in mappings if "RealWorldValueSlope" in mapping]
        changes[MAPPINGS] = [_rescale_mapping(mapping, gain, offset, encoding) for mapping in linear] or None
        if source.mapping:
            slope, intercept = source.rescale
            is_fixed = source.get("SOPClassUID") == ParametricMapStorage or (gain, offset) == _IDENTITY
            rescale = source.rescale if is_fixed else (slope * gain, intercept + slope * offset)
    if rescale != source.rescale:
        unit = "HU" if source.get("Modality") == "CT" else "US"
        is_implied = source.get("Modality") in ("CT", "PT") and not is_enhanced(source.dataset)
        changes |= _make_rescale_attributes(
            *rescale, source.get("RescaleType") or (None if is_implied else unit)
        )
    return changes


def _make_rescale_attributes(slope: float, intercept: float, unit: str | None) -> dict[str, Any]:
    return {
        "RescaleSlope": format_decimal(slope),
        "RescaleIntercept": format_decimal(intercept),
        "RescaleType": unit,
    }


def _rescale_mapping(source: Dataset, gain: float, offset: float, encoding: Encoding) -> Dataset:
    mapping = deepcopy(source)
    mapping.RealWorldValueIntercept = (
        source.get("RealWorldValueIntercept") or 0
    ) + source.RealWorldValueSlope * offset
    mapping.RealWorldValueSlope = source.RealWorldValueSlope * gain
    for end, limit in (("First", encoding.limits.min), ("Last", encoding.limits.max)):
        mapping.pop(f"DoubleFloatRealWorldValue{end}ValueMapped", None)
        mapping.add_new(f"RealWorldValue{end}ValueMapped", "SS" if encoding.signed else "US", int(limit))
    return mapping


def _make_padding_attributes(
    encoding: Encoding, padding: tuple[float, float] | None, inverted: bool
) -> dict[str, Any]:
    ends = encoding.to_stored_range(padding) if encoding.bits == 16 else None
    if ends is None:
        return {}
    value, limit = ends[::-1] if inverted else ends
    return {"PixelPaddingValue": value, "PixelPaddingRangeLimit": limit if limit != value else None}


def _choose_window(
    values: np.ndarray, scan: Scan, padding: tuple[float, float] | None
) -> tuple[float, float]:
    """Centre and width, in the scan's units."""
    if not scan.is_mask and (is_converted_to_ct(scan) or (scan.translated and scan.modality == "CT")):
        return _SOFT_TISSUE_HU
    sample = values.flat[:: values.size // _WINDOW_SAMPLES | 1]
    sample = sample[~is_padding(sample, padding)]
    low, high = np.percentile(sample, [0.1, 99.9]) if sample.size and not scan.is_mask else (0, 0)
    if low == high:
        low, high = compute_value_range(values)
    return (low + high) / 2, (high - low) or 1


def _make_window_attributes(
    window: tuple[float, float], encoding: Encoding, changes: dict[str, Any], source: Frame | None
) -> dict[str, Any]:
    """A window applies to rescaled values, which a real-world mapping may set apart from the scan's."""
    slope, intercept = source.rescale if source else _IDENTITY
    if "RescaleSlope" in changes:
        slope, intercept = float(changes["RescaleSlope"]), float(changes["RescaleIntercept"])
    gain = slope / encoding.slope
    centre, width = (window[0] - encoding.intercept) * gain + intercept, window[1] * abs(gain)
    return {
        "WindowCenter": format_decimal(round(centre, 9)),
        "WindowWidth": format_decimal(float(f"{width:.6g}")),
        "VOILUTFunction": "LINEAR_EXACT" if width < 2 else None,  # the default function takes 1 off the width
        **dict.fromkeys(("WindowCenterWidthExplanation", "VOILUTSequence")),
    }
