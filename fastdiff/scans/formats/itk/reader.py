"""Reading NRRD and MetaImage, through SimpleITK."""

import math
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import SimpleITK

from fastdiff.errors import InputError
from fastdiff.scans.formats.checksums import make_corruption_error
from fastdiff.scans.formats.detection import FORMAT_OF_SUFFIX, get_scan_suffix
from fastdiff.scans.formats.itk.header import Header, check_voxels, read_header
from fastdiff.scans.formats.itk.writer import SWAP_ROWS_AND_COLUMNS, Layout, write_scan
from fastdiff.scans.formats.units import parse_length_unit
from fastdiff.scans.scan import LPS_TO_RAS, Scan, Source, check_size
from fastdiff.scans.values import choose_integer_dtype

__all__ = ["read_scan", "write_scan"]

_PLAIN_PATH = re.compile(r"([A-Za-z]:)?[\w /.+-]*", re.ASCII)
_SPATIAL_KINDS = ("domain", "space", "time", "???", "none")
# ITK saves colour as "vector", and MetaImage has no kinds.
_COLOUR_KINDS = {3: ("", "vector", "rgb-color", "3-color"), 4: ("rgba-color", "4-color")}
_NO_UNIT = ("", "pixel", "pixels", "voxel", "voxels", "unknown", "???")


def read_scan(path: Path) -> Scan:
    header = read_header(path)
    image = _read_image(header)
    axes, components = image.GetDimension(), image.GetNumberOfComponentsPerPixel()
    spatial = min(axes, 3)
    unit = _parse_axis_units(header, spatial)
    steps = np.reshape(image.GetDirection(), (axes, axes)) * image.GetSpacing()
    affine = np.eye(4)
    affine[:spatial, :spatial] = steps[:spatial, :spatial]
    affine[:spatial, 3] = image.GetOrigin()[:spatial]
    affine[:spatial] *= unit[:, None]

    data = SimpleITK.GetArrayFromImage(image)
    kind = next((kind for kind in _parse_axis_kinds(header) if kind not in _SPATIAL_KINDS), "")
    if colour := data.dtype == np.uint8 and kind in _COLOUR_KINDS.get(components, ()):
        data = data[..., :3]
    if axes == 2:
        affine = affine[:, SWAP_ROWS_AND_COLUMNS]
        data = data[:, :, None] if components > 1 and not colour else data
    else:
        data = np.moveaxis(data, range(axes), range(axes)[::-1])
    if kind == "list" and components > 1 and any(name.startswith("segment0_") for name in header.fields):
        data = _merge_layers(header, data)

    time_step = image.GetSpacing()[3] if axes == 4 else 1.0
    layout = Layout(axes, time_step, float(unit[0]), is_vector=kind.endswith("vector") and not colour)
    suffix = get_scan_suffix(path)
    source = Source(FORMAT_OF_SUFFIX[suffix], suffix, header=layout)
    return Scan(data, LPS_TO_RAS @ affine, colour=colour, path=path, source=source)


def _read_image(header: Header) -> SimpleITK.Image:
    if "complex" in _parse_axis_kinds(header):
        raise InputError(f"{header.path}: expected real numbers, got complex ones; save their magnitude")
    reader = SimpleITK.ImageFileReader()
    reader.SetImageIO("NrrdImageIO" if header.is_nrrd else "MetaImageIO")
    with _create_itk_readable_path(header) as name:
        reader.SetFileName(str(name))
        try:
            reader.ReadImageInformation()
            shape = (*reader.GetSize(), reader.GetNumberOfComponents())
            check_size(header.path, shape)
            value_bytes = SimpleITK.Image([1, 1], reader.GetPixelID()).GetSizeOfPixelComponent()
            # ITK drops the first of a masked tensor's seven values, and MET_LONG has 4 bytes only on disk.
            if "3d-masked-symmetric-matrix" in _parse_axis_kinds(header):
                shape = (*reader.GetSize(), 7)
            if header.fields.get("elementtype") in ("MET_LONG", "MET_ULONG"):
                value_bytes = 4
            check_voxels(header, math.prod(shape) * value_bytes)
            return reader.Execute()
        except RuntimeError as error:
            # The lines before the last locate the failure in ITK's source code.
            cause = str(error).strip().splitlines()[-1].replace(str(name), header.path.name)
            raise make_corruption_error(header.path, cause) from error


def _parse_axis_kinds(header: Header) -> list[str]:
    """The NRRD `kinds` entry of each axis. An axis with no space direction defaults to "list"."""
    kinds = header.fields.get("kinds", "").lower().split()
    directions = re.findall(r"none|\(.*?\)", header.fields.get("spacedirections", ""))
    if "none" not in directions:
        return kinds
    pairs = zip(kinds or ["domain"] * len(directions), directions, strict=True)
    return ["list" if direction == "none" and kind in _SPATIAL_KINDS else kind for kind, direction in pairs]


@contextmanager
def _create_itk_readable_path(header: Header) -> Iterator[Path]:
    """The file, or a temporary header with links to its data files.

    ITK aborts on a name that is not UTF-8, interprets % as a pattern, and needs explicit `kinds`.
    """
    kinds = _parse_axis_kinds(header)
    has_kinds = kinds == header.fields.get("kinds", "").lower().split()
    if has_kinds and all(
        _PLAIN_PATH.fullmatch(file.as_posix()) for file in (header.path, *header.data_files)
    ):
        yield header.path
        return
    with tempfile.TemporaryDirectory() as directory:
        temporary_header = Path(directory, "scan.nhdr" if header.is_nrrd else "scan.mhd")
        if has_kinds and not header.data_files:
            _link_file(header.path, temporary_header)
            yield temporary_header
            return
        names = []
        for number, file in enumerate(header.data_files or [header.path]):
            names.append(f"data{number}")
            _link_file(file, Path(directory, names[-1] + ".gz" * header.is_gzipped_afterwards))
        if len(names) > 1:
            listing = header.fields[header.data_field]
            names.insert(0, listing if listing.startswith("LIST") else "LIST")
        added = {"kinds": " ".join(kinds)} if kinds else {}
        if not header.data_files:
            added["lineskip"] = str(len(header.lines) + int(header.fields.get("lineskip", 0)))
        replaced = (*added, header.data_field)
        kept = [line.rstrip() for name, line in header.lines if line.strip() and name not in replaced]
        new = [f"{name}: {value}" for name, value in added.items()]
        new.append(("data file: " if header.is_nrrd else "ElementDataFile = ") + "\n".join(names))
        temporary_header.write_bytes(b"\n".join([*kept, *map(str.encode, new), b""]))
        yield temporary_header


def _link_file(source: Path, link: Path) -> None:
    try:
        link.symlink_to(source.absolute())
    except OSError:  # symbolic links need a privilege on Windows
        shutil.copyfile(source, link)


def _parse_axis_units(header: Header, spatial: int) -> np.ndarray:
    """Millimetres in the unit of each axis of space. ITK ignores NRRD's units."""
    names = re.findall(r'"(.*?)"', header.fields.get("spaceunits", ""))
    if not names:
        kinds = _parse_axis_kinds(header)
        units = enumerate(re.findall(r'"(.*?)"', header.fields.get("units", "")))
        names = [name for axis, name in units if not kinds or kinds[axis] in _SPATIAL_KINDS]
    lengths = np.ones(spatial)
    for axis, name in enumerate(names[:spatial]):
        if length := parse_length_unit(name):
            lengths[axis] = length
        elif name.lower() not in _NO_UNIT:
            raise InputError(f"{header.path}: expected a unit of length such as mm or um, got {name!r}")
    return lengths


def _merge_layers(header: Header, layers: np.ndarray) -> np.ndarray:
    """One label map from the layers of a Slicer segmentation. Older files have a layer for each segment."""
    fields = header.fields
    numbers = sorted({int(match[1]) for name in fields if (match := re.match(r"segment(\d+)_", name))})
    values = [int(fields.get(f"segment{number}_labelvalue", 0)) for number in numbers]
    # Each layer has its own numbering. Where two clash, the segments are numbered in order.
    labels = values if len(set(values) - {0}) == len(values) else [number + 1 for number in numbers]
    merged = np.zeros(layers.shape[:-1], choose_integer_dtype(min(labels), max(labels)))
    for number, value, label in zip(numbers, values, labels, strict=True):
        layer = layers[..., int(fields.get(f"segment{number}_layer", number))]
        inside = layer == value if value else layer != 0
        if (earlier := merged[inside]).any():
            raise InputError(
                f"{header.path}: expected one label per voxel, but segments {earlier.max()} and {label} "
                "overlap. Export it from Slicer as a label map"
            )
        merged[inside] = label
    return merged
