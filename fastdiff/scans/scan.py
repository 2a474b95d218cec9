"""An array, where it lies in the patient, and what its file needs in order to be written again."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from fastdiff.errors import InputError
from fastdiff.scans.formats.detection import Format
from fastdiff.scans.formats.sidecars import Sidecars

# 8 GiB as float32: 512 × 512 × 8192, four times a whole-body CT at 1 mm.
MAX_VOXELS = 2**31

# DICOM and ITK count towards left and posterior, NIfTI towards right and anterior. It is its own inverse.
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])


def make_image_affine(row_step: float = 1.0, column_step: float = 1.0) -> np.ndarray:
    """Orient (rows, columns, slices) as an axial slice is displayed: rows to posterior, columns to left."""
    return np.array([[0, -column_step, 0, 0], [-row_step, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]], float)


@dataclass(frozen=True, eq=False)
class Source:
    """What a result inherits from the file it was made from."""

    format: Format = Format.ARRAY
    suffix: str = ".nii.gz"  # of a result; "" for a directory
    has_geometry: bool = True
    header: Any = field(default=None, repr=False)  # private to the format's reader and writer
    has_origin: bool = True  # without one, the file tells its voxels' size, but not where they lie
    peak: float = math.inf  # of a 2-D image: a dark result is ordinary if its source was dark
    slice_thickness: float | None = None  # in mm, from a DICOM header or a JSON sidecar
    sidecars: Sidecars | None = field(default=None, repr=False)

    @property
    def has_orientation(self) -> bool:
        """Whether the axes have directions in the patient. A calibrated TIFF states only its voxel size."""
        return self.has_geometry and self.format not in (Format.TIFF, Format.IMAGE_STACK)


@dataclass(eq=False)
class Scan:
    """A 2-D image, a volume or a series of volumes.

    `data` is in physical units, shaped (rows, columns), (I, J, K) or (I, J, K, T), with a last axis of 3 more
    if `colour`. `affine` maps its first three indices to RAS+ millimetres.
    """

    data: np.ndarray = field(repr=False)
    affine: np.ndarray = field(default_factory=make_image_affine, repr=False)
    colour: bool = False
    modality: str | None = None
    path: Path | None = None
    is_mask: bool = False
    storage_range: tuple[int, int] | None = None
    inverted: bool = False  # DICOM's MONOCHROME1: low values are to be displayed white
    palette_indices: np.ndarray | None = field(default=None, repr=False)
    source: Source = field(default_factory=Source, repr=False)
    # Of an uneven series: for each slice along the third axis, its index under `affine`.
    slice_positions: np.ndarray | None = field(default=None, repr=False)
    padding: tuple[float, float] | None = None  # the range of values that mark voxels with no measurement
    translated: bool = False  # its contrast is no longer its source's, so neither is its display window
    super_resolved: bool = False  # its slices are as thick as they are far apart, whatever its source's were

    def __post_init__(self) -> None:
        self.data = _to_working_dtype(np.asarray(self.data), self.label)
        self.affine = np.array(self.affine, dtype=np.float64)
        if not 2 <= len(self.shape) <= 4 or not self.data.size or (self.colour and self.data.shape[-1] != 3):
            expected = "2 to 4 axes and then 3 colours" if self.colour else "2 to 4 axes"
            raise InputError(f"{self.label}: expected {expected}, none empty; got shape {self.data.shape}")
        if not _is_valid_affine(self.affine):
            raise InputError(
                f"{self.label}: expected a finite, invertible 4×4 affine; got {self.affine.tolist()}"
            )
        if self.slice_positions is not None:
            self.slice_positions = np.array(self.slice_positions, dtype=np.float64)
            if self.slice_positions.shape != self.shape[2:3] or not (np.diff(self.slice_positions) > 0).all():
                raise InputError(f"{self.label}: expected a rising position for each slice of the third axis")

    @property
    def label(self) -> str:
        return str(self.path or "scan")

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape without the colour axis."""
        return self.data.shape[:-1] if self.colour else self.data.shape

    @property
    def spacing(self) -> tuple[float, ...]:
        """Millimetres between neighbouring voxel centres: two values for a 2-D image, three for a volume.

        Between uneven slices this is the mean.
        """
        return tuple(np.linalg.norm(self.affine[:3, :3], axis=0)[: len(self.shape)].tolist())

    @property
    def slice_thickness(self) -> float | None:
        """The thickness in mm that the source states for its acquired slices; None after super-resolution."""
        return None if self.super_resolved else self.source.slice_thickness

    @property
    def field_volume(self) -> float:
        """The volume of the field of view, in mm³."""
        return float(abs(np.linalg.det(self.affine[:3, :3])) * math.prod(self.shape[:3]))

    @property
    def voxels(self) -> np.ndarray:
        """A view of the data with all five axes: (I, J, K, T, C)."""
        return self.data.reshape(*self.shape, *[1] * (4 - len(self.shape)), -1)

    @property
    def slice_indices(self) -> np.ndarray:
        """`slice_positions`, also of an even scan: 0, 1, 2..."""
        even = np.arange(self.voxels.shape[2], dtype=np.float64)
        return even if self.slice_positions is None else self.slice_positions

    def with_data(self, array: np.ndarray, mask: bool = False) -> "Scan":
        """A result on the same grid, grey or colour."""
        array = np.asarray(array)
        if array.shape not in (self.shape, (*self.shape, 3)):
            raise InputError(f"{self.label}: expected a result of shape {self.shape}, got {array.shape}")
        return replace(self, data=array, colour=array.shape != self.shape, is_mask=mask, palette_indices=None)

    def with_voxels(self, voxels: np.ndarray, affine: np.ndarray, *, axes: int) -> "Scan":
        """The inverse of `voxels`, on any grid. Trailing axes of length one are dropped down to `axes`.

        Uneven positions are kept only if the third axis keeps its length and its step.
        """
        *shape, channels = voxels.shape
        while len(shape) > axes and shape[-1] == 1:
            shape.pop()
        data = voxels.reshape(shape if channels == 1 else [*shape, channels])
        same_slices = shape[2:3] == [*self.shape[2:3]] and np.allclose(affine[:, 2], self.affine[:, 2])
        return replace(
            self,
            data=data,
            affine=affine,
            colour=channels > 1,
            palette_indices=None,
            slice_positions=self.slice_positions if same_slices else None,
        )


def _to_working_dtype(data: np.ndarray, label: str) -> np.ndarray:
    match data.dtype.kind:
        case "f":
            return data.astype(np.float32, copy=False)
        case "b":
            return data.astype(np.uint8)
        case "i" | "u":
            return data.astype(data.dtype.newbyteorder("="), copy=False)
    raise InputError(f"{label}: expected real numbers, got {data.dtype}")


def _is_valid_affine(affine: np.ndarray) -> bool:
    if affine.shape != (4, 4) or not np.isfinite(affine).all():
        return False
    return bool(np.linalg.matrix_rank(affine[:3, :3]) == 3)


def is_padding(values: np.ndarray, padding: tuple[float, float] | None) -> np.ndarray:
    low, high = padding or (math.inf, math.inf)
    if values.dtype.kind != "f" and math.isfinite(low - high):  # against a float, each value would be widened
        low, high = math.ceil(low), math.floor(high)
    return (low <= values) & (values <= high)


def format_shape(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape))


def check_size(path: Path, shape: Sequence[int]) -> None:
    """Readers call this with the header's claim, before they allocate."""
    if min(shape, default=0) < 1 or math.prod(map(int, shape)) > MAX_VOXELS:
        raise InputError(
            f"{path}: its header claims {format_shape(shape)} voxels; expected from 1 to the limit of "
            f"{MAX_VOXELS:,}"
        )


@contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Report any failure as the file's: on damaged input, decoders raise every type of exception."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split()) or type(error).__name__
        raise InputError(f"{path}: cannot be read: {cause}") from error
