"""Files to arrays with geometry and back; pairing of sets; intensity windows. Knows no model."""

from fastdiff.scans.discovery import find
from fastdiff.scans.foreground import find_foreground
from fastdiff.scans.formats.detection import has_scan_suffix
from fastdiff.scans.geometry import Axis, align, choose_axis, from_stack, resample_to_even_spacing, to_stack
from fastdiff.scans.intensity import Intensity, choose_intensity, suggest_intensity
from fastdiff.scans.io import (
    check_replaceable,
    choose_result_suffix,
    describe_scan,
    list_source_files,
    read,
    write,
)
from fastdiff.scans.scan import MAX_VOXELS, Scan
from fastdiff.scans.values import as_mask, list_mask_labels, require_finite

__all__ = [
    "MAX_VOXELS",
    "Axis",
    "Intensity",
    "Scan",
    "align",
    "as_mask",
    "check_replaceable",
    "choose_axis",
    "choose_intensity",
    "choose_result_suffix",
    "describe_scan",
    "find",
    "find_foreground",
    "from_stack",
    "has_scan_suffix",
    "list_mask_labels",
    "list_source_files",
    "read",
    "require_finite",
    "resample_to_even_spacing",
    "suggest_intensity",
    "to_stack",
    "write",
]
