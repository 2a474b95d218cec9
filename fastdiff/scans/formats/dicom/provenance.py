"""What a DICOM result states about its source, whatever the result's SOP class."""

from collections.abc import Sequence
from copy import deepcopy

from pydicom import Dataset, uid
from pydicom.tag import Tag

from fastdiff.scans.formats.detection import Format
from fastdiff.scans.formats.dicom.grid import Grid
from fastdiff.scans.formats.dicom.headers import Frame, is_enhanced
from fastdiff.scans.formats.dicom.identity import (
    ARTIFICIAL_INTELLIGENCE,
    DESCRIPTION,
    PATIENT_AND_STUDY,
    make_code,
    make_item,
)
from fastdiff.scans.scan import Scan

_PATIENT_GROUPS = (0x0010, 0x0012)  # the second states how the patient was de-identified
_CONTEXT_TAGS = frozenset(
    map(
        Tag,
        (
            *PATIENT_AND_STUDY,
            *("StudyDescription", "IssuerOfAccessionNumberSequence", "PatientPosition"),
            *("BodyPartExamined", "Laterality", "BurnedInAnnotation", "RecognizableVisualFeatures"),
            "LongitudinalTemporalInformationModified",
        ),
    )
)
_JPEG = {"LossyImageCompression": "01", "LossyImageCompressionMethod": "ISO_10918_1"}
_LOSSY_KEYWORDS = ("LossyImageCompressionRatio", "LossyImageCompressionMethod")
_LOSSY_SYNTAXES = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)  # the others can also be lossless


def copy_context(source: Frame, header: Dataset) -> None:
    """Copy the patient, study and anatomy to a header of another SOP class."""
    for element in source.dataset:
        if element.tag in _CONTEXT_TAGS or (element.tag.group in _PATIENT_GROUPS and element.tag.element):
            header.add(deepcopy(element))
    laterality = source.get("ImageLaterality") or source.get("FrameLaterality")
    if laterality in ("L", "R"):
        header.Laterality = laterality
    elif laterality:  # Laterality has no value for "both" or "unpaired"
        header.pop("Laterality", None)
        header.ImageLaterality = laterality
    elif "BodyPartExamined" not in header:
        header.setdefault("Laterality", None)


def describe_lossy_compression(scan: Scan) -> Dataset:
    """The attributes that mark a result as lossy if any source image was, and otherwise none."""
    grid = scan.source.header
    for frame in [frame for group in grid.slices for frame in group] if isinstance(grid, Grid) else []:
        is_jpeg = frame.dataset.file_meta.TransferSyntaxUID in _LOSSY_SYNTAXES
        if is_jpeg or frame.get("LossyImageCompression") == "01":
            stated = {key: frame.get(key) for key in _LOSSY_KEYWORDS if frame.get(key)}
            return make_item(**(_JPEG if is_jpeg else {}) | stated | {"LossyImageCompression": "01"})
    return make_item(**_JPEG) if scan.source.format is Format.JPEG else Dataset()


def add_source_references(header: Dataset, sources: Sequence[Frame | None]) -> None:
    """Refer to the source of each frame: in its functional groups, or at the top level if there are none."""
    frames = [
        frame for frame in sources if frame and frame.get("SOPInstanceUID") and frame.get("SOPClassUID")
    ]
    if is_enhanced(header):
        header.SharedFunctionalGroupsSequence[0].pop("DerivationImageSequence", None)
    else:
        header.DerivationDescription = DESCRIPTION
    if len(frames) < len(sources):
        return
    if not is_enhanced(header):
        header.SourceImageSequence = [make_reference(frames[0], with_frame_number=len(frames) == 1)]
        return
    for groups, frame in zip(header.PerFrameFunctionalGroupsSequence, frames, strict=True):
        reference = make_reference(frame, with_frame_number=True)
        reference.PurposeOfReferenceCodeSequence = [
            make_code("121322", "DCM", "Source image for image processing operation")
        ]
        derivation = make_item(DerivationDescription=DESCRIPTION, SourceImageSequence=[reference])
        derivation.DerivationCodeSequence = [make_code(*ARTIFICIAL_INTELLIGENCE)]
        groups.add_new("DerivationImageSequence", "SQ", [derivation])
    _add_evidence(header, frames)


def make_reference(frame: Frame, *, with_frame_number: bool) -> Dataset:
    reference = make_item(
        ReferencedSOPClassUID=frame.get("SOPClassUID"), ReferencedSOPInstanceUID=frame.get("SOPInstanceUID")
    )
    if with_frame_number and int(frame.get("NumberOfFrames") or 1) > 1:
        reference.ReferencedFrameNumber = frame.index + 1
    return reference


def make_instance_references(frames: Sequence[Frame]) -> list[Dataset]:
    """One reference for each file of `frames`."""
    by_file = {frame.file: frame for frame in frames}
    return [make_reference(frame, with_frame_number=False) for frame in by_file.values()]


def _add_evidence(header: Dataset, frames: Sequence[Frame]) -> None:
    """List the referenced instances under their series, as the multi-frame classes require."""
    instances = make_instance_references(frames)
    series = make_item(SeriesInstanceUID=frames[0].get("SeriesInstanceUID"))
    if header.SOPClassUID.startswith((uid.ParametricMapStorage, uid.SecondaryCaptureImageStorage)):
        series.ReferencedInstanceSequence = instances
        header.ReferencedSeriesSequence = [*header.get("ReferencedSeriesSequence", []), series]
    else:
        series.ReferencedSOPSequence = instances
        study = make_item(StudyInstanceUID=header.StudyInstanceUID, ReferencedSeriesSequence=[series])
        header.SourceImageEvidenceSequence = [study]
