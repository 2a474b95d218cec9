"""Writing NRRD and MetaImage: a few lines of text, then the voxels.

ITK's own writers report success on a full disk, mangle names with %, and cannot state a unit.
"""

import gzip
import os
import re
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fastdiff.scans.formats.detection import FORMAT_OF_SUFFIX, Format, get_scan_stem, get_scan_suffix
from fastdiff.scans.formats.storage import to_colour_bytes
from fastdiff.scans.formats.units import get_unit_name
from fastdiff.scans.scan import LPS_TO_RAS, Scan

# ITK's arrays run (rows, columns) and its geometry (columns, rows).
SWAP_ROWS_AND_COLUMNS = [1, 0, 2, 3]

_METAIMAGE_INTEGERS = {1: "CHAR", 2: "SHORT", 4: "INT", 8: "LONG_LONG"}
# In a data file's name, readers interpret these as a pattern, a path, field syntax, or a list.
_SPECIAL = re.compile(r"[%\\:\x00-\x1f]|^[\s=]|^L(?=IST)")


@dataclass(frozen=True)
class Layout:
    """The axes and units of a source, which its result reuses."""

    axes: int = 3
    time_step: float = 1.0
    unit: float = 1.0  # in millimetres
    is_vector: bool = False


@dataclass(frozen=True)
class _Image:
    data: np.ndarray  # slowest axis first, and any components last
    steps: np.ndarray  # in LPS: a row for each axis, fastest first
    origin: np.ndarray

    @property
    def axes(self) -> int:
        return len(self.origin)

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.data.shape[: self.axes][::-1]

    @property
    def components(self) -> tuple[int, ...]:
        return self.data.shape[self.axes :]


def write_scan(scan: Scan, path: Path) -> None:
    is_nrrd = FORMAT_OF_SUFFIX[get_scan_suffix(path)] is Format.NRRD
    layout = scan.source.header if isinstance(scan.source.header, Layout) else Layout()
    scan = scan.with_data(to_colour_bytes(scan)) if scan.colour else scan
    image = _to_itk_layout(scan, layout, is_nrrd)
    little_endian = image.data.dtype.newbyteorder("<")
    chunks: Iterable[bytes] = (part.astype(little_endian).tobytes() for part in image.data)
    compressed = None
    if scan.is_mask:
        raw = b"".join(chunks)
        compressed = gzip.compress(raw, compresslevel=2, mtime=0) if is_nrrd else zlib.compress(raw, 2)
        chunks = [compressed]

    data_file = path
    if get_scan_suffix(path) in (".nhdr", ".mhd"):
        suffix = ".raw" if not compressed else ".raw.gz" if is_nrrd else ".zraw"
        data_file = path.with_name(
            _SPECIAL.sub(lambda match: f"_{ord(match[0]):02X}", get_scan_stem(path)) + suffix
        )
    if is_nrrd:
        kind = "RGB-color" if scan.colour else "vector" if layout.is_vector and not scan.is_mask else "list"
        lines = _format_nrrd_header(image, kind, layout.unit, compressed)
        lines.append("" if data_file == path else f"data file: {data_file.name}")
    else:
        lines = _format_metaimage_header(image, compressed)
        lines.append(f"ElementDataFile = {'LOCAL' if data_file == path else data_file.name}")
    path.write_bytes(os.fsencode("\n".join(lines) + "\n"))
    with data_file.open("ab") as stream:
        stream.writelines(chunks)


def _to_itk_layout(scan: Scan, layout: Layout, is_nrrd: bool) -> _Image:
    affine = LPS_TO_RAS @ scan.affine
    volumes = scan.voxels.shape[3]
    # Viewers expect a series as a volume of vectors. In MetaImage, three bytes a voxel would mean colour.
    looks_like_colour = not is_nrrd and volumes == 3 and scan.data.dtype == np.uint8
    has_four_axes = len(scan.shape) == 4 and (scan.colour or layout.axes == 4 or looks_like_colour)
    is_2d = len(scan.shape) == 2 or (layout.axes == 2 and scan.shape[2] == 1 and not has_four_axes)
    # Two-dimensional geometry can only describe the plane z = 0.
    if is_2d and not affine[2, [0, 1, 3]].any():
        axes, affine = 2, affine[:, SWAP_ROWS_AND_COLUMNS]
        data = scan.data if len(scan.shape) == 2 else scan.data[:, :, 0]
    else:
        axes = 4 if has_four_axes else 3
        volume = scan.with_voxels(scan.voxels, scan.affine, axes=axes).data
        data = np.moveaxis(volume, range(axes), range(axes)[::-1])
    spatial = min(axes, 3)
    steps, origin = np.eye(axes) * layout.time_step, np.zeros(axes)
    affine = affine / layout.unit if is_nrrd else affine
    steps[:spatial, :spatial] = affine[:spatial, :spatial].T
    origin[:spatial] = affine[:spatial, 3]
    return _Image(data, steps, origin)


def _join_numbers(numbers: Iterable[float], separator: str = " ") -> str:
    return separator.join(f"{number + 0:.17g}" for number in numbers)  # adding 0 turns −0 into 0


def _format_nrrd_header(image: _Image, kind: str, unit: float, compressed: bytes | None) -> list[str]:
    directions = ["none"] * len(image.components) + [f"({_join_numbers(step, ',')})" for step in image.steps]
    units = [f'"{get_unit_name(unit) if axis < 3 else ""}"' for axis in range(image.axes)]
    return [
        "NRRD0004",
        f"type: {image.data.dtype.name.replace('float32', 'float')}",
        f"dimension: {image.data.ndim}",
        "space: left-posterior-superior" if image.axes == 3 else f"space dimension: {image.axes}",
        f"sizes: {_join_numbers(image.components + image.sizes)}",
        f"space directions: {' '.join(directions)}",
        f"kinds: {' '.join([kind] * len(image.components) + ['domain'] * image.axes)}",
        "endian: little",
        f"encoding: {'gzip' if compressed else 'raw'}",
        *([f"space units: {' '.join(units)}"] if unit != 1 else []),
        f"space origin: ({_join_numbers(image.origin, ',')})",
    ]


def _format_metaimage_header(image: _Image, compressed: bytes | None) -> list[str]:
    spacing, dtype = np.linalg.norm(image.steps, axis=1), image.data.dtype
    element = (
        "FLOAT" if dtype.kind == "f" else "U" * (dtype.kind == "u") + _METAIMAGE_INTEGERS[dtype.itemsize]
    )
    return [
        "ObjectType = Image",
        f"NDims = {image.axes}",
        "BinaryData = True",
        "BinaryDataByteOrderMSB = False",
        f"CompressedData = {bool(compressed)}",
        *([f"CompressedDataSize = {len(compressed)}"] if compressed else []),
        f"TransformMatrix = {_join_numbers((image.steps / spacing[:, None]).ravel())}",
        f"Offset = {_join_numbers(image.origin)}",
        f"ElementSpacing = {_join_numbers(spacing)}",
        f"DimSize = {_join_numbers(image.sizes)}",
        *[f"ElementNumberOfChannels = {count}" for count in image.components],
        f"ElementType = MET_{element}",
    ]
