"""The voxel size and frame interval in ImageJ's and OME's metadata."""

from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

from fastdiff.scans.formats.units import parse_length_unit

_SECONDS_BY_UNIT = {"ms": 1e-3, "msec": 1e-3, "s": 1.0, "sec": 1.0, "min": 60.0, "h": 3600.0, "hour": 3600.0}


@dataclass(frozen=True)
class Calibration:
    """Lengths are in millimetres, and None if the file does not state them."""

    spacing: tuple[float | None, ...] = (None, None, None)  # between rows, columns and slices
    unit: float = 1.0  # the length unit of the file
    frame_interval: float | None = None  # in seconds


@dataclass(frozen=True)
class Layout:
    """The container and axes of a source, which its result reuses."""

    is_ome: bool = False
    is_imagej: bool = False
    fourth_axis: str = "T"  # or "C", for channels
    calibration: Calibration = Calibration()


def parse_imagej_calibration(
    metadata: dict[str, Any], resolution: tuple[float, float], slice_count: int
) -> Calibration:
    """Without ImageJ's `unit`, the resolution is for printing and is ignored."""
    interval = _to_seconds(metadata.get("finterval"), metadata.get("tunit", "s"))
    unit_name = str(metadata.get("unit", ""))
    if not (unit := parse_length_unit(unit_name)):
        return Calibration(frame_interval=interval)
    across, down = (1 / (pixels or 1) for pixels in resolution)
    # ImageJ omits a spacing of 1. A unit of inches without one is the print resolution that it imported.
    depth = metadata.get("spacing") or (slice_count > 1 and unit != parse_length_unit("inch"))
    spacing = tuple(
        abs(float(size)) * (parse_length_unit(str(metadata.get(key, unit_name))) or unit) or None
        for size, key in ((down, "yunit"), (across, "unit"), (depth, "zunit"))
    )
    return Calibration(spacing, unit, interval)


def parse_ome_calibration(xml: Any) -> Calibration:
    pixels = ElementTree.fromstring(xml).find(".//{*}Pixels")
    fields = {} if pixels is None else pixels.attrib
    units = [parse_length_unit(fields.get(f"PhysicalSize{axis}Unit", "um")) or 0 for axis in "YXZ"]
    sizes = [float(fields.get(f"PhysicalSize{axis}", 0)) for axis in "YXZ"]
    spacing = tuple(size * unit or None for size, unit in zip(sizes, units, strict=True))
    interval = _to_seconds(fields.get("TimeIncrement"), fields.get("TimeIncrementUnit", "s"))
    return Calibration(spacing, next((u for u, s in zip(units, spacing, strict=True) if s), 1.0), interval)


def _to_seconds(value: Any, unit: Any) -> float | None:
    return float(value or 0) * _SECONDS_BY_UNIT.get(str(unit).lower(), 0) or None
