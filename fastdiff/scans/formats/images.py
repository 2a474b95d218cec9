"""Raster images: a PNG, a JPEG, a TIFF, or a directory of numbered ones."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg
from PIL import Image, ImageOps, PngImagePlugin

from fastdiff.errors import InputError
from fastdiff.scans.formats.checksums import make_corruption_error
from fastdiff.scans.formats.detection import (
    FORMAT_OF_SUFFIX,
    Format,
    get_scan_suffix,
    list_scan_files,
    require_file,
    sort_numbered_images,
    split_number,
)
from fastdiff.scans.formats.pixels import make_image_scan
from fastdiff.scans.formats.storage import (
    choose_storage_dtype,
    make_range_error,
    round_to_dtype,
    to_colour_bytes,
)
from fastdiff.scans.formats.tiff import reader as tiff
from fastdiff.scans.formats.tiff.calibration import Layout
from fastdiff.scans.formats.tiff.writer import write_stack
from fastdiff.scans.geometry import choose_axis, to_stack
from fastdiff.scans.scan import Scan, Source, check_size, format_shape, wrap_read_errors
from fastdiff.scans.values import choose_integer_dtype, compute_value_range

_STACK_SOFTWARE = "fastdiff stack"  # marks the slices of a directory that may be overwritten
_GREY_MODES = ("1", "L", "I", "I;16", "I;16B")
_TIFF_BYTE_ORDERS = (b"II", b"MM")
_JPEG_END = b"\xff\xd9"


@dataclass(frozen=True)
class _Numbering:
    """How the files of a stack are named and laid out."""

    prefix: str
    first: int
    digits: int
    suffix: str
    layout: Layout | None


def read_scan(path: Path) -> Scan:
    if path.is_dir():
        return _read_stack(path)
    scan = tiff.read_scan(path) if _is_tiff(path) else _read_png_or_jpeg(path)
    suffix = ".png" if FORMAT_OF_SUFFIX[get_scan_suffix(path)] is Format.JPEG else get_scan_suffix(path)
    return _from_source(scan, scan.source.format, suffix, scan.source.header)


def _is_tiff(path: Path) -> bool:
    """By its content, as images often have another format's suffix."""
    with path.open("rb") as stream:
        return stream.read(2) in _TIFF_BYTE_ORDERS


def _from_source(scan: Scan, image_format: Format, suffix: str, header: Any) -> Scan:
    """A stack with a calibration along all three axes has a voxel size, but no position in the patient."""
    layout = _get_layout(header)
    has_geometry = layout is not None and all(layout.calibration.spacing) and scan.voxels.shape[2] > 1
    peak = float(scan.data.max())
    return replace(
        scan, source=Source(image_format, suffix, has_geometry, header, has_origin=False, peak=peak)
    )


def _get_layout(header: Any) -> Layout | None:
    layout = header.layout if isinstance(header, _Numbering) else header
    return layout if isinstance(layout, Layout) else None


def _read_png_or_jpeg(path: Path) -> Scan:
    with Image.open(path, formats=["PNG", "JPEG"]) as image:
        image_format = Format.PNG if image.format == "PNG" else Format.JPEG
        check_size(path, image.size)
        if image_format is Format.PNG and getattr(image, "n_frames", 1) > 1:
            raise InputError(f"{path}: expected one image, got an animation; save its frames as a TIFF")
        if image.mode not in _GREY_MODES and any(";16" in str(tile.args) for tile in image.tile):
            raise InputError(
                f"{path}: expected 16-bit grey or 8-bit colour; 16-bit colour would lose its low bits"
            )
        try:
            image.verify()  # decoding alone ignores a PNG's checksums
        except (OSError, SyntaxError) as error:
            raise make_corruption_error(path, error) from error
    if image_format is Format.JPEG:
        _check_jpeg(path)
    with Image.open(path, formats=["PNG", "JPEG"]) as image:
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode in _GREY_MODES:
            scan = make_image_scan(path, np.array(image), colour=False)
        else:
            colour, samples = image.mode != "LA", np.array(image.convert("RGBA"))
            data, indices = samples[..., :3], np.array(image) if image.mode == "P" else None
            alpha = samples[..., 3] if image.mode in ("LA", "RGBA") else None
            scan = make_image_scan(
                path, data if colour else data[..., 0], colour=colour, alpha=alpha, indices=indices
            )
    return replace(scan, source=Source(image_format))


def _check_jpeg(path: Path) -> None:
    """JPEG has no checksum, but libjpeg detects invalid entropy-coded data. Pillow drops its warnings."""
    data = path.read_bytes()
    try:
        simplejpeg.decode_jpeg(data, colorspace="GRAY", min_height=1, min_width=1, strict=True)
    except ValueError as error:
        cause = str(error)
        if extraneous := re.search(r"(\d+) extraneous bytes before marker 0x(\w\w)", cause):
            # Cameras pad their headers, and the end of the image with zeros.
            is_padding = bytes(int(extraneous[1])) + _JPEG_END in data
            if not extraneous[2].startswith("d") or extraneous[2] in ("da", "db", "dd") or is_padding:
                return
        if cause.startswith(("Corrupt JPEG", "Premature end")):
            raise make_corruption_error(path, cause) from error


def _read_stack(directory: Path) -> Scan:
    files = sort_numbered_images(list_scan_files(directory))
    for before, after in pairwise(files):
        if int(split_number(after)[1]) != int(split_number(before)[1]) + 1:
            raise InputError(
                f"{directory}: a slice is missing or repeated between {before.name} and {after.name}"
            )
    pages: list[Scan] = []
    for file in files:
        with wrap_read_errors(file):
            require_file(file)
            pages.append(page := read_scan(file))
        if len(page.shape) != 2:
            raise InputError(f"{file}: expected one slice, got {format_shape(page.shape)}")
        if _format_pixel_type(page) != _format_pixel_type(pages[0]):
            raise InputError(
                f"{file}: expected slices of {_format_pixel_type(pages[0])}, got {_format_pixel_type(page)}"
            )
        check_size(directory, (*page.shape, len(files)))
    first, (prefix, number) = pages[0], split_number(files[0])
    data = np.moveaxis(np.stack([page.data for page in pages]), 0, 2)
    stack = replace(first, data=data, path=directory, palette_indices=_stack_labels(pages))
    numbering = _Numbering(prefix, int(number), len(number), first.source.suffix, first.source.header)
    return _from_source(stack, Format.IMAGE_STACK, "", numbering)


def _format_pixel_type(page: Scan) -> str:
    return f"{format_shape(page.data.shape)} {page.data.dtype}" + ", white is zero" * page.inverted


def _stack_labels(pages: list[Scan]) -> np.ndarray | None:
    labels = [page.palette_indices for page in pages]
    if all(indices is None for indices in labels) or (
        pages[0].colour and any(indices is None for indices in labels)
    ):
        return None
    return np.stack(
        [page.data if indices is None else indices for page, indices in zip(pages, labels, strict=True)], 2
    )


def write_scan(scan: Scan, path: Path) -> None:
    dtype = choose_storage_dtype(scan)
    if scan.colour:
        stored = to_colour_bytes(scan)
    elif dtype:
        stored = round_to_dtype(scan.data, dtype)
    elif scan.data.dtype.kind == "f":
        stored = scan.data
    else:
        stored = scan.data.astype(choose_integer_dtype(*compute_value_range(scan.data)))
    stack = np.moveaxis(to_stack(scan.with_data(stored), choose_axis(scan)), 2, -1)
    volumes, slices = stack.shape[:2]
    match FORMAT_OF_SUFFIX.get(get_scan_suffix(path)):
        case Format.TIFF:
            _write_file(scan, stack, path)
        case _ if volumes > 1:
            raise InputError("PNG and image stacks cannot hold a 4-D scan; use .tif or .nii.gz")
        case Format.PNG if slices > 1:
            raise InputError(f"PNG holds one slice, not {slices}; use .tif or .nii.gz")
        case Format.PNG if dtype is None:
            raise make_range_error(scan, "PNG", ".tif or .npy")
        case Format.PNG:
            _write_file(scan, stack, path)
        case _:
            names: _Numbering = scan.source.header
            path.mkdir()
            for n in range(slices):
                name = f"{names.prefix}{names.first + n:0{names.digits}}{names.suffix if dtype else '.tif'}"
                _write_file(scan, stack[:, n : n + 1], path / name, _STACK_SOFTWARE)


def _write_file(scan: Scan, stack: np.ndarray, path: Path, software: str = "fastdiff") -> None:
    """`stack` is (volumes, slices, rows, columns, samples)."""
    if FORMAT_OF_SUFFIX[get_scan_suffix(path)] is Format.PNG:
        png_info = PngImagePlugin.PngInfo()
        png_info.add_text("Software", software)
        pixels = stack[0, 0] if scan.colour else stack[0, 0, :, :, 0]
        Image.fromarray(np.ascontiguousarray(pixels)).save(path, pnginfo=png_info)
        return
    write_stack(scan, stack, _get_layout(scan.source.header), path, software)


def is_fastdiff_slice(path: Path) -> bool:
    """Whether fastdiff wrote this image as a slice of a stack."""
    with suppress(InputError), wrap_read_errors(path):
        if _is_tiff(path):
            return tiff.read_software_tag(path) == _STACK_SOFTWARE
        with Image.open(path) as image:
            return image.info.get("Software") == _STACK_SOFTWARE
    return False
