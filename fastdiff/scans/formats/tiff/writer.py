"""Writing plain, ImageJ and OME TIFF."""

import io
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from fastdiff.scans.formats.detection import Format, get_scan_stem
from fastdiff.scans.formats.tiff.calibration import Calibration, Layout
from fastdiff.scans.formats.units import get_unit_name
from fastdiff.scans.geometry import choose_axis, get_stack_spacing
from fastdiff.scans.scan import Scan

_IMAGEJ_TYPES = ("uint8", "uint16", "float32")
_OME_SYMBOLS = {"um": "µm", "inch": "in", "angstrom": "Å"}


def write_stack(
    scan: Scan, stack: np.ndarray, source_layout: Layout | None, path: Path, software: str
) -> None:
    """Write `stack`, of shape (volumes, slices, rows, columns, samples), with the calibration of `scan`."""
    layout = source_layout or Layout()
    calibration = replace(layout.calibration, spacing=_get_known_spacing(scan, source_layout))
    inverted = source_layout is not None and scan.inverted and not scan.is_mask
    hyperstack = stack[:, :, None] if layout.fourth_axis == "T" else stack.swapaxes(0, 1)[None]
    data, axes = (hyperstack, "TZCYXS") if scan.colour else (hyperstack[..., 0], "TZCYX")
    photometric = "rgb" if scan.colour else "miniswhite" if inverted else "minisblack"

    is_ome = layout.is_ome or get_scan_stem(path).lower().endswith(".ome")
    # ImageJ would read an absent slice spacing as 1 unit.
    lacks_depth = stack.shape[1] > 1 and any(calibration.spacing) and calibration.spacing[2] is None
    options: dict[str, Any]
    if not (is_ome or layout.is_imagej or any(calibration.spacing) or len(stack) > 1):
        data, options = data[0, :, 0], {"metadata": None}
    elif (
        is_ome or stack.dtype.name not in _IMAGEJ_TYPES or inverted or (lacks_depth and not layout.is_imagej)
    ):
        options = {"ome": True, "metadata": {"axes": axes} | _format_ome_calibration(calibration)}
    else:
        down, across, _ = ((size or calibration.unit) / calibration.unit for size in calibration.spacing)
        metadata = {"axes": axes} | _format_imagej_calibration(calibration)
        options = {"imagej": True, "resolution": (1 / across, 1 / down), "metadata": metadata}
    # tifffile writes to a real file through NumPy, which can miss a full disk.
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, data, software=software, photometric=photometric, **options)
    path.write_bytes(buffer.getvalue())


def _get_known_spacing(scan: Scan, source_layout: Layout | None) -> tuple[float | None, ...]:
    """The spacing between rows, columns and slices, or None where the source states none."""
    depth, down, across = get_stack_spacing(scan, choose_axis(scan)).tolist()
    if source_layout:
        is_known = [size is not None for size in source_layout.calibration.spacing]
    else:
        is_default = scan.source.format is Format.ARRAY and np.allclose([depth, down, across], 1)
        has_geometry = scan.source.has_geometry and not is_default
        has_depth = has_geometry and len(scan.shape) > 2 and scan.slice_positions is None
        is_known = [has_geometry or not np.allclose([down, across], 1)] * 2 + [has_depth]
    return tuple(size if known else None for size, known in zip((down, across, depth), is_known, strict=True))


def _format_ome_calibration(calibration: Calibration) -> dict[str, Any]:
    unit_name = get_unit_name(calibration.unit)
    metadata: dict[str, Any] = {}
    for axis, size in zip("YXZ", calibration.spacing, strict=True):
        if size:
            metadata[f"PhysicalSize{axis}"] = size / calibration.unit
            metadata[f"PhysicalSize{axis}Unit"] = _OME_SYMBOLS.get(unit_name, unit_name)
    if calibration.frame_interval:
        metadata |= {"TimeIncrement": calibration.frame_interval, "TimeIncrementUnit": "s"}
    return metadata


def _format_imagej_calibration(calibration: Calibration) -> dict[str, Any]:
    depth = calibration.spacing[2]
    metadata = {
        "unit": any(calibration.spacing) and get_unit_name(calibration.unit),
        "spacing": depth and depth / calibration.unit,
        "finterval": calibration.frame_interval,
    }
    return {key: value for key, value in metadata.items() if value}
