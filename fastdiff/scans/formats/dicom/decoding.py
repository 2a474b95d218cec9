"""Decoding DICOM pixels, and detecting the corruption that pydicom and its decoders ignore."""

import os
import re
import struct
import tempfile
import threading
import warnings
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path

import numpy as np
from pydicom import Dataset, uid
from pydicom.encaps import generate_frames
from pydicom.pixels import iter_pixels, pixel_array

from fastdiff.errors import InputError, import_extra
from fastdiff.scans.formats.dicom.headers import PIXEL_KEYWORDS, Frame
from fastdiff.scans.scan import wrap_read_errors

_META_START = 144  # the preamble, "DICM", and the element that ends in the length of the file's meta group
_START_OF_IMAGE, _END_OF_IMAGE = b"\xff\xd8", b"\xff\xd9"
_START_OF_SCAN = 0xDA
_STARTS_OF_FRAME = (0xC0, 0xC1, 0xC2, 0xC3, 0xF7)
# Fill bytes, a marker that may come before the scan, and the length of its segment.
_SEGMENT = re.compile(rb"\xff+([\xc0-\xc4\xda\xdb\xdd\xe0-\xef\xf7\xf8\xfe])(..)", re.DOTALL)
_UNKNOWN_VARIANT = re.compile(rb"JFIF\0[^\1]|Adobe.{6}[^\0\1]", re.DOTALL)
_STDERR_LOCK = threading.Lock()


def decode_frames(frames: Iterable[Frame]) -> Iterator[tuple[Frame, np.ndarray]]:
    """Each frame with its stored values. Frames come in their files' order; one file is held at a time."""
    for file, group in groupby(frames, key=lambda frame: frame.file):
        file_frames = list(group)
        dataset = file_frames[0].dataset
        with wrap_read_errors(file):
            yield from zip(file_frames, _decode_planes(file, dataset, len(file_frames)), strict=True)
        for keyword in PIXEL_KEYWORDS:
            dataset.pop(keyword, None)


def _decode_planes(file: Path, dataset: Dataset, count: int) -> Iterable[np.ndarray]:
    syntax = dataset.file_meta.TransferSyntaxUID
    if syntax.is_deflated:
        _check_deflated(file)
    # pydicom cannot step through one-bit frames that end within a byte, nor through signed compressed ones.
    if syntax.is_encapsulated:
        pixels = _decompress_pixels(file, dataset, count)
    elif dataset.BitsAllocated == 1 and dataset.Rows * dataset.Columns % 8:
        pixels = pixel_array(dataset)
    else:
        return iter_pixels(dataset)
    return pixels if count > 1 else [pixels]


def _make_pixel_error(file: Path, cause: str) -> InputError:
    return InputError(f"{file}: its compressed pixels are damaged: {cause}")


def _check_deflated(file: Path) -> None:
    """The standard has no checksum here, but some writers append gzip's."""
    content = file.read_bytes()
    (meta_length,) = struct.unpack_from("<I", content, _META_START - 4)
    stream = zlib.decompressobj(-zlib.MAX_WBITS)
    plain = stream.decompress(content[_META_START + meta_length :])
    trailer = struct.pack("<II", zlib.crc32(plain), len(plain) % 2**32)
    if stream.unused_data.removeprefix(trailer) not in (b"", b"\0"):
        raise _make_pixel_error(file, "their checksum or length is wrong")


def _decompress_pixels(file: Path, dataset: Dataset, count: int) -> np.ndarray:
    """One decoder for each syntax: where a strict one fails, pydicom would fall back to a lenient one."""
    syntax = dataset.file_meta.TransferSyntaxUID
    if syntax == uid.RLELossless:
        return _decode_rle(dataset)
    if syntax in uid.JPEG2000TransferSyntaxes:
        return pixel_array(dataset, decoding_plugin="pylibjpeg")
    if syntax not in (*uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes):
        return pixel_array(dataset)

    streams = list(generate_frames(dataset.PixelData, number_of_frames=count))
    for stream in streams:
        if cause := _find_jpeg_error(stream, dataset):
            raise _make_pixel_error(file, cause)
    if syntax == uid.JPEGExtended12Bit and dataset.BitsStored > 8:
        import_extra("libjpeg", "jpeg12", f"{file}: 12-bit JPEG, whose decoder is under the GPL,")
        return pixel_array(dataset, decoding_plugin="pylibjpeg")
    if syntax in uid.JPEGLSTransferSyntaxes and dataset.BitsStored < 8:
        return pixel_array(dataset, decoding_plugin="pyjpegls")
    with _capture_stderr() as printed:
        pixels = pixel_array(dataset, decoding_plugin="gdcm")
    for warning in re.findall(r"Corrupt JPEG data: (.*)", printed.decode(errors="replace")):
        extraneous = re.fullmatch(r"(\d+) extraneous bytes before marker 0xd9\s*", warning)
        if not (
            extraneous and any(bytes(int(extraneous[1])) + _END_OF_IMAGE in stream for stream in streams)
        ):
            raise _make_pixel_error(file, warning)
    return pixels


def _decode_rle(dataset: Dataset) -> np.ndarray:
    """pydicom only warns of a segment that decodes too long. One byte more than an odd size is padding."""
    size = dataset.Rows * dataset.Columns
    with warnings.catch_warnings():
        warnings.filterwarnings("error", rf"The decoded RLE segment (?!.* {size + size % 2} vs)")
        return pixel_array(dataset, decoding_plugin="pydicom")


def _find_jpeg_error(stream: bytes, dataset: Dataset) -> str | None:
    """Walk the marker segments of JPEG or JPEG-LS. On a broken one, GDCM aborts the whole process."""
    if not stream.startswith(_START_OF_IMAGE) or _END_OF_IMAGE not in stream:
        return "their start or end is missing"
    size = struct.pack(">HHB", dataset.Rows, dataset.Columns, dataset.get("SamplesPerPixel") or 1)
    marker, offset, has_frame = 0, len(_START_OF_IMAGE), False
    while marker != _START_OF_SCAN:
        if not (match := _SEGMENT.match(stream, offset)):
            return "a marker is missing"
        marker, offset = ord(match[1]), match.start(2) + int.from_bytes(match[2])
        segment = stream[match.end() : offset]
        if _UNKNOWN_VARIANT.match(segment):
            return "their JFIF version or colour transform is unknown"
        if marker in _STARTS_OF_FRAME:
            has_frame = segment[1:6] == size and 2 <= segment[0] <= min(dataset.BitsAllocated, 16)
    return None if has_frame else "their size or depth is not the header's"


@contextmanager
def _capture_stderr() -> Iterator[bytearray]:
    """GDCM's libjpeg reports corrupt data only on stderr."""
    printed = bytearray()
    with _STDERR_LOCK, tempfile.TemporaryFile() as capture:
        original = os.dup(2)
        os.dup2(capture.fileno(), 2)
        try:
            yield printed
        finally:
            os.dup2(original, 2)
            os.close(original)
        capture.seek(0)
        printed += capture.read()
