"""DICOM images: a file, a series of files, or an enhanced multi-frame file."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pydicom.pixels import apply_color_lut, apply_modality_lut

from fastdiff.errors import InputError
from fastdiff.scans.formats.detection import Format, has_scan_suffix, list_scan_files
from fastdiff.scans.formats.dicom.classes import can_keep_class
from fastdiff.scans.formats.dicom.decoding import decode_frames
from fastdiff.scans.formats.dicom.derived import write_images
from fastdiff.scans.formats.dicom.grid import build_image_grid
from fastdiff.scans.formats.dicom.headers import (
    Frame,
    is_cine,
    is_segmentation,
    read_frames,
    suppress_warnings,
)
from fastdiff.scans.formats.dicom.segmentation import read_segmentation, write_segmentation
from fastdiff.scans.formats.sidecars import parse_thickness
from fastdiff.scans.scan import Scan, Source, check_size, format_shape, is_padding
from fastdiff.scans.values import choose_integer_dtype, compute_value_range


@suppress_warnings()
def read_scan(path: Path) -> Scan:
    files = (
        [file for file, scan_format in list_scan_files(path).items() if scan_format is Format.DICOM]
        if path.is_dir()
        else [path]
    )
    frames = read_frames(path, files)
    header = frames[0].dataset
    if is_segmentation(header):
        return read_segmentation(path, frames)
    if "MOSAIC" in (header.get("ImageType") or ""):
        raise InputError(f"{path}: is a mosaic of many slices in each image; convert it with dcm2niix first")

    grid = build_image_grid(path, frames)
    values = _read_physical_values(path, frames, grid.slices)
    thickness = parse_thickness(grid.first.get("SliceThickness"))
    source = Source(
        Format.DICOM,
        "" if path.is_dir() else ".dcm",
        grid.has_geometry,
        grid,
        slice_thickness=thickness,
        peak=float(values.max()),
    )
    scan = grid.to_scan(values, path, source)
    scan.padding = None if scan.colour else _find_padding_range(values, grid.slices)
    scan.modality = header.get("Modality") or None
    scan.inverted = header.get("PhotometricInterpretation") == "MONOCHROME1"
    scan.storage_range = (0, 255) if scan.colour and scan.data.dtype == np.uint8 else None
    return scan


def _read_physical_values(path: Path, frames: Sequence[Frame], slices: list[list[Frame]]) -> np.ndarray:
    """(volumes, slices, rows, columns, samples), as integers where the rescale allows: half the memory."""
    header = frames[0].dataset
    frame_shape = (header.Rows, header.Columns, 3 if frames[0].is_colour else 1)
    check_size(path, (header.Columns, header.Rows, len(frames)))
    indices = {frame: (volume, n) for n, group in enumerate(slices) for volume, frame in enumerate(group)}
    rescales = {frame: frame.scale for frame in frames}
    is_whole = all(slope == 1 and intercept.is_integer() for slope, intercept in rescales.values())
    dtype = np.float32 if not is_whole or "PixelData" not in header else np.int16
    values = np.empty((len(slices[0]), len(slices), *frame_shape), np.uint8 if frame_shape[2] > 1 else dtype)

    for frame, stored in decode_frames(frames):
        if frame.has_palette:
            stored = _apply_palette(stored, frame)
        if np.atleast_3d(stored).shape != frame_shape:
            raise InputError(
                f"{frame.file}: expected {format_shape(frame_shape[:2])} pixels like {frames[0].file.name}, "
                f"got {format_shape(stored.shape)}"
            )
        slope, intercept = rescales[frame]
        if _has_table(frame):
            stored, slope, intercept = apply_modality_lut(stored, frame.dataset), 1.0, 0.0
        if values.dtype.kind == "f":
            values[indices[frame]] = np.atleast_3d(stored) * np.float64(slope) + intercept
            continue
        low, high = compute_value_range(stored)
        required_dtype = np.promote_types(
            values.dtype, choose_integer_dtype(low + intercept, high + intercept)
        )
        values = values.astype(required_dtype, copy=False)
        # The sum is known to fit, so any wrapping of its terms cancels.
        offset = np.array(int(intercept)).astype(required_dtype)
        np.add(
            np.atleast_3d(stored), offset, out=values[indices[frame]], dtype=required_dtype, casting="unsafe"
        )
    return values


def _apply_palette(indices: np.ndarray, frame: Frame) -> np.ndarray:
    """8-bit RGB. Some 16-bit palettes use only the low byte."""
    table = apply_color_lut(np.arange(2**frame.dataset.BitsStored, dtype=indices.dtype), frame.dataset)
    return (table[:, :3] >> (8 if table.max() > 255 else 0)).astype(np.uint8)[indices]


def _has_table(frame: Frame) -> bool:
    return "ModalityLUTSequence" in frame.dataset and not frame.mapping


def _find_padding_range(values: np.ndarray, slices: list[list[Frame]]) -> tuple[float, float] | None:
    """The physical range of the padding. Where slices differ, the range of all, if it holds nothing else."""
    ranges = {
        (v, n): _get_frame_padding(frame) for n, group in enumerate(slices) for v, frame in enumerate(group)
    }
    stated = set(ranges.values())
    if not (ends := [end for frame_range in stated if frame_range for end in frame_range]):
        return None
    union = min(ends), max(ends)
    for index, frame_range in ranges.items():
        if (
            frame_range != union
            and (is_padding(values[index], union) != is_padding(values[index], frame_range)).any()
        ):
            return None
    return union


def _get_frame_padding(frame: Frame) -> tuple[float, float] | None:
    for prefix in ("", "Float", "DoubleFloat"):
        ends = [frame.get(f"{prefix}PixelPadding{end}") for end in ("Value", "RangeLimit")]
        stored = np.array([end for end in ends if isinstance(end, int | float)])
        if not stored.size or not np.isfinite(stored).all():
            continue
        if not prefix:  # scanners often type it as unsigned beside signed pixels, or the reverse
            stored = stored.astype(np.int16 if frame.get("PixelRepresentation") else np.uint16)
        slope, intercept = frame.scale
        physical = (
            apply_modality_lut(stored, frame.dataset) if _has_table(frame) else stored * slope + intercept
        )
        return compute_value_range(physical.astype(np.float32))
    return None


def can_stay_one_file(scan: Scan) -> bool:
    """A volume of another modality than its multi-frame source becomes a series, which more programs read."""
    return (
        scan.voxels.shape[2:4] == (1, 1) or can_keep_class(scan) or is_cine(scan.source.header.first.dataset)
    )


@suppress_warnings()
def write_scan(scan: Scan, path: Path) -> None:
    is_one_volume = scan.voxels.shape[3] == 1  # a SEG holds no time series
    if scan.is_mask and is_one_volume and scan.source.format is Format.DICOM and has_scan_suffix(path):
        write_segmentation(scan, path)
    else:
        write_images(scan, path)
