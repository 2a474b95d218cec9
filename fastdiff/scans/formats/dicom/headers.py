"""DICOM headers as a flat list of frames, whether each is a file or part of a multi-frame file."""

import logging
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom import Dataset
from pydicom.datadict import keyword_for_tag
from pydicom.uid import (
    UID,
    ImplicitVRLittleEndian,
    RTDoseStorage,
    SecondaryCaptureImageStorage,
    SegmentationStorage,
    UltrasoundMultiFrameImageStorage,
)

from fastdiff.errors import InputError
from fastdiff.scans.formats.dicom.private import remove_unused_private_tags
from fastdiff.scans.scan import check_size, wrap_read_errors

_log = logging.getLogger(__name__)

# Pixels stay on disk until every header has been checked and the one array for them exists.
_DEFER_BYTES = 16384
_LOCALIZER_MIN_COSINE_DIFFERENCE = 0.1
PIXEL_KEYWORDS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
MAPPINGS = "RealWorldValueMappingSequence"
FRAME_TIME_KEYWORDS = ("FrameTime", "FrameTimeVector")
_PROJECTIONS = ("CR", "DX", "MG", "IO", "PX", "RG")

# Where an enhanced multi-frame file keeps what a single-frame file has at its top level.
FUNCTIONAL_GROUPS = {
    "ImagePositionPatient": "PlanePositionSequence",
    "ImageOrientationPatient": "PlaneOrientationSequence",
    "PixelSpacing": "PixelMeasuresSequence",
    "SliceThickness": "PixelMeasuresSequence",
    "SpacingBetweenSlices": "PixelMeasuresSequence",
    "RescaleSlope": "PixelValueTransformationSequence",
    "RescaleIntercept": "PixelValueTransformationSequence",
    "RescaleType": "PixelValueTransformationSequence",
    **dict.fromkeys(("WindowCenter", "WindowWidth", "WindowCenterWidthExplanation"), "FrameVOILUTSequence"),
    **dict.fromkeys(("VOILUTFunction", "VOILUTSequence"), "FrameVOILUTSequence"),
    **dict.fromkeys(("DiffusionBValue", "DiffusionGradientDirectionSequence"), "MRDiffusionSequence"),
    MAPPINGS: MAPPINGS,
    "NominalCardiacTriggerDelayTime": "CardiacSynchronizationSequence",
    "ComplexImageComponent": "MRImageFrameTypeSequence",
    "TemporalPositionIndex": "FrameContentSequence",
    "FrameLaterality": "FrameAnatomySequence",
    "EffectiveEchoTime": "MREchoSequence",
    "ReferencedSegmentNumber": "SegmentIdentificationSequence",
}


@dataclass(frozen=True, eq=False)
class Frame:
    file: Path
    dataset: Dataset
    index: int = 0
    implied: dict[str, Any] = field(default_factory=dict)  # by the per-frame vectors of a dose or SPECT file

    def get(self, keyword: str) -> Any:
        """The attribute's value for this frame, or None."""
        if keyword in self.implied:
            return self.implied[keyword]
        if group := FUNCTIONAL_GROUPS.get(keyword):
            for groups in self._iter_functional_groups():
                for entry in [groups] if group == keyword else groups.get(group, []):
                    if (value := entry.get(keyword)) is not None:
                        return value
        return self.dataset.get(keyword)

    def _iter_functional_groups(self) -> Iterator[Dataset]:
        if is_enhanced(self.dataset):
            yield self.dataset.PerFrameFunctionalGroupsSequence[self.index]
        if 0x52009229 in self.dataset:
            yield from self.dataset.SharedFunctionalGroupsSequence

    def get_numbers(self, keyword: str) -> list[float] | None:
        return [float(number) for number in value] if (value := self.get(keyword)) else None

    @property
    def has_palette(self) -> bool:
        return self.get("PhotometricInterpretation") == "PALETTE COLOR"

    @property
    def is_colour(self) -> bool:
        return self.has_palette or self.get("SamplesPerPixel") == 3

    @property
    def rescale(self) -> tuple[float, float]:
        return float(self.get("RescaleSlope") or 1), float(self.get("RescaleIntercept") or 0)

    @property
    def mapping(self) -> Dataset | None:
        """The real-world value mapping that gives the units. CT and PET have theirs in the rescale."""
        mappings = self.get(MAPPINGS)
        if not mappings or (self.get("Modality") in ("CT", "PT") and self.rescale != (1, 0)):
            return None
        first = mappings[0]
        same_quantity = [each for each in mappings if each.get("LUTLabel") == first.get("LUTLabel")]
        ranges = {each.get("RealWorldValueFirstValueMapped") for each in same_quantity}
        if not first.get("RealWorldValueSlope") or len(ranges) > 1:
            raise InputError(
                f"{self.file}: expected a linear real-world value mapping, got a table or pieces"
            )
        return first

    @property
    def scale(self) -> tuple[float, float]:
        """Slope and intercept, from stored to physical values."""
        if mapping := self.mapping:
            return mapping.RealWorldValueSlope, mapping.get("RealWorldValueIntercept") or 0.0
        if scaling := self.get("DoseGridScaling"):
            return float(scaling), 0.0
        return self.rescale

    @property
    def order(self) -> tuple[int, int]:
        """The frame's sort key in its series, as the scanner numbered it."""
        return int(self.get("InstanceNumber") or 0), self.index


@contextmanager
def suppress_warnings() -> Iterator[None]:
    """pydicom and highdicom quote irregular values in their warnings, patients' names among them."""
    with warnings.catch_warnings(action="ignore"):
        yield


def is_enhanced(dataset: Dataset) -> bool:
    return 0x52009230 in dataset  # PerFrameFunctionalGroupsSequence; a keyword costs a look-up every call


def is_segmentation(dataset: Dataset) -> bool:
    return dataset.get("SOPClassUID") == SegmentationStorage or "SegmentSequence" in dataset


def is_dose(dataset: Dataset) -> bool:
    return dataset.get("SOPClassUID") == RTDoseStorage


def is_cine(dataset: Dataset) -> bool:
    """Whether the frames are one plane at successive times, as in ultrasound and angiography."""
    return (
        int(dataset.get("NumberOfFrames") or 1) > 1
        and not (is_enhanced(dataset) or is_dose(dataset) or "SliceVector" in dataset)
        and (
            any(dataset.get(keyword) for keyword in FRAME_TIME_KEYWORDS)
            or dataset.get("SOPClassUID") == UltrasoundMultiFrameImageStorage
        )
    )


def list_index_vectors(dataset: Dataset) -> list[str]:
    """The attributes that number a nuclear medicine file's frames, by slice, time slot and so on."""
    pointers = np.atleast_1d(dataset.get("FrameIncrementPointer") or []).tolist()
    return [keyword for keyword in map(keyword_for_tag, pointers) if keyword in dataset]


def read_frames(path: Path, files: Iterable[Path]) -> list[Frame]:
    """The frames of the one series that the files hold. Auxiliary objects are skipped."""
    images = {}
    for file in files:
        with wrap_read_errors(file):
            if (dataset := _read_image_header(file)) is not None:
                images[file] = dataset
    if not images:
        raise InputError(f"{path}: expected DICOM images, found only DICOM objects without pixels")
    images = {file: dataset for file, dataset in images.items() if not _is_auxiliary(dataset)} or images
    for file in _find_localizers(images):
        _log.info("%s: skipped, as it is a localizer and not a slice of the series", file)
        del images[file]
    series = {dataset.get("SeriesInstanceUID"): file.name for file, dataset in reversed(images.items())}
    if len(series) > 1:
        raise InputError(
            f"{path}: expected one DICOM series, found {len(series)} (those of "
            f"{', '.join(sorted(series.values()))}); give each series its own directory"
        )
    frames: list[Frame] = []
    for file, dataset in images.items():
        with wrap_read_errors(file):
            frames += _list_frames(file, dataset)
    return frames


def _find_localizers(images: dict[Path, Dataset]) -> list[Path]:
    """The localizers among slices: by ImageType, or as the one image of another type and another plane.

    Workstations save the reference image of a reformatted series without the LOCALIZER value.
    """
    image_types = {file: str(dataset.get("ImageType")) for file, dataset in images.items()}
    localizers = [file for file, image_type in image_types.items() if "LOCALIZER" in image_type]
    if localizers:
        return localizers if len(localizers) < len(images) else []
    counts = Counter(image_types.values())
    outliers = [file for file, image_type in image_types.items() if counts[image_type] == 1]
    if len(counts) != 2 or len(outliers) != 1:
        return []
    pair = outliers[0], next(file for file in images if file not in outliers)
    first, second = (np.array(images[file].get("ImageOrientationPatient") or [0] * 6, float) for file in pair)
    return outliers if np.abs(first - second).max() > _LOCALIZER_MIN_COSINE_DIFFERENCE else []


def _has_position(dataset: Dataset) -> bool:
    return is_enhanced(dataset) or bool(dataset.get("ImagePositionPatient"))


def _is_auxiliary(dataset: Dataset) -> bool:
    """A dose, a SEG, or a screen capture such as a CT's dose report."""
    is_capture = dataset.get("SOPClassUID", "").startswith(SecondaryCaptureImageStorage)
    return is_dose(dataset) or is_segmentation(dataset) or (is_capture and not _has_position(dataset))


def _is_non_image(dataset: Dataset) -> bool:
    """Whether a file without pixels is a report, a plan or a private object, and not a truncated image."""
    sop_class = UID(dataset.get("SOPClassUID") or dataset.file_meta.get("MediaStorageSOPClassUID") or "")
    if sop_class.is_private:
        return "SOPInstanceUID" in dataset and "Rows" not in dataset and not _has_position(dataset)
    return "Storage" in sop_class.name and "Image" not in sop_class.name and sop_class != SegmentationStorage


def _read_image_header(file: Path) -> Dataset | None:
    dataset = pydicom.dcmread(file, defer_size=_DEFER_BYTES, force=True)
    if not any(keyword in dataset for keyword in PIXEL_KEYWORDS):
        if _is_non_image(dataset):
            return None
        raise InputError(f"{file}: holds no pixels: it is truncated, or not a DICOM image")
    remove_unused_private_tags(dataset)
    if "TransferSyntaxUID" not in dataset.file_meta:
        dataset.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian  # the standard's default
    for keyword in ("SOPClassUID", "SOPInstanceUID"):
        if not dataset.get(keyword) and (value := dataset.file_meta.get(f"MediaStorage{keyword}")):
            setattr(dataset, keyword, value)
    return dataset


def _list_frames(file: Path, dataset: Dataset) -> list[Frame]:
    count = int(dataset.get("NumberOfFrames") or 1)
    check_size(file, (dataset.Columns, dataset.Rows, count))
    implied = _derive_frame_attributes(dataset, count)
    position_count = len(dataset.get("PerFrameFunctionalGroupsSequence") or implied)
    if count > 1 and position_count != count and not is_cine(dataset):
        raise InputError(f"{file}: has {count} frames but no position for each and no frame time")
    return [Frame(file, dataset, index, implied[index] if implied else {}) for index in range(count)]


def _derive_frame_attributes(dataset: Dataset, count: int) -> list[dict[str, Any]]:
    """Dose and SPECT store the first frame's position, and each frame's offset along the normal."""
    vectors = {}
    if is_dose(dataset) and count > 1 and dataset.get("GridFrameOffsetVector"):
        plane, offsets = dataset, np.array(dataset.GridFrameOffsetVector, float, ndmin=1)
        offsets -= offsets[0]  # they may be heights instead of offsets
    elif dataset.get("SliceVector") and dataset.get("SpacingBetweenSlices"):
        plane = (dataset.get("DetectorInformationSequence") or [dataset])[0]
        vectors = {key: np.atleast_1d(dataset.get(key)).tolist() for key in list_index_vectors(dataset)}
        offsets = (np.atleast_1d(dataset.SliceVector) - 1) * float(dataset.SpacingBetweenSlices)  # signed
    else:
        return []
    origin, orientation = (
        plane.get(key) or dataset.get(key) for key in ("ImagePositionPatient", "ImageOrientationPatient")
    )
    if not (origin and orientation):
        return []
    normal = np.cross(*np.array(orientation, float).reshape(2, 3))
    return [
        {
            "ImagePositionPatient": (np.array(origin, float) + offset * normal).round(6).tolist(),
            "ImageOrientationPatient": orientation,
            **{keyword: vector[n] for keyword, vector in vectors.items()},
        }
        for n, offset in enumerate(offsets)
    ]


def _iter_headers(files: Iterable[Path]) -> Iterator[tuple[Path, Dataset | None]]:
    """Each file that is or may be an image. A corrupt one has no header; reading its scan will report it."""
    for file in files:
        try:
            with wrap_read_errors(file), suppress_warnings():
                header = pydicom.dcmread(file, stop_before_pixels=True, force=True)
                if "Rows" not in header and _is_non_image(header):
                    continue
        except InputError:
            yield file, None
        else:
            yield file, header


def find_non_image_files(files: Iterable[Path]) -> set[Path]:
    """The reports, plans and private objects among DICOM files."""
    files = set(files)
    return files - dict(_iter_headers(files)).keys()


@suppress_warnings()
def list_series_views(files: Iterable[Path]) -> list[Path]:
    """Of files that are not slices, the images if they are all of one series, as PA and lateral may be."""
    series = {file: header and header.get("SeriesInstanceUID") for file, header in _iter_headers(files)}
    return list(series) if len(set(series.values()) - {None}) == 1 else []


@suppress_warnings()
def is_single_scan(files: Iterable[Path]) -> bool:
    """Whether DICOM files are one scan: two are slices of one series, or only one is an image.

    Otherwise each is a scan, as radiographs are.
    """
    seen, count = set(), 0
    for _, header in _iter_headers(files):
        count += 1
        if header is None or _is_auxiliary(header) or header.get("Modality") in _PROJECTIONS:
            continue
        # Slices that have lost their positions are still one scan, to be rejected as such.
        if _has_position(header) or header.get("Modality") in ("CT", "MR", "PT"):
            if header.get("SeriesInstanceUID") in seen:
                return True
            seen.add(header.get("SeriesInstanceUID"))
    return count == 1
