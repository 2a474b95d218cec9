"""The record of what made a result, by which `--resume` tells a finished case from any other file.

It is a digest of the model, the options and the input files. It holds no path and no value of theirs. It is
kept in the user's state directory, so that a directory of results holds nothing but scans.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import platformdirs
from isal.isal_zlib import crc32

from fastdiff.inference.destinations import list_files
from fastdiff.scans import Scan
from fastdiff.scans.pairing import Sources

_CHUNK_BYTES = 1 << 22
# These options change no result, beyond rounding.
_NEUTRAL_OPTIONS = ("batch_size", "skip_unpaired", "unchecked", "device", "backend")


def _compute_source_checksum(source: Path | Scan) -> int:
    if isinstance(source, Scan):
        return crc32(np.ascontiguousarray(source.data).data)
    checksum = 0
    for path in sorted(list_files(source)):
        with suppress(OSError), path.open("rb") as file:  # reading the scan will report the cause
            while chunk := file.read(_CHUNK_BYTES):
                checksum = crc32(chunk, checksum)
    return checksum


def compute_digest(settings: Mapping[str, object], sources: Sources) -> str:
    relevant = {name: value for name, value in settings.items() if name not in _NEUTRAL_OPTIONS}
    text = json.dumps(
        [relevant, [*map(_compute_source_checksum, sources.values())]], sort_keys=True, default=os.fspath
    )
    return hashlib.sha256(text.encode()).hexdigest()


def _get_record_path(result: Path) -> Path:
    key = hashlib.sha256(os.fsencode(result.parent.resolve() / result.name)).hexdigest()
    return platformdirs.user_state_path("fastdiff") / "results" / key[:2] / key[2:32]


def read_record(result: Path) -> str | None:
    with suppress(OSError, ValueError):
        return _get_record_path(result).read_text("ascii")
    return None


def write_record(result: Path, digest: str) -> None:
    """A record that cannot be written costs only the option to resume."""
    with suppress(OSError):
        path = _get_record_path(result)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(digest, "ascii")
