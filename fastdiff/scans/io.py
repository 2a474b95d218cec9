"""Reading and writing any format. Each format's module, and so its library, loads on first use."""

import importlib
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import numpy as np

from fastdiff.errors import InputError
from fastdiff.files import is_nonempty_directory, reject_existing, stage_output, wrap_write_errors
from fastdiff.scans.formats.bids import make_sidecar_files
from fastdiff.scans.formats.detection import (
    FORMAT_OF_SUFFIX,
    IMAGE_2D_FORMATS,
    Format,
    detect_file_format,
    find_analyze_files,
    get_scan_stem,
    get_scan_suffix,
    list_scan_files,
    require_file,
    sort_numbered_images,
)
from fastdiff.scans.formats.itk.header import read_header
from fastdiff.scans.formats.sidecars import read_sidecars
from fastdiff.scans.formats.storage import choose_storage_dtype
from fastdiff.scans.geometry import choose_axis, resample_to_even_spacing
from fastdiff.scans.scan import Scan, format_shape, wrap_read_errors
from fastdiff.scans.values import as_mask, compute_value_range

_MODULES = {
    Format.NIFTI: "nifti",
    Format.ANALYZE: "nifti",
    Format.MGH: "mgh",
    Format.NRRD: "itk.reader",
    Format.METAIMAGE: "itk.reader",
    Format.NUMPY: "npy",
    Format.DICOM: "dicom.series",
    **dict.fromkeys((*IMAGE_2D_FORMATS, Format.IMAGE_STACK), "images"),
}
_VOLUME_FORMATS = (Format.NIFTI, Format.MGH, Format.ANALYZE, Format.NRRD, Format.METAIMAGE)
_SUFFIX_LIST = ", ".join(FORMAT_OF_SUFFIX)
# File managers create these in the directories that they display.
_FILE_MANAGER_FILES = (".DS_Store", "Thumbs.db")


def _import_format_module(scan_format: Format) -> ModuleType:
    """Each has `read_scan(path) -> Scan` and `write_scan(scan, path)`."""
    return importlib.import_module(f"fastdiff.scans.formats.{_MODULES[scan_format]}")


def read(path: str | Path) -> Scan:
    """Read a file, a directory of one DICOM series, or a directory of numbered images."""
    path = Path(path).expanduser()
    with wrap_read_errors(path):
        scan = _import_format_module(_detect_stored_format(path)).read_scan(path)
        if scan.source.format in _VOLUME_FORMATS:
            sidecars = read_sidecars(path, scan.voxels.shape[3], scan.affine)
            scan.source = replace(scan.source, sidecars=sidecars, slice_thickness=sidecars.slice_thickness)
            scan.modality = sidecars.modality
        return scan


def _detect_stored_format(path: Path) -> Format:
    if path.is_dir():
        files = list_scan_files(path)
        if Format.DICOM in files.values():
            return Format.DICOM
        if sort_numbered_images(files):
            return Format.IMAGE_STACK
        raise InputError(f"{path}: expected a directory of one DICOM series or of numbered images")
    require_file(path)
    if scan_format := detect_file_format(path):
        return scan_format
    raise InputError(f"{path}: expected a DICOM file or one of {_SUFFIX_LIST}")


def write(scan: Scan, path: str | Path, *, overwrite: bool = False) -> Path:
    """Write atomically, in the format that the suffix names.

    With no suffix, `path` becomes a directory: an image stack if the source was one, else a DICOM series.
    """
    path = Path(path).expanduser()
    scan_format = _choose_output_format(scan, path)
    if scan.is_mask:
        scan = as_mask(scan)
    if scan_format in _VOLUME_FORMATS:
        scan = resample_to_even_spacing(scan)
    (check_replaceable if overwrite else reject_existing)(path)
    with stage_output(path, replace_directory=overwrite and path.is_dir()) as staging_path:
        try:
            _import_format_module(scan_format).write_scan(scan, staging_path)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
        _stage_sidecars(scan, path, staging_path.parent)
        for name in {entry.name for entry in staging_path.parent.iterdir()} - {staging_path.name}:
            if overwrite:
                _reject_shared_data_file(path, path.parent / name, scan.path)
            else:
                reject_existing(path.parent / name)
    return path


def _stage_sidecars(scan: Scan, path: Path, staging_directory: Path) -> None:
    """a.nii and a.nii.gz share a.bval, so an equal sidecar is kept and another scan's is never replaced."""
    for name, content in make_sidecar_files(scan, path).items():
        if (existing := path.with_name(name)).is_file():
            if existing.read_bytes() == content:
                continue
            for other in list_scan_files(path.parent):
                if other.name != path.name and get_scan_stem(other) == get_scan_stem(path):
                    raise InputError(f"{path}: would replace {name}, which belongs to {other.name}")
        (staging_directory / name).write_bytes(content)


def _choose_output_format(scan: Scan, path: Path) -> Format:
    scan_format = FORMAT_OF_SUFFIX.get(get_scan_suffix(path))
    if scan_format is Format.JPEG:
        raise InputError(f"{path}: JPEG would change the values; use .png")
    if scan_format:
        return scan_format
    # A series' directory is often named with dots, but for any other source this is a mistyped suffix.
    if scan.source.suffix and path.suffix[1:2].isalpha() and not path.is_dir():
        raise InputError(
            f"{path}: expected no suffix (a DICOM series) or one of {_SUFFIX_LIST}; got {path.suffix}"
        )
    return Format.IMAGE_STACK if scan.source.format is Format.IMAGE_STACK else Format.DICOM


def check_replaceable(path: str | Path) -> None:
    """Raise if `write` would reject this path in spite of `overwrite`.

    A directory is replaced only if it holds exactly one series or image stack that fastdiff wrote.
    """
    path = Path(path).expanduser()
    with wrap_write_errors(path):
        if os.path.lexists(path) and path.is_dir() == bool(get_scan_suffix(path)):
            old, new = ("directory", "file") if path.is_dir() else ("file", "directory")
            raise InputError(f"{path}: is a {old}, so it is not overwritten by a {new}")
        if is_nonempty_directory(path) and not _is_earlier_result(path):
            raise InputError(
                f"{path}: is not just one series or stack that fastdiff made, so it is not overwritten"
            )


def _is_earlier_result(directory: Path) -> bool:
    files = list_scan_files(directory)
    if set(directory.iterdir()) - {directory / name for name in _FILE_MANAGER_FILES} != set(files):
        return False
    if set(files.values()) == {Format.DICOM}:
        from fastdiff.scans.formats.dicom.identity import is_fastdiff_series

        return is_fastdiff_series(files)
    return bool(sort_numbered_images(files)) and all(
        map(_import_format_module(Format.IMAGE_STACK).is_fastdiff_slice, files)
    )


def _reject_shared_data_file(path: Path, data: Path, source: Path | None) -> None:
    """a.mhd and a.nhdr both keep their voxels in a.raw, and any header may name any file."""
    if not os.path.lexists(data):
        return
    headers = [file for file in path.parent.iterdir() if get_scan_suffix(file) in (".mhd", ".nhdr")]
    for header in (*headers, *filter(None, [source])):
        files: set[Path] = set()
        with suppress(InputError):
            files = {file.resolve() for file in list_source_files(header)}
        if data.resolve() in files and path.resolve() not in files:
            raise InputError(f"{path}: would replace {data.name}, which holds the voxels of {header}")


def list_source_files(path: str | Path) -> list[Path]:
    """The files that store the scan at `path`. No pixels are read."""
    path = Path(path).expanduser()
    with wrap_read_errors(path):
        match _detect_stored_format(path):
            case Format.IMAGE_STACK:
                return list(list_scan_files(path))
            case Format.DICOM if path.is_dir():
                return [
                    file for file, scan_format in list_scan_files(path).items() if scan_format is Format.DICOM
                ]
            case Format.NRRD | Format.METAIMAGE:
                return [path, *read_header(path).data_files]
            case Format.ANALYZE:
                return list(find_analyze_files(path).values())
    return [path]


def choose_result_suffix(scan_or_path: Scan | str | Path, mask: bool = False) -> str:
    """The suffix that a result takes by default; "" stands for a directory.

    Given the result itself, this is ".tif" where PNG could not hold its values, or ".npy" for colour.
    """
    if isinstance(scan_or_path, Scan):
        scan = scan_or_path
        scan_format, suffix, mask = scan.source.format, scan.source.suffix, mask or scan.is_mask
        if (suffix == ".png" or scan.colour) and not mask and choose_storage_dtype(scan) is None:
            return ".npy" if scan.colour else ".tif"
        if (
            scan_format is Format.DICOM
            and not mask
            and not _import_format_module(scan_format).can_stay_one_file(scan)
        ):
            return ""
        if scan_format is Format.DICOM and len(scan.shape) == 4:
            return suffix  # a SEG holds one volume
    else:
        path = Path(scan_or_path).expanduser()
        with wrap_read_errors(path):
            scan_format = _detect_stored_format(path)
        file_suffix = {Format.JPEG: ".png", Format.DICOM: ".dcm"}.get(scan_format, get_scan_suffix(path))
        suffix = "" if path.is_dir() else file_suffix
    return ".dcm" if mask and scan_format is Format.DICOM else suffix


def describe_scan(scan: Scan) -> dict[str, str]:
    """Human-readable metadata, without patient identifiers."""
    metadata = {"format": str(scan.source.format)}
    if scan.modality:
        metadata["modality"] = scan.modality
    metadata["shape"] = format_shape(scan.shape) + (", colour" if scan.colour else "")
    spacing = scan.spacing if scan.source.has_geometry else scan.spacing[:2]
    has_spacing = scan.source.has_geometry or set(spacing) != {1}
    metadata["spacing"] = (
        " × ".join(f"{step:.4g}" for step in spacing) + " mm" if has_spacing else "not stored"
    )
    if scan.source.has_orientation:
        from nibabel.orientations import aff2axcodes

        if scan.slice_positions is not None:
            gaps = np.diff(scan.slice_positions) * scan.spacing[2]
            metadata["spacing"] += f" (uneven slices, {gaps.min():.4g} to {gaps.max():.4g} mm apart)"
        metadata["orientation"] = "".join(aff2axcodes(scan.affine))
        metadata["slice axis"] = choose_axis(scan)
    else:
        metadata["orientation"] = "not stored"
    low, high = compute_value_range(scan.data)
    metadata["range"] = f"{low:g} to {high:g}" if np.isfinite([low, high]).all() else "holds NaN or infinity"
    return metadata
