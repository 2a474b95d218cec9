"""Writing an image result as DICOM: its frames, their geometry, and the files that hold them."""

from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
from pydicom.uid import SecondaryCaptureImageStorage

from fastdiff.errors import InputError
from fastdiff.scans.formats.detection import has_scan_suffix
from fastdiff.scans.formats.dicom.classes import (
    EIGHT_BIT_CLASSES,
    can_keep_class,
    create_header,
    get_source_grid,
)
from fastdiff.scans.formats.dicom.frames import NewFrame, describe_frames
from fastdiff.scans.formats.dicom.grid import Grid, Planes
from fastdiff.scans.formats.dicom.headers import is_cine, is_dose, is_enhanced
from fastdiff.scans.formats.dicom.identity import NewSeries, copy_inheritable
from fastdiff.scans.formats.dicom.pixels import count_required_bits, format_decimal, set_pixels
from fastdiff.scans.formats.dicom.private import copy_private_tags
from fastdiff.scans.formats.dicom.provenance import add_source_references, describe_lossy_compression
from fastdiff.scans.formats.dicom.scaling import can_class_store, encode_frames
from fastdiff.scans.formats.storage import choose_storage_dtype, round_to_dtype, to_colour_bytes
from fastdiff.scans.scan import LPS_TO_RAS, Scan
from fastdiff.scans.values import require_finite

_MAX_SKEW = 1e-4  # the cosine between rows and columns that validators accept
_PLANE_KEYWORDS = ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "SliceThickness")


def write_images(scan: Scan, path: Path) -> None:
    require_finite(scan)
    grid = get_source_grid(scan)
    values, inherit = _convert_to_source_depth(scan, grid)
    planes = Planes.from_scan(scan.with_data(values))
    inherit = inherit and grid is not None and can_class_store(grid.first, planes.values)
    on_grid = grid is not None and planes.is_on_grid(grid)
    frames = _list_frames_in_source_order(planes, grid)
    files = _group_by_file(frames, grid, inherit=inherit, one_file=has_scan_suffix(path))

    # Of a SEG too, a result keeps the patient and the study.
    first = scan.source.header.first if isinstance(scan.source.header, Grid) else None
    is_multi_frame = len(files) < len(frames)
    template = None if inherit else create_header(scan, first, multi_frame=is_multi_frame)
    needs_16_bits = template is not None and template.SOPClassUID != SecondaryCaptureImageStorage
    needs_plane = needs_16_bits and template is not None and "FrameIncrementPointer" not in template
    is_2d = len(frames) == 1 or (first is not None and is_cine(first.dataset))
    has_position = scan.source.has_geometry or needs_plane or not is_2d
    regridded = has_position and not (on_grid and scan.source.has_geometry)
    if regridded:
        _set_plane_geometry(frames, planes, scan.super_resolved)
    if not inherit:
        _copy_planes(
            frames,
            float(np.linalg.norm(planes.affine[:3, 2])),
            numbered=has_position and len(planes.values) > 1,
            multi_frame=is_multi_frame,
        )
    elif regridded:
        _update_pet_indices(frames, len(planes.indices))
    encode_frames(frames, planes.values, scan, inherit=inherit, one_file=is_multi_frame)

    bits = 8 if scan.colour else _choose_bits_stored(frames, grid if inherit else None, is_wide=needs_16_bits)
    is_inverted = (
        scan.inverted and not scan.is_mask and (inherit or not scan.translated) and not needs_16_bits
    )
    photometric = "RGB" if scan.colour else "MONOCHROME1" if is_inverted else "MONOCHROME2"
    series, lossy_compression = NewSeries(), describe_lossy_compression(scan)
    for count, (number, file_frames) in enumerate(
        zip(_choose_instance_numbers(files, on_grid), files, strict=True), 1
    ):
        sources = [frame.source or first for frame in file_frames]
        if sources[0] and inherit:
            header = copy_inheritable(sources[0].dataset)
            if not (scan.is_mask or scan.translated):
                copy_private_tags(sources[0].dataset, header)
        else:
            header = create_header(scan, first, multi_frame=is_multi_frame)
        header.update(lossy_compression)
        describe_frames(header, file_frames, inherit=inherit, regridded=regridded)
        series.add_required(header, has_position=has_position)
        series.add_instance(header, number)
        add_source_references(header, sources)
        set_pixels(header, np.stack([frame.stored for frame in file_frames]), bits, photometric)
        file = path if has_scan_suffix(path) else path / f"{count:05}.dcm"
        file.parent.mkdir(exist_ok=True)
        header.save_as(file, enforce_file_format=True)


def _convert_to_source_depth(scan: Scan, grid: Grid | None) -> tuple[np.ndarray, bool]:
    """The values, as bytes where colour or the source's class requires it, and whether that class applies."""
    keeps_class = grid is not None and can_keep_class(scan)
    if scan.colour:
        return to_colour_bytes(scan), keeps_class
    source = grid.first if grid and keeps_class else None
    if not source or source.get("SOPClassUID") not in EIGHT_BIT_CLASSES or source.get("BitsAllocated") != 8:
        return scan.data, keeps_class
    if choose_storage_dtype(replace(scan, storage_range=(0, 255))) is np.uint8:
        return round_to_dtype(scan.data, np.uint8), True
    return scan.data, False


def _list_frames_in_source_order(planes: Planes, grid: Grid | None) -> list[NewFrame]:
    """The result's frames, as their nearest sources follow one another by instance and frame number."""
    indices = list(product(*map(range, planes.values.shape[:2])))
    if grid is None:
        return [NewFrame(volume, n, None) for volume, n in indices]
    positions = [
        np.linalg.solve(grid.affine, planes.get_origin(n))[2] * grid.has_geometry
        for n in range(len(planes.indices))
    ]
    nearest = [grid.slices[np.abs(grid.indices - index).round(6).argmin()] for index in positions]
    frames = [NewFrame(volume, n, nearest[n][min(volume, len(nearest[n]) - 1)]) for volume, n in indices]
    direction = -1 if grid.slices[-1][0].order < grid.first.order else 1
    return sorted(frames, key=lambda f: (f.source and f.source.order, f.volume, direction * f.slice))


def _group_by_file(
    frames: list[NewFrame], grid: Grid | None, *, inherit: bool, one_file: bool
) -> list[list[NewFrame]]:
    """A file for each of a multi-frame source's, else one for each frame."""
    source = grid.first.dataset if grid else None
    is_multi_frame = source is not None and (
        is_enhanced(source) or is_dose(source) or "SliceVector" in source
    )
    if source is not None and is_cine(source):
        return [frames]
    if one_file:
        if len(frames) > 1 and not is_multi_frame:
            raise InputError(
                "a DICOM series is a directory with a file for each slice; give a name with no suffix"
            )
        return [frames]
    by_file: dict[Path | int, list[NewFrame]] = {}
    for n, frame in enumerate(frames):
        by_file.setdefault(
            frame.source.file if frame.source and inherit and is_multi_frame else n, []
        ).append(frame)
    return list(by_file.values())


def _choose_instance_numbers(files: list[list[NewFrame]], on_grid: bool) -> list[int]:
    """The source's instance numbers if they are unique per file, else 1, 2, 3..."""
    numbers = [file_frames[0].get("InstanceNumber") for file_frames in files]
    is_kept = on_grid and None not in numbers and len(set(numbers)) == len(files)
    return [int(number) for number in numbers] if is_kept else list(range(1, len(files) + 1))


def _set_plane_geometry(frames: list[NewFrame], planes: Planes, super_resolved: bool) -> None:
    lps = LPS_TO_RAS @ planes.affine
    spacing = np.linalg.norm(lps[:3, :2], axis=0)
    across, down = (lps[:3, :2] / spacing).T
    if abs(across @ down) > _MAX_SKEW:
        raise InputError(
            "DICOM cannot hold slices whose rows and columns are not at right angles; use .nii.gz"
        )
    gaps = np.gradient(planes.indices) if len(planes.indices) > 1 else np.ones(1)
    steps = abs(lps[:3, 2] @ np.cross(across, down)) * gaps
    for frame in frames:
        frame.changes |= {
            "ImagePositionPatient": [*map(format_decimal, (LPS_TO_RAS @ planes.get_origin(frame.slice))[:3])],
            "ImageOrientationPatient": [*map(format_decimal, (*across, *down))],
            "PixelSpacing": [*map(format_decimal, spacing[::-1])],
            "SpacingBetweenSlices": format_decimal(steps[frame.slice]),
            "SliceThickness": (not super_resolved and frame.get("SliceThickness"))
            or format_decimal(steps[frame.slice]),
            **dict.fromkeys(("SliceLocation", "ImagesInAcquisition")),
        }


def _copy_planes(frames: list[NewFrame], spacing: float, *, numbered: bool, multi_frame: bool) -> None:
    """A header of a new class inherits no attribute of a frame, so each one is a change."""
    for frame in frames:
        frame.changes |= {keyword: frame.get(keyword) for keyword in _PLANE_KEYWORDS}
        if not frame.changes["ImagePositionPatient"]:
            frame.changes["ImagerPixelSpacing"] = frame.get("ImagerPixelSpacing")
        elif not frame.changes["SliceThickness"]:
            # Only the single-frame classes allow an empty thickness.
            frame.changes["SliceThickness"] = format_decimal(spacing) if multi_frame else ""
        if numbered:
            frame.changes["TemporalPositionIndex" if multi_frame else "AcquisitionNumber"] = frame.volume + 1


def _update_pet_indices(frames: list[NewFrame], slices: int) -> None:
    """ImageIndex counts through the slices of each time frame, in the source's direction."""
    by_slice = sorted((frame for frame in frames if frame.volume == 0), key=lambda frame: frame.slice)
    descends = (by_slice[0].get("ImageIndex") or 0) > (by_slice[-1].get("ImageIndex") or 0)
    for frame in frames:
        if frame.get("ImageIndex") is not None:
            number = slices - frame.slice if descends else frame.slice + 1
            frame.changes["ImageIndex"] = frame.volume * slices + number
        if frame.get("NumberOfSlices") is not None:
            frame.changes["NumberOfSlices"] = slices


def _choose_bits_stored(frames: list[NewFrame], grid: Grid | None, *, is_wide: bool) -> int:
    """The source's depth if the values and their padding fit it."""
    full = 8 * frames[0].stored.itemsize
    preferred = int(grid.first.get("BitsStored") or full) if grid else full if is_wide else 8
    padding = [value for frame in frames for value in frame.changes.values() if isinstance(value, np.integer)]
    needed = max(
        count_required_bits(np.asarray(values)) for values in (*(frame.stored for frame in frames), *padding)
    )
    return preferred if needed <= preferred <= full else full
