"""DICOM SEG: a label map as one binary segment for each label."""

import re
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
from pydicom import Dataset
from pydicom.uid import CTImageStorage, SecondaryCaptureImageStorage

from fastdiff import __version__
from fastdiff.errors import InputError
from fastdiff.scans.formats.detection import Format
from fastdiff.scans.formats.dicom.decoding import decode_frames
from fastdiff.scans.formats.dicom.grid import Grid, Planes, build_segmentation_grid
from fastdiff.scans.formats.dicom.headers import Frame
from fastdiff.scans.formats.dicom.identity import (
    ARTIFICIAL_INTELLIGENCE,
    DESCRIPTION,
    MANUFACTURER,
    NewSeries,
    create_uid,
    make_item,
)
from fastdiff.scans.formats.dicom.pixels import format_decimal
from fastdiff.scans.formats.dicom.provenance import (
    copy_context,
    describe_lossy_compression,
    make_instance_references,
    make_reference,
)
from fastdiff.scans.formats.sidecars import parse_thickness
from fastdiff.scans.scan import MAX_VOXELS, Scan, Source
from fastdiff.scans.values import choose_integer_dtype, list_mask_labels

# Segments must be numbered 1, 2, 3..., so labels such as 1, 2, 4 are stored in the segment labels.
_SEGMENT_NAME = "Label {}"
_NAMED_LABEL = re.compile(_SEGMENT_NAME.format(r"(-?\d+)"))


def read_segmentation(path: Path, frames: Sequence[Frame]) -> Scan:
    header = frames[0].dataset
    grid = build_segmentation_grid(path, frames)
    labels = {frame.file: _map_segments_to_labels(frame.dataset) for frame in frames if frame.index == 0}
    all_labels = [label for file_labels in labels.values() for label in file_labels.values()]
    dtype = choose_integer_dtype(min(all_labels), max(all_labels))
    values = np.zeros((1, len(grid.slices), header.Rows, header.Columns, 1), dtype)
    planes = {frame: values[0, n, ..., 0] for n, group in enumerate(grid.slices) for frame in group}
    for frame, stored in decode_frames(frames):
        plane, inside = planes[frame], stored > 0
        if header.SegmentationType == "LABELMAP":
            plane[inside] = stored[inside]
        elif (
            header.SegmentationType == "FRACTIONAL" and (stored[inside] < header.MaximumFractionalValue).any()
        ):
            raise InputError(f"{path}: expected a mask of labels, got a SEG of probabilities")
        elif plane[inside].any():
            raise InputError(f"{path}: its segments overlap, so they form no map of one label per voxel")
        else:
            plane[inside] = labels[frame.file][frame.get("ReferencedSegmentNumber")]
    # A new SEG must refer to the images, which this one's header does not replace.
    scan = grid.to_scan(values, path, Source(Format.DICOM_SEG, ".nii.gz", grid.has_geometry, grid))
    scan.is_mask = True
    return scan


def _map_segments_to_labels(header: Dataset) -> dict[int, int]:
    labels = {}
    for segment in header.SegmentSequence:
        named = segment.get("SegmentAlgorithmName") == MANUFACTURER and _NAMED_LABEL.fullmatch(
            segment.SegmentLabel
        )
        labels[segment.SegmentNumber] = int(named[1]) if named else segment.SegmentNumber
    return labels


def write_segmentation(scan: Scan, path: Path) -> None:
    grid: Grid = scan.source.header
    planes = Planes.from_scan(scan)
    values = planes.values
    if not planes.is_on_grid(grid):
        raise InputError("a DICOM SEG must have the grid of its source; use .nii.gz")

    labels = [int(label) for label in list_mask_labels(scan) if label] or [1]
    segments = np.zeros(values.shape[1:4], np.uint8)
    for number, label in enumerate(labels, 1):
        segments[values[0, ..., 0] == label] = number

    try:
        segmentation = _build_segmentation(grid, segments, labels)
    except (AttributeError, KeyError, ValueError) as error:
        raise InputError(f"the header of {scan.label} allows no DICOM SEG ({error}); use .nii.gz") from error
    copy_context(grid.first, segmentation)
    if laterality := segmentation.get("Laterality"):
        segmentation.ImageLaterality = laterality
    segmentation.pop("Laterality", None)  # a SEG may not state it for the series
    segmentation.update(describe_lossy_compression(scan))
    segmentation.save_as(path, enforce_file_format=True)


def _build_segmentation(grid: Grid, segments: np.ndarray, labels: list[int]) -> Dataset:
    import highdicom  # slow to load, and reading does without it

    series = NewSeries()
    sources = _make_placeholders(grid, series)
    segmentation = highdicom.seg.Segmentation(
        source_images=sources,
        pixel_array=segments,
        segmentation_type="BINARY",
        segment_descriptions=[_describe_segment(*numbered) for numbered in enumerate(labels, 1)],
        series_instance_uid=series.uid,
        series_number=series.get_series_number(grid.first.dataset),
        series_description=f"{MANUFACTURER} mask",
        content_description=DESCRIPTION,
        sop_instance_uid=create_uid(),
        instance_number=1,
        manufacturer=MANUFACTURER,
        manufacturer_model_name=MANUFACTURER,
        software_versions=__version__,
        device_serial_number="none",
        # With its empty frames, a SEG has its source's shape even when read alone.
        omit_empty_frames=grid.positions is None and segments.size * len(labels) > MAX_VOXELS,
    )
    frames = {source.SOPInstanceUID: frame for source, (frame,) in zip(sources, grid.slices, strict=True)}
    _replace_references(segmentation, frames)
    if not grid.has_geometry:
        segmentation.PatientOrientation = grid.first.get("PatientOrientation")
    else:
        _set_plane_geometry(segmentation, grid)
    return segmentation


def _set_plane_geometry(segmentation: Dataset, grid: Grid) -> None:
    """The source's exact orientation, and the spacing of its positions unless they are uneven."""
    shared = segmentation.SharedFunctionalGroupsSequence[0]
    shared.PlaneOrientationSequence[0].ImageOrientationPatient = grid.first.get("ImageOrientationPatient")
    measures = shared.PixelMeasuresSequence[0]
    measures.pop("SpacingBetweenSlices", None)
    if grid.positions is None:
        across, down, step = grid.affine[:3, :3].T
        normal = np.cross(across, down)
        measures.SpacingBetweenSlices = f"{abs(step @ normal) / np.linalg.norm(normal):.9g}"


def _make_placeholders(grid: Grid, series: NewSeries) -> list[Dataset]:
    """For each slice, a single-frame header with a temporary UID and only the source's geometry.

    highdicom rejects much that real headers hold: anonymised dates, per-frame spacing, rounded cosines.
    """
    first = grid.first
    common = make_item(
        SOPClassUID=CTImageStorage if grid.has_geometry else SecondaryCaptureImageStorage, Modality="OT"
    )
    common.SpecificCharacterSet = "ISO_IR 192"  # UTF-8 holds any name
    common.SeriesInstanceUID = first.get("SeriesInstanceUID") or create_uid()
    for keyword in ("Rows", "Columns", "StudyInstanceUID", "PositionReferenceIndicator"):
        setattr(common, keyword, first.get(keyword))
    if spacing := first.get("PixelSpacing") or ([1, 1] if grid.has_geometry else None):
        common.PixelSpacing = spacing
    if grid.has_geometry:
        common.FrameOfReferenceUID = first.get("FrameOfReferenceUID")
        left, _, right = np.linalg.svd(np.array(first.get("ImageOrientationPatient"), float).reshape(2, 3))
        common.ImageOrientationPatient = [*map(format_decimal, (left @ right[:2]).ravel())]  # orthonormal
        thickness = parse_thickness(first.get("SliceThickness"))
        common.SliceThickness = format_decimal(thickness or float(np.linalg.norm(grid.affine[:3, 2])))
    series.add_required(common, has_position=grid.has_geometry)

    headers = [make_item(SOPInstanceUID=create_uid()) for _ in grid.slices]
    for header, (frame,) in zip(headers, grid.slices, strict=True):
        header.update(common)
        header.file_meta = frame.dataset.file_meta
        if grid.has_geometry:
            header.ImagePositionPatient = frame.get("ImagePositionPatient")
    return headers


def _replace_references(segmentation: Dataset, frames: dict[str, Frame]) -> None:
    """Refer to the source's frames, which are keyed by the UIDs of their placeholders."""
    for groups in segmentation.PerFrameFunctionalGroupsSequence:
        # highdicom shares these items between the segments of a slice.
        groups["DerivationImageSequence"] = deepcopy(groups["DerivationImageSequence"])
        (reference,) = groups.DerivationImageSequence[0].SourceImageSequence
        reference.update(make_reference(frames[reference.ReferencedSOPInstanceUID], with_frame_number=True))
    instances = make_instance_references(list(frames.values()))
    segmentation.SourceImageSequence = instances
    segmentation.ReferencedSeriesSequence[0].ReferencedInstanceSequence = instances


def _describe_segment(number: int, label: int) -> Any:
    import highdicom

    # The model does not know what its labels mean.
    tissue = highdicom.sr.CodedConcept("85756007", "SCT", "Tissue")
    family = highdicom.sr.CodedConcept(*ARTIFICIAL_INTELLIGENCE)
    return highdicom.seg.SegmentDescription(
        segment_number=number,
        segment_label=_SEGMENT_NAME.format(label),
        segmented_property_category=tissue,
        segmented_property_type=tissue,
        algorithm_type="AUTOMATIC",
        algorithm_identification=highdicom.AlgorithmIdentificationSequence(MANUFACTURER, family, __version__),
    )
