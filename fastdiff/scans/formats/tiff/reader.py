"""Reading TIFF images, stacks and hyperstacks."""

import logging
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from fastdiff.errors import InputError
from fastdiff.scans.formats.checksums import make_corruption_error
from fastdiff.scans.formats.detection import Format
from fastdiff.scans.formats.pixels import make_image_scan
from fastdiff.scans.formats.tiff.calibration import Layout, parse_imagej_calibration, parse_ome_calibration
from fastdiff.scans.scan import Scan, Source, check_size, format_shape, make_image_affine
from fastdiff.scans.values import choose_integer_dtype, compute_value_range

_GREY = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
_ALPHA = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_BYTE_STREAMS = (COMPRESSION.LZW, COMPRESSION.DEFLATE, COMPRESSION.ADOBE_DEFLATE, COMPRESSION.PACKBITS)
_MAX_PAGE_SEARCH_BYTES = 2**26
_IMAGEJ_STRAIGHT_LINE, _IMAGEJ_NO_FUNCTION = 0, 20
# By Orientation tag: whether to swap rows and columns, and then which of them to reverse.
_TO_DISPLAY = {2: (0, [1]), 3: (0, [0, 1]), 4: (0, [0]), 5: (1, []), 6: (1, [1]), 7: (1, [0, 1]), 8: (1, [0])}
# tifffile logs these warnings, like its errors, and continues with zeros or fewer pages.
_DATA_LOSS_WARNINGS = re.compile(
    r"(OME|ImageJ) series|failed to reshape|segments|ignoring predictor|contains no pages"
)


def read_scan(path: Path) -> Scan:
    with _reject_logged_corruption(path), _open_tiff(path) as file:
        series = [part for part in file.series if not part.keyframe.is_reduced] or file.series
        page = series[0].keyframe
        _check_last_page(path, file)
        data, axes = _read_pixels(path, file, series)
        imagej = file.imagej_metadata or {}
        if page.photometric not in _GREY and "S" not in axes and page.colormap is None:
            raise make_corruption_error(path, "it has neither colours nor a palette")
        data, fourth_axis = _reorder_axes(path, data, axes)
        if file.is_ome:
            calibration = parse_ome_calibration(file.ome_metadata)
        else:
            calibration = parse_imagej_calibration(imagej, page.resolution, data.shape[2])
        swap, reverse = _TO_DISPLAY.get(page.tags.valueof("Orientation", 1), (0, []))
        if swap:
            down, across, depth = calibration.spacing
            data, calibration = data.swapaxes(0, 1), replace(calibration, spacing=(across, down, depth))
        scan = _convert_samples(path, np.flip(data, tuple(reverse)), page, imagej)
        layout = Layout(file.is_ome, file.is_imagej, fourth_axis, calibration)
    spacing = [size or 1.0 for size in calibration.spacing]
    scan.affine = make_image_affine(*spacing[:2]) * [1, 1, spacing[2], 1]
    scan.inverted = page.photometric == PHOTOMETRIC.MINISWHITE and page.bitspersample > 1
    scan.source = Source(Format.TIFF, header=layout)
    return scan


@contextmanager
def _reject_logged_corruption(path: Path) -> Iterator[None]:
    thread, causes = threading.get_ident(), []

    def capture_record(record: logging.LogRecord) -> bool:
        if record.thread != thread:
            return True
        message = record.getMessage()
        # An editor may keep a description of the shape that is no longer true. The pages then decide.
        if "shaped series" not in message and (
            record.levelno >= logging.ERROR or _DATA_LOSS_WARNINGS.search(message)
        ):
            causes.append(re.sub(r"^<.*?> ", "", message))
        return False

    logger = logging.getLogger("tifffile")
    logger.addFilter(capture_record)
    try:
        yield
    except Exception:
        if not causes:
            raise
    finally:
        logger.removeFilter(capture_record)
    if causes:
        raise make_corruption_error(path, causes[0])


def _open_tiff(path: Path) -> tifffile.TiffFile:
    """A file that is one part of a data set is read alone: no other file is opened."""
    file = tifffile.TiffFile(path, is_mmstack=False, is_ndtiff=False)
    if len(set(re.findall(r"urn:uuid:[\w-]+", file.ome_metadata or ""))) > 1:
        file.close()
        return tifffile.TiffFile(path, is_mmstack=False, is_ndtiff=False, is_ome=False)
    return file


def _read_pixels(path: Path, file: tifffile.TiffFile, series: list[Any]) -> tuple[np.ndarray, str]:
    if len(series) == 1:
        check_size(path, series[0].shape)
        _check_strips(path, series[0].pages)
        return series[0].asarray(), series[0].axes
    # Pages that were appended one by one are each a series of their own.
    pages = [page.aspage() for page in file.pages]
    pages = [page for page in pages if not page.is_reduced]
    page_types = {(page.shape, page.dtype, page.photometric) for page in pages}
    if (
        file.is_ome
        or len(page_types) > 1
        or any(len(part.shape) > len(pages[0].shape) + 1 for part in series)
    ):
        listing = ", ".join(f"{format_shape(part.shape)} {part.dtype}" for part in series[:4])
        raise InputError(
            f"{path}: expected one image or pages of equal shape, got {len(series)} images: {listing}"
        )
    check_size(path, (len(pages), *pages[0].shape))
    _check_strips(path, pages)
    return np.stack([page.asarray() for page in pages]), "I" + pages[0].axes


def _check_last_page(path: Path, file: tifffile.TiffFile) -> None:
    """Zeros over the link to the next page look like the end. Search for that page's ImageWidth entry."""
    if file.pages.first.compression == COMPRESSION.NONE or file.pages.first.subifds:
        return
    last, stream = file.pages[-1].aspage(), file.filehandle
    entry_offset = last.tags["ImageWidth"].offset
    stream.seek(entry_offset)
    entry = stream.read(file.tiff.tagsize)
    stream.seek(max(entry_offset + 1, last.dataoffsets[-1] + last.databytecounts[-1]))
    if entry in stream.read(_MAX_PAGE_SEARCH_BYTES):
        raise make_corruption_error(path, f"the link to page {len(file.pages) + 1} is lost")


def _check_strips(path: Path, pages: Any) -> None:
    """LZW, PackBits and tags have no checksum, but corruption usually changes the decoded length."""
    for page in filter(None, pages):
        key, stream = page.keyframe, page.parent.filehandle
        if not all(page.dataoffsets) or not all(page.databytecounts):
            raise make_corruption_error(path, "a strip of pixels is missing")
        if key.compression in _BYTE_STREAMS and key.fillorder == 1 and not key.is_tiled:
            decompress = tifffile.TIFF.DECOMPRESSORS[key.compression]
            rows, columns, samples = key.shaped[2:]
            row_bytes = -(-columns * samples * key.bitspersample // 8)
            strips = -(-rows // key.rowsperstrip)
            for strip, index in stream.read_segments(page.dataoffsets, page.databytecounts):
                # Some writers pad the last strip to the height of the others.
                row_count = min(key.rowsperstrip, rows - index % strips * key.rowsperstrip)
                if len(decompress(strip)) not in (row_count * row_bytes, key.rowsperstrip * row_bytes):
                    raise make_corruption_error(path, "a strip of pixels has the wrong length")


def _reorder_axes(path: Path, data: np.ndarray, axes: str) -> tuple[np.ndarray, str]:
    """(rows, columns, slices, volumes, samples), and what the volumes are.

    With no Z, the slices are the innermost axis that is not said to be time or channels.
    """
    if "Y" not in axes or "X" not in axes:
        raise InputError(f"{path}: expected rows and columns, got axes {axes}")
    others = [n for n, name in enumerate(axes) if name not in "YXS" and data.shape[n] > 1]
    slices = [n for n in others if axes[n] == "Z"] or [n for n in others if axes[n] not in "TC"][-1:]
    volumes = [n for n in others if n not in slices]
    if len(volumes) > 1:
        raise InputError(
            f"{path}: expected at most one axis besides Z, Y and X; got {axes} of {format_shape(data.shape)}"
        )
    groups = [
        [axes.index("Y")],
        [axes.index("X")],
        slices,
        volumes,
        [n for n, a in enumerate(axes) if a == "S"],
    ]
    order = [n for group in groups for n in group]
    shape = [data.shape[group[0]] if group else 1 for group in groups]
    fourth_axis = "T" if volumes and axes[volumes[0]] != "C" else "C"
    return np.moveaxis(data, order, range(len(order))).reshape(shape), fourth_axis


def _convert_samples(path: Path, data: np.ndarray, page: Any, imagej: dict[str, Any]) -> Scan:
    """White-is-zero values are kept as stored: in masks from ImageJ and tifffile they are the labels."""
    is_jpeg = page.photometric == PHOTOMETRIC.YCBCR and page.compression == COMPRESSION.JPEG
    colour = page.photometric == PHOTOMETRIC.RGB or is_jpeg
    if not colour and page.photometric not in (*_GREY, PHOTOMETRIC.PALETTE):
        raise InputError(
            f"{path}: expected grey, RGB or a palette, got {getattr(page.photometric, 'name', '?')}"
        )
    if colour and data.dtype != np.uint8:
        raise InputError(
            f"{path}: expected grey or 8-bit colour, got {data.dtype} colour. If these are slices, save them "
            "with photometric='minisblack'"
        )
    sample_count = 3 if colour else 1
    has_alpha = data.shape[4] > sample_count and bool(page.extrasamples) and page.extrasamples[0] in _ALPHA
    if not colour and not has_alpha and data.shape[4] > 1:
        if data.shape[3] > 1:
            raise InputError(f"{path}: expected at most one axis besides Z, Y and X; got times and samples")
        data = data.swapaxes(3, 4)
    while data.ndim > 3 and data.shape[-2] == 1:
        data = data[..., 0, :]
    alpha = data[..., sample_count] if has_alpha else None
    if colour:
        return make_image_scan(path, data[..., :3], colour=True, alpha=alpha)
    # ImageJ saves the table through which grey values are displayed as a palette.
    if page.photometric == PHOTOMETRIC.PALETTE and not imagej:
        colours = page.colormap.T >> (8 if page.colormap.max() > 255 else 0)
        indices = data[..., 0].astype(np.uint8) if data.dtype == bool else data[..., 0]
        return make_image_scan(path, colours.astype(np.uint8)[indices], colour=True, indices=indices)
    return make_image_scan(
        path, _apply_value_calibration(path, data[..., 0], imagej), colour=False, alpha=alpha
    )


def _apply_value_calibration(path: Path, stored: np.ndarray, imagej: dict[str, Any]) -> np.ndarray:
    """ImageJ has no signed integers: it stores a CT plus 32768, and the line c0 + c1·x that undoes it."""
    function = imagej.get("cf", _IMAGEJ_NO_FUNCTION)
    if function == _IMAGEJ_NO_FUNCTION or stored.dtype.kind != "u":
        return stored
    if function != _IMAGEJ_STRAIGHT_LINE:
        raise InputError(f"{path}: its ImageJ calibration is not a straight line; convert it to 32-bit there")
    intercept, slope = float(imagej["c0"]), float(imagej["c1"])
    values = stored.astype(np.float32) * slope + intercept
    is_whole = slope == 1 and intercept.is_integer()
    return (
        values.astype(np.promote_types(np.int16, choose_integer_dtype(*compute_value_range(values))))
        if is_whole
        else values
    )


def read_software_tag(path: Path) -> str:
    with tifffile.TiffFile(path) as file:
        return file.pages.first.software
