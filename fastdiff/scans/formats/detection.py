"""The supported formats, and their detection from a path."""

import os
import re
from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path

from fastdiff.errors import InputError, raise_all


class Format(StrEnum):
    NIFTI = "NIfTI"
    ANALYZE = "Analyze or NIfTI pair"
    MGH = "MGH"
    NRRD = "NRRD"
    METAIMAGE = "MetaImage"
    PNG = "PNG"
    TIFF = "TIFF"
    JPEG = "JPEG"
    NUMPY = "NumPy"
    DICOM = "DICOM"
    DICOM_SEG = "DICOM SEG"
    IMAGE_STACK = "directory of 2-D images"
    ARRAY = "array"


SUFFIXES = {
    Format.NIFTI: (".nii.gz", ".nii"),
    Format.ANALYZE: (".hdr.gz", ".img.gz", ".hdr", ".img"),
    Format.MGH: (".mgz", ".mgh", ".mgh.gz"),
    Format.NRRD: (".nrrd", ".nhdr"),
    Format.METAIMAGE: (".mha", ".mhd"),
    Format.PNG: (".png",),
    Format.TIFF: (".tif", ".tiff"),
    Format.JPEG: (".jpg", ".jpeg"),
    Format.NUMPY: (".npy",),
    Format.DICOM: (".dcm", ".dicom", ".ima"),
}
FORMAT_OF_SUFFIX = {suffix: scan_format for scan_format, suffixes in SUFFIXES.items() for suffix in suffixes}
IMAGE_2D_FORMATS = (Format.PNG, Format.TIFF, Format.JPEG)

_DICOM_PREAMBLE_BYTES = 128
_NUMBERED = re.compile(r"(.*?)(\d+)", re.DOTALL)


def get_scan_suffix(path: str | Path) -> str:
    """The lower-case suffix that names a format, or "" if there is none."""
    name = Path(path).name.lower()
    return next((suffix for suffix in FORMAT_OF_SUFFIX if name.endswith(suffix)), "")


def has_scan_suffix(path: str | Path) -> bool:
    """Whether the path's name ends in the suffix of a format."""
    return bool(get_scan_suffix(path))


def get_scan_stem(path: Path) -> str:
    return path.name[: len(path.name) - len(get_scan_suffix(path))]


def detect_file_format(path: Path) -> Format | None:
    """The format of an existing file, or None if it is not a scan. DICOM files often have no suffix."""
    if suffix := get_scan_suffix(path):
        return FORMAT_OF_SUFFIX[suffix]
    if path.name.upper() == "DICOMDIR":
        return None
    if path.exists() and not path.is_file():
        return None  # opening a pipe would block
    with path.open("rb") as stream:
        stream.seek(_DICOM_PREAMBLE_BYTES)
        return Format.DICOM if stream.read(4) == b"DICM" else None


def find_analyze_files(path: Path) -> dict[str, Path]:
    """The existing header, image and SPM orientation files of a pair. Each may be gzipped or not."""
    path_suffix = path.name[len(get_scan_stem(path)) :]
    files = {}
    for part, suffix in {"header": ".hdr", "image": ".img", "mat": ".mat"}.items():
        cased = suffix.upper() if path_suffix[:4].isupper() else suffix
        suffixes = (
            [path_suffix]
            if path_suffix.lower().startswith(suffix)
            else [cased + path_suffix[4:], cased, f"{cased}.gz"]
        )
        if matches := [
            file
            for candidate in suffixes
            if (file := path.with_name(get_scan_stem(path) + candidate)).is_file()
        ]:
            files[part] = matches[0]
    return files


def is_broken_link(path: Path) -> bool:
    return path.is_symlink() and not path.exists()


def format_open_error(path: Path, error: OSError | None = None) -> str:
    if os.path.islink(path) and not isinstance(error, PermissionError):  # noqa: PTH114
        return f"{path}: is a broken link to {path.readlink()}"
    return f"{path}: cannot be opened: {error.strerror if error else 'it is not a file'}"


def require_file(path: Path) -> None:
    if not path.is_file():
        raise InputError(
            format_open_error(path) if os.path.lexists(path) else f"{path}: no such file or directory"
        )


def list_visible_entries(directory: Path) -> list[Path]:
    """The root of a disk has a lost+found that only its owner can open."""
    try:
        return sorted(e for e in directory.iterdir() if not e.name.startswith(".") and e.name != "lost+found")
    except OSError as error:
        raise InputError(format_open_error(directory, error)) from error


def detect_formats(entries: Iterable[Path]) -> dict[Path, Format]:
    """The formats of the scan files among `entries`. An unreadable file is never skipped.

    If its suffix names a format, it fails when it is read. Otherwise it might be any scan, and fails here.
    """
    files, messages = {}, []
    for entry in entries:
        try:
            if not entry.is_dir() and (scan_format := detect_file_format(entry)):
                files[entry] = scan_format
        except OSError as error:
            messages.append(format_open_error(entry, error))
    raise_all(messages)
    return files


def list_scan_files(directory: Path) -> dict[Path, Format]:
    """The non-hidden scan files directly in `directory`, with their formats."""
    return detect_formats(list_visible_entries(directory))


def split_number(path: Path) -> tuple[str, str]:
    """The prefix and the final digits of a stem: ("IXI-7_", "012") for IXI-7_012.png."""
    match = _NUMBERED.fullmatch(get_scan_stem(path))
    return (match[1], match[2]) if match else (get_scan_stem(path), "")


def sort_numbered_images(files: dict[Path, Format]) -> list[Path]:
    """The files in numeric order if they are images that differ only in a final number, else none."""
    prefixes = {split_number(file)[0] for file in files}
    if len(prefixes) == 1 and all(
        scan_format in IMAGE_2D_FORMATS and split_number(file)[1] for file, scan_format in files.items()
    ):
        return sorted(files, key=lambda file: int(split_number(file)[1]))
    return []
