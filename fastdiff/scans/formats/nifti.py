"""NIfTI-1, NIfTI-2 and Analyze, through nibabel."""

import io
import math
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from numpy.lib import recfunctions

from fastdiff.errors import InputError
from fastdiff.scans.formats.checksums import make_corruption_error, wrap_decompression_errors
from fastdiff.scans.formats.detection import FORMAT_OF_SUFFIX, Format, find_analyze_files, get_scan_suffix
from fastdiff.scans.formats.storage import to_colour_bytes
from fastdiff.scans.formats.streams import check_file_length, open_for_reading, open_for_writing
from fastdiff.scans.scan import Scan, Source, check_size

# A result's header starts empty and takes only these, so no free text or extension can reach it.
_GRID_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z", "pixdim", "xyzt_units", "toffset"),
)
_MILLIMETRES_BY_UNIT_CODE = {1: 1000.0, 3: 0.001}
_SCANNER = 1
_FORM_ROUNDING_MM = 1e-4
# Displacement, vector, RGB and RGBA: without one of these, readers interpret the components as time points.
_VECTOR_INTENTS = (1006, 1007, 2003, 2004)
_SPACE_UNIT_BITS = 0b111
_SINGLE_CLASSES: tuple[Any, ...] = (nibabel.Nifti1Image, nibabel.Nifti2Image)
_PAIR_CLASSES: tuple[Any, ...] = (nibabel.Nifti1Pair, nibabel.Nifti2Pair, nibabel.Spm2AnalyzeImage)
_MAX_NIFTI1_LENGTH = 32767
_RGB = np.dtype([("R", "u1"), ("G", "u1"), ("B", "u1")])


def read_scan(path: Path) -> Scan:
    suffix = get_scan_suffix(path)
    is_pair = FORMAT_OF_SUFFIX[suffix] is Format.ANALYZE
    files = find_analyze_files(path) if is_pair else {"image": path}
    if is_pair and (missing := {"header", "image"} - set(files)):
        raise InputError(f"{path}: its {'.hdr' if 'header' in missing else '.img'} file is missing")
    with wrap_decompression_errors(path), ExitStack() as stack:
        streams = {part: stack.enter_context(open_for_reading(file)) for part, file in files.items()}
        image_class = _detect_image_class(path, streams.get("header", streams["image"]), is_pair)
        file_map = image_class.make_file_map({"mat": io.BytesIO()} | streams)
        image = image_class.from_file_map(file_map, mmap=False)
        check_size(path, image.shape)
        check_file_length(files["image"], math.prod(image.shape) * image.dataobj.dtype.itemsize)
        data = _read_values(path, image.dataobj)

    header = _copy_grid_header(image.header)
    has_origin = header is not None and bool(header["sform_code"] or header["qform_code"])
    colour = bool(image.dataobj.dtype.names)
    # Trailing axes of length one are padding, and a 2-D file still has a 3-D position.
    shape = [*image.shape, 1, 1][:3] + [length for length in image.shape[3:] if length > 1]
    return Scan(
        data.reshape([*shape, 3] if colour else shape),
        image.affine if header is None else _get_affine(header),
        colour=colour,
        path=path,
        source=Source(FORMAT_OF_SUFFIX[suffix], suffix, header=header, has_origin=has_origin),
    )


def _detect_image_class(path: Path, stream: io.BufferedIOBase, is_pair: bool) -> Any:
    """`nibabel.load` detects by file name, and looks for another file if the suffix is in mixed case."""
    block = stream.read(nibabel.Nifti2Header.sizeof_hdr)
    stream.seek(0)
    if nibabel.Cifti2Image.header_class.may_contain_header(block):
        raise InputError(f"{path}: expected a volume, got CIFTI, which holds values on a surface")
    for image_class in _PAIR_CLASSES if is_pair else _SINGLE_CLASSES:
        if image_class.header_class.may_contain_header(block):
            return image_class
    raise make_corruption_error(path, "it has no NIfTI or Analyze header")


def _read_values(path: Path, stored: Any) -> np.ndarray:
    if stored.dtype.kind == "c":
        raise InputError(f"{path}: expected real numbers, got complex ones; save their magnitude")
    if stored.dtype.names:
        return recfunctions.structured_to_unstructured(stored.get_unscaled())[..., :3]
    return stored.get_unscaled() if (stored.slope, stored.inter) == (1, 0) else np.asarray(stored, np.float32)


def _get_affine(header: nibabel.Nifti1Header) -> np.ndarray:
    """The sform, else the qform, else the spacing alone; in millimetres."""
    code = int(header["xyzt_units"]) & _SPACE_UNIT_BITS
    return np.diag([_MILLIMETRES_BY_UNIT_CODE.get(code, 1.0)] * 3 + [1.0]) @ header.get_best_affine()


def _copy_grid_header(source: Any) -> nibabel.Nifti1Header | None:
    if not isinstance(source, nibabel.Nifti1Header):
        return None
    header = nibabel.Nifti2Header() if isinstance(source, nibabel.Nifti2Header) else nibabel.Nifti1Header()
    header.set_data_shape(source.get_data_shape())
    for name in _GRID_FIELDS:
        header[name] = source[name]
    if int(source["intent_code"]) in _VECTOR_INTENTS:
        header["intent_code"] = source["intent_code"]
    # Some writers mark an sform of zeros as valid beside a good qform.
    if header["qform_code"] and not header.get_sform()[:3, :3].any():
        header["sform_code"] = 0
    return header


def write_scan(scan: Scan, path: Path) -> None:
    """A .hdr or .img is written as a NIfTI pair: Analyze readers open it, and it keeps the orientation."""
    source = scan.source.header if isinstance(scan.source.header, nibabel.Nifti1Header) else None
    data = _as_rgb(scan) if scan.colour else scan.data
    if source is not None and math.prod(source.get_data_shape()[3:]) == scan.voxels.shape[3]:
        padded = (*scan.voxels.shape[:3], *source.get_data_shape()[3:])
        is_flat = len(source.get_data_shape()) == 2 and padded[2] == 1
        data = data.reshape(padded[:2] if is_flat else padded)

    version_2 = isinstance(source, nibabel.Nifti2Header) or max(data.shape) > _MAX_NIFTI1_LENGTH
    is_pair = FORMAT_OF_SUFFIX[get_scan_suffix(path)] is Format.ANALYZE
    image_class = (_PAIR_CLASSES if is_pair else _SINGLE_CLASSES)[version_2]
    image = image_class(data, None, dtype=data.dtype)
    if source is None:
        image.header.set_xyzt_units("mm")
        _set_forms(image.header, scan.affine, _SCANNER, scan.affine, _SCANNER)
    else:
        _copy_grid(image.header, source, scan.affine)
        if data.shape[3:] == source.get_data_shape()[3:]:
            image.header["intent_code"] = source["intent_code"]
    files = image_class.filespec_to_file_map(path)
    files["header" if get_scan_suffix(path).startswith(".hdr") else "image"].filename = str(path)
    with ExitStack() as stack:
        for holder in files.values():
            holder.fileobj = stack.enter_context(open_for_writing(Path(holder.filename)))
        image.to_file_map(files)


def _copy_grid(header: nibabel.Nifti1Header, source: nibabel.Nifti1Header, affine: np.ndarray) -> None:
    """On a new grid, each form stays in its own space and unit, and an absent one stays absent if it can."""
    for name in _GRID_FIELDS:
        header[name] = source[name]
    if np.array_equal(_get_affine(header), affine):
        return
    to_source_indices = np.linalg.solve(_get_affine(source), affine)
    sform_code, qform_code = int(source["sform_code"]), int(source["qform_code"])
    sform = source.get_best_affine() @ to_source_indices
    qform = source.get_qform() @ to_source_indices if qform_code else sform
    _set_forms(header, sform, sform_code, qform, qform_code)
    if not sform_code and not np.allclose(_get_affine(header), affine, atol=_FORM_ROUNDING_MM):
        header.set_sform(sform, qform_code or _SCANNER)


def _set_forms(
    header: nibabel.Nifti1Header, sform: np.ndarray, sform_code: int, qform: np.ndarray, qform_code: int
) -> None:
    directions = qform[:3, :3] / np.linalg.norm(qform[:3, :3], axis=0)
    # A qform cannot hold a shear. Marked valid, it would put the voxels elsewhere for readers that prefer it.
    is_orthogonal = np.allclose(directions.T @ directions, np.eye(3), atol=1e-4)
    header.set_qform(qform, qform_code if is_orthogonal else 0)
    header.set_sform(sform, sform_code)


def _as_rgb(scan: Scan) -> np.ndarray:
    return recfunctions.unstructured_to_structured(to_colour_bytes(scan), _RGB)
