"""Checksum verification. The checksum ends a compressed stream, and most readers stop before it."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from fastdiff.errors import InputError

_CHUNK_BYTES = 2**20
_ZLIB_OR_GZIP = zlib.MAX_WBITS + 32


def make_corruption_error(path: Path, cause: object) -> InputError:
    return InputError(f"{path}: is damaged or truncated: {cause}")


@contextmanager
def wrap_decompression_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise make_corruption_error(path, error) from error


def finish_gzip(stream: gzip.GzipFile) -> int:
    """Read to the end, which checks the CRC, and return the whole length."""
    try:
        while stream.read1(_CHUNK_BYTES):
            pass
    except gzip.BadGzipFile as error:
        # Bytes after a stream with a valid CRC are harmless.
        if not (stream.tell() and str(error).startswith("Not a gzipped file")):
            raise
    return stream.tell()


def measure_inflated_length(stream: BinaryIO, stored_bytes: int) -> int:
    """The length of the zlib stream in the next `stored_bytes`, after verifying its checksum."""
    inflater, length = zlib.decompressobj(_ZLIB_OR_GZIP), 0
    while not inflater.eof:
        if not (chunk := inflater.unconsumed_tail):
            chunk = stream.read(min(_CHUNK_BYTES, stored_bytes))
            stored_bytes -= len(chunk)
        inflated = inflater.decompress(chunk, _CHUNK_BYTES)
        if not (chunk or inflated or inflater.eof):
            raise EOFError("its compressed voxels end early")
        length += len(inflated)
    return length
