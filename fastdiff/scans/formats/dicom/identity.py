"""The UIDs and attributes that make a DICOM result a derived series of its source's study."""

from collections.abc import Iterable
from copy import copy, deepcopy
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from pydicom import Dataset, dcmread
from pydicom.dataset import FileMetaDataset
from pydicom.tag import Tag
from pydicom.uid import (
    UID,
    ExplicitVRLittleEndian,
    NuclearMedicineImageStorage,
    PositronEmissionTomographyImageStorage,
    generate_uid,
)

from fastdiff.errors import InputError
from fastdiff.scans.formats.dicom.headers import is_enhanced, suppress_warnings
from fastdiff.scans.formats.dicom.private import move_acquisition_attributes
from fastdiff.scans.scan import wrap_read_errors

MANUFACTURER = "fastdiff"
DESCRIPTION = "Made by a fastdiff model; not acquired"
ARTIFICIAL_INTELLIGENCE = ("123110", "DCM", "Artificial Intelligence")
_SERIES_NUMBER_OFFSET = 1000  # sorts a result after the scanner's own series
_ALWAYS_PRIMARY = (NuclearMedicineImageStorage, PositronEmissionTomographyImageStorage)  # as are the enhanced

# Type 2 attributes: required in every image, but they may be empty.
PATIENT_AND_STUDY = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex"),
    *("StudyDate", "StudyTime", "StudyID", "AccessionNumber", "ReferringPhysicianName"),
)

# These describe the source's pixels or its file, and would be false of a result.
_STALE = frozenset(
    map(
        Tag,
        (
            *("SmallestImagePixelValue", "LargestImagePixelValue", "PlanarConfiguration"),
            *("SmallestPixelValueInSeries", "LargestPixelValueInSeries", "IconImageSequence"),
            *("PixelPaddingValue", "PixelPaddingRangeLimit", "ModalityLUTSequence"),
            *("ExtendedOffsetTable", "ExtendedOffsetTableLengths", "RealWorldValueMappingSequence"),
            *("InstanceCreatorUID", "SourceImageSequence", "DerivationCodeSequence"),
            *("SourceImageEvidenceSequence", "DerivationImageSequence"),
            *("DigitalSignaturesSequence", "MACParametersSequence", "DataSetTrailingPadding"),
            *("FloatPixelPaddingValue", "FloatPixelPaddingRangeLimit", "DoubleFloatPixelPaddingValue"),
            *("DoubleFloatPixelPaddingRangeLimit", "DVHSequence", "PerFrameFunctionalGroupsSequence"),
            *("ConcatenationUID", "InConcatenationNumber", "InConcatenationTotalNumber"),
            *("ConcatenationFrameOffsetNumber", "SOPInstanceUIDOfConcatenationSource"),
        ),
    )
)


def create_uid() -> UID:
    return generate_uid(prefix=None)


@suppress_warnings()
def is_fastdiff_series(files: Iterable[Path]) -> bool:
    """Whether the files are exactly one series, and fastdiff wrote it."""
    series = set()
    for file in files:
        try:
            with wrap_read_errors(file):
                header = dcmread(file, stop_before_pixels=True)
                if not _is_fastdiff_instance(header):
                    return False
        except InputError:
            return False
        series.add(header.SeriesInstanceUID)
    return len(series) == 1


def _is_fastdiff_instance(header: Dataset) -> bool:
    """An image that another program derives from a result inherits its text, but not its UID root."""
    last = (header.get("ContributingEquipmentSequence") or [Dataset()])[-1]
    return (
        DESCRIPTION in (last.get("ContributionDescription"), header.get("ContentDescription"))
        and header.SeriesDescription.startswith(MANUFACTURER)
        and all(uid.startswith("2.25.") for uid in (header.SeriesInstanceUID, header.SOPInstanceUID))
    )


def copy_inheritable(source: Dataset) -> Dataset:
    """A copy of a header without private tags and the attributes that would be stale in a result."""
    header = Dataset()
    for element in source:
        is_group_length = element.tag.element == 0
        if element.tag not in _STALE and not is_group_length:
            header.add(deepcopy(element) if element.VR == "SQ" else copy(element))
    header.remove_private_tags()
    return header


def make_item(**attributes: Any) -> Dataset:
    item = Dataset()
    for keyword, value in attributes.items():
        setattr(item, keyword, value)
    return item


def make_code(value: str, scheme: str, meaning: str) -> Dataset:
    return make_item(CodeValue=value, CodingSchemeDesignator=scheme, CodeMeaning=meaning)


@dataclass(frozen=True)
class NewSeries:
    """The identifiers that all files of one result share."""

    uid: UID = field(default_factory=create_uid)
    # These two serve only where the source has none.
    study_uid: UID = field(default_factory=create_uid)
    frame_of_reference_uid: UID = field(default_factory=create_uid)
    created: datetime = field(default_factory=datetime.now)

    def get_series_number(self, source: Dataset) -> int:
        return (int(source.get("SeriesNumber") or 0) + _SERIES_NUMBER_OFFSET) % 2**31 or 1

    def add_required(self, header: Dataset, *, has_position: bool) -> None:
        """Add what the standard requires and anonymisers often strip."""
        for keyword in PATIENT_AND_STUDY:
            header.setdefault(keyword, None)
        header.StudyInstanceUID = header.get("StudyInstanceUID") or self.study_uid
        if has_position:
            header.FrameOfReferenceUID = header.get("FrameOfReferenceUID") or self.frame_of_reference_uid
            header.setdefault("PositionReferenceIndicator", None)

    def add_instance(self, header: Dataset, instance_number: int) -> None:
        """Make the header an instance of this series, marked as derived by a model."""
        header.SeriesInstanceUID, header.SOPInstanceUID = self.uid, create_uid()
        header.SeriesNumber, header.InstanceNumber = self.get_series_number(header), instance_number
        header.SeriesDescription = f"{MANUFACTURER} {header.get('SeriesDescription') or 'result'}"[:64]
        header.InstanceCreationDate = header.ContentDate = f"{self.created:%Y%m%d}"
        header.InstanceCreationTime = header.ContentTime = f"{self.created:%H%M%S}"

        extra_types = header.ImageType[2:] if "ImageType" in header and header["ImageType"].VM > 2 else []
        if is_enhanced(header):
            extra_types = extra_types or ["VOLUME", "NONE"]
            move_acquisition_attributes(header)
        is_primary = is_enhanced(header) or header.SOPClassUID in _ALWAYS_PRIMARY
        header.ImageType = ["DERIVED", "PRIMARY" if is_primary else "SECONDARY", *extra_types]
        contribution = make_item(
            Manufacturer=MANUFACTURER,
            ContributionDescription=DESCRIPTION,
            PurposeOfReferenceCodeSequence=[make_code("109102", "DCM", "Processing Equipment")],
        )
        header.ContributingEquipmentSequence = [
            *header.get("ContributingEquipmentSequence", []),
            contribution,
        ]
        header.file_meta = FileMetaDataset()
        header.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
