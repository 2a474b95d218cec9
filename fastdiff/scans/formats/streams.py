"""Opening the optionally gzipped files that nibabel reads and writes."""

import gzip
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from isal import igzip

from fastdiff.errors import InputError
from fastdiff.scans.formats.checksums import finish_gzip

_MAX_GZIP_RATIO = 1032
_GZIP_LEVEL = 1


def _is_gzipped(file: Path) -> bool:
    return file.suffix.lower() in (".gz", ".mgz")


@contextmanager
def open_for_reading(file: Path) -> Iterator[io.BufferedIOBase]:
    """On exit, a gzipped file's checksum is verified."""
    with gzip.open(file) if _is_gzipped(file) else file.open("rb") as stream:
        yield stream
        if isinstance(stream, gzip.GzipFile):
            finish_gzip(stream)


@contextmanager
def open_for_writing(file: Path) -> Iterator[io.BufferedIOBase]:
    with file.open("wb") as stream:
        if not _is_gzipped(file):
            yield stream
            return
        # Without a name or a time in the gzip header, equal scans give equal bytes.
        with igzip.IGzipFile("", "wb", _GZIP_LEVEL, stream, mtime=0) as compressed:
            yield compressed


def check_file_length(file: Path, expected_bytes: int) -> None:
    size = file.stat().st_size
    if expected_bytes > size * (_MAX_GZIP_RATIO if _is_gzipped(file) else 1):
        raise InputError(
            f"{file}: is truncated: its header claims {expected_bytes:,} bytes, the file has {size:,}"
        )
