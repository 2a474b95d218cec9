"""The image class of a result: its source's where that can describe it, else a new one."""

from typing import Any

from pydicom import Dataset, uid
from pydicom.tag import Tag

from fastdiff.scans.formats.detection import Format
from fastdiff.scans.formats.dicom.grid import Grid
from fastdiff.scans.formats.dicom.headers import FRAME_TIME_KEYWORDS, Frame, is_cine
from fastdiff.scans.formats.dicom.identity import MANUFACTURER, make_item
from fastdiff.scans.formats.dicom.provenance import copy_context
from fastdiff.scans.scan import Scan

# These classes require BitsAllocated 8.
EIGHT_BIT_CLASSES = (
    uid.UltrasoundImageStorage,
    uid.UltrasoundMultiFrameImageStorage,
    uid.MultiFrameGrayscaleByteSecondaryCaptureImageStorage,
    uid.OphthalmicPhotography8BitImageStorage,
    uid.VLEndoscopicImageStorage,
    uid.VLMicroscopicImageStorage,
    uid.VLPhotographicImageStorage,
)
# These classes allow no rescale but the identity.
UNSCALED_CLASSES = (
    uid.DigitalXRayImageStorageForPresentation,
    uid.DigitalXRayImageStorageForProcessing,
    uid.DigitalMammographyXRayImageStorageForPresentation,
    uid.DigitalMammographyXRayImageStorageForProcessing,
    uid.DigitalIntraOralXRayImageStorageForPresentation,
    uid.DigitalIntraOralXRayImageStorageForProcessing,
    *EIGHT_BIT_CLASSES,
    uid.XRayAngiographicImageStorage,
    uid.XRayRadiofluoroscopicImageStorage,
)
_COPIED_KEYWORDS = (
    *("SpecificCharacterSet", "StudyInstanceUID", "SeriesNumber", "FrameOfReferenceUID"),
    *("PositionReferenceIndicator", "PatientOrientation"),
)
_TOMOGRAPHIC_MODALITIES = ("CT", "MR", "PT", "NM", "RTDOSE")
# The class for a file of one frame, and for one of several.
_CLASSES = {
    "CT": (uid.CTImageStorage, uid.LegacyConvertedEnhancedCTImageStorage),
    "MR": (uid.MRImageStorage, uid.LegacyConvertedEnhancedMRImageStorage),
    None: (uid.SecondaryCaptureImageStorage, uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage),
}
_REQUIRED: dict[str | None, dict[str, Any]] = {
    "CT": dict.fromkeys(("KVP", "AcquisitionNumber")),
    "MR": {"ScanningSequence": "RM", "SequenceVariant": "NONE"}
    | dict.fromkeys(("ScanOptions", "MRAcquisitionType", "RepetitionTime", "EchoTime", "EchoTrainLength")),
    None: {"ConversionType": "WSD"},
}


def get_source_grid(scan: Scan) -> Grid | None:
    """The frames of the DICOM images that the scan was made from."""
    return scan.source.header if scan.source.format is Format.DICOM else None


def get_result_modality(scan: Scan) -> str:
    grid = get_source_grid(scan)
    source_modality = grid.first.get("Modality") if grid and not scan.translated else None
    return (source_modality if scan.is_mask else scan.modality or source_modality) or "OT"


def can_keep_class(scan: Scan) -> bool:
    """Whether the result has its source's modality and pixel type, so it can inherit the header."""
    if not (grid := get_source_grid(scan)) or not grid.first.get("SOPClassUID"):
        return False
    is_quantity = grid.first.get("SOPClassUID") in (uid.RTDoseStorage, uid.ParametricMapStorage)
    return (
        get_result_modality(scan) == (grid.first.get("Modality") or "OT")
        and scan.colour == grid.first.is_colour
        and not (is_quantity and (scan.is_mask or scan.translated))
    )


def _choose_class_modality(scan: Scan) -> str | None:
    modality = get_result_modality(scan)
    is_image = not (scan.colour or scan.is_mask)
    return modality if is_image and (modality == "CT" or (modality == "MR" and scan.translated)) else None


def is_converted_to_ct(scan: Scan) -> bool:
    return not can_keep_class(scan) and _choose_class_modality(scan) == "CT"


def create_header(scan: Scan, source: Frame | None, *, multi_frame: bool) -> Dataset:
    """A header with the source's patient, study and frame of reference, and nothing of its acquisition."""
    class_modality, modality = _choose_class_modality(scan), get_result_modality(scan)
    header = make_item(
        Modality=modality, Manufacturer=MANUFACTURER, SOPClassUID=_CLASSES[class_modality][multi_frame]
    )
    if not (multi_frame and class_modality):
        header.update(make_item(**_REQUIRED[class_modality]))
    if source is None:
        header.Laterality = None
    else:
        header.update(
            make_item(**{key: source.get(key) for key in _COPIED_KEYWORDS if key in source.dataset})
        )
        copy_context(source, header)
    header.setdefault("PatientPosition" if class_modality else "PatientOrientation", None)
    if scan.translated:
        header.SeriesDescription = "translation" if modality == "OT" else f"synthetic {modality}"
    if class_modality:
        header.ImageType = ["DERIVED", "SECONDARY", "AXIAL" if class_modality == "CT" else "OTHER"]
    if multi_frame:
        _describe_multi_frame(header, source, class_modality, scan.colour)
    return header


def _describe_multi_frame(
    header: Dataset, source: Frame | None, class_modality: str | None, colour: bool
) -> None:
    shared = Dataset()
    if source and is_cine(source.dataset) and not class_modality:
        for keyword in filter(source.get, FRAME_TIME_KEYWORDS):
            header.update(make_item(**{keyword: source.get(keyword)}, FrameIncrementPointer=Tag(keyword)))
    if "FrameIncrementPointer" not in header:
        header.SharedFunctionalGroupsSequence, header.PerFrameFunctionalGroupsSequence = [shared], []
    if colour:
        header.SOPClassUID = uid.MultiFrameTrueColorSecondaryCaptureImageStorage
    else:
        header.PresentationLUTShape = "IDENTITY"
    if not class_modality:
        # The attribute is required. De-identification relies on "NO", so it is not assumed for ultrasound.
        is_tomographic = source is not None and source.get("Modality") in _TOMOGRAPHIC_MODALITIES
        header.BurnedInAnnotation = header.get("BurnedInAnnotation") or ("NO" if is_tomographic else "YES")
        return
    header.ImageType = ["DERIVED", "PRIMARY", "VOLUME", "NONE"]
    header.AcquisitionContextSequence = []
    description = {
        "PixelPresentation": "MONOCHROME",
        "VolumetricProperties": "VOLUME",
        "VolumeBasedCalculationTechnique": "NONE",
    }
    header.update(make_item(**description))
    setattr(
        shared,
        f"{class_modality}ImageFrameTypeSequence",
        [make_item(FrameType=header.ImageType, **description)],
    )
    shared.UnassignedSharedConvertedAttributesSequence = [Dataset()]
