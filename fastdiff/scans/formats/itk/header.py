"""The text header of a NRRD or MetaImage file: where the voxels are stored, and whether they are complete.

ITK verifies no checksum, and accepts a truncated MetaImage.
"""

import gzip
import os
import re
from dataclasses import dataclass
from pathlib import Path

from fastdiff.errors import InputError
from fastdiff.scans.formats.checksums import (
    finish_gzip,
    make_corruption_error,
    measure_inflated_length,
    wrap_decompression_errors,
)
from fastdiff.scans.formats.detection import FORMAT_OF_SUFFIX, Format, get_scan_suffix

# `slice%03d.raw 1 40 1`: a printf pattern, then the first number, the last and the step.
_PATTERN = re.compile(r"(.*%\d*d.*?)\s+(-?\d+)\s+(-?\d+)(?:\s+(-?\d+))?(?:\s+\d+)?")
_NRRD_FIELD = re.compile(r"(.*?):[ =](.*)")
_METAIMAGE_FIELD = re.compile(r"(.*?)[=:](.*)")
_MAX_DATA_FILES = 100_000
_MAX_LINE_BYTES = 2**20
_FLAGS = ("binarydata", "compresseddata", "binarydatabyteordermsb", "elementbyteordermsb")
_TRUE, _FALSE = ("true", "t", "1"), ("false", "f", "0")


@dataclass(frozen=True)
class Header:
    path: Path
    is_nrrd: bool
    fields: dict[str, str]  # by lower-case name without spaces
    lines: list[tuple[str, bytes]]  # each with the name of its field
    data_files: list[Path]  # none if the voxels follow the header

    @property
    def data_field(self) -> str:
        return "datafile" if self.is_nrrd else "elementdatafile"

    @property
    def is_gzipped_afterwards(self) -> bool:
        """A MetaImage that names a.raw is also satisfied by a.raw.gz."""
        gzipped = f"{self.fields.get(self.data_field)}.gz"
        return not self.is_nrrd and self.data_files == [self.path.parent / gzipped]


def read_header(path: Path) -> Header:
    is_nrrd = FORMAT_OF_SUFFIX[get_scan_suffix(path)] is Format.NRRD
    header = Header(path, is_nrrd, {}, [], [])
    listed: list[str] = []
    with path.open("rb") as stream:
        while raw := stream.readline(_MAX_LINE_BYTES):
            line = os.fsdecode(raw).strip()
            match = (_NRRD_FIELD if is_nrrd else _METAIMAGE_FIELD).fullmatch(line)
            name, value = (match[1].lower().replace(" ", ""), match[2].strip()) if match else ("", "")
            header.lines.append((name, raw))
            header.fields[name] = value
            if name == header.data_field and value.split()[:1] == ["LIST"]:
                listed = [os.fsdecode(entry).strip() for entry in stream if entry.strip()]
            if not line if is_nrrd else name == header.data_field:
                break
    for name in listed or _expand_data_names(path, header.fields.get(header.data_field, "LOCAL")):
        file, gzipped = path.parent / name, path.parent / f"{name}.gz"
        header.data_files.append(gzipped if not is_nrrd and gzipped.exists() and not file.exists() else file)
    return header


def _expand_data_names(path: Path, value: str) -> list[str]:
    if value.upper() == "LOCAL":
        return []
    if not (match := _PATTERN.fullmatch(value)):
        return [value]
    first, last, step = int(match[2]), int(match[3]), int(match[4] or 1)
    numbers = range(first, last + (1 if step > 0 else -1), step)
    if not 0 < len(numbers) <= _MAX_DATA_FILES:
        raise InputError(f"{path}: expected 1 to {_MAX_DATA_FILES:,} data files, got {len(numbers):,}")
    return [match[1] % number for number in numbers]


def check_voxels(header: Header, expected_bytes: int) -> None:
    """Raise unless the data files hold `expected_bytes`, with a valid checksum if they are compressed."""
    encoding = (
        header.fields.get("encoding", "").lower() if header.is_nrrd else _get_metaimage_encoding(header)
    )
    if encoding not in ("raw", "gz", "gzip", "zlib"):
        return
    start = 0 if header.data_files else sum(len(line) for _, line in header.lines)
    stored = sum(
        _count_stored_bytes(header, file, start, encoding) for file in header.data_files or [header.path]
    )
    may_hold_more = encoding == "raw" or header.fields.get("byteskip") == "-1"
    if stored < expected_bytes or (stored > expected_bytes and not may_hold_more):
        raise make_corruption_error(
            header.path, f"its header claims {expected_bytes:,} bytes of voxels, and there are {stored:,}"
        )


def _get_metaimage_encoding(header: Header) -> str:
    flags = {name: header.fields[name].lower() for name in _FLAGS if name in header.fields}
    if invalid := [value for value in flags.values() if value not in _TRUE + _FALSE]:
        raise make_corruption_error(header.path, f"expected True or False in its header, got {invalid[0]!r}")
    if flags.get("compresseddata") in _TRUE or header.is_gzipped_afterwards:
        # Without it, ITK inflates from the start of the header, and returns whatever was in memory.
        if not header.data_files and not int(header.fields.get("compresseddatasize", 0)):
            raise make_corruption_error(header.path, "its header lacks CompressedDataSize")
        return "zlib"
    if "compresseddata" not in flags and "compresseddatasize" in header.fields:
        raise make_corruption_error(header.path, "its header gives a compressed size, but no compression")
    return "text" if flags.get("binarydata") in _FALSE else "raw"


def _count_stored_bytes(header: Header, file: Path, start: int, encoding: str) -> int:
    if not file.is_file():
        raise InputError(f"{header.path}: its data file {file.name} is missing")
    fields, size = header.fields, file.stat().st_size
    with wrap_decompression_errors(file), file.open("rb") as stream:
        stream.seek(max(start, int(fields.get("headersize", 0))))
        for _ in range(min(int(fields.get("lineskip", 0)), size)):
            stream.readline()
        if encoding == "zlib":
            return measure_inflated_length(stream, max(0, int(fields.get("compresseddatasize", 0))) or size)
        length = size - stream.tell() if encoding == "raw" else finish_gzip(gzip.GzipFile(fileobj=stream))
    return length - max(0, int(fields.get("byteskip", 0)))
