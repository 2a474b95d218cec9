"""NumPy's .npy: values as they are, with no geometry."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np

from fastdiff.scans.formats.detection import Format
from fastdiff.scans.scan import Scan, Source, check_size


def read_scan(path: Path) -> Scan:
    # Mapping allocates nothing, checks the header against the file's length, and cannot unpickle.
    mapped = np.lib.format.open_memmap(path, mode="r")
    check_size(path, mapped.shape)
    colour = mapped.ndim == 3 and mapped.shape[-1] == 3
    source = Source(Format.NUMPY, ".npy", has_geometry=False)
    return Scan(np.array(mapped), colour=colour, path=path, source=source)


def write_scan(scan: Scan, path: Path) -> None:
    # Given a real file, NumPy writes through C's buffer and misses a full disk in the last block.
    with path.open("wb") as stream:
        np.save(SimpleNamespace(write=stream.write), scan.data)
