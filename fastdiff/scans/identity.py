"""Whether two scans are of one patient and in one coordinate system, by their DICOM identifiers.

The identifiers are only compared: they reach no message, log or file.
"""

from fastdiff.errors import InputError
from fastdiff.scans.formats.detection import Format
from fastdiff.scans.scan import Scan

# Anonymisers write these instead of a value.
_PLACEHOLDERS = {"", "O", "U", "ANON", "ANONYMOUS", "ANONYMIZED", "ANONYMISED", "UNKNOWN", "NONE", "19000101"}


def _get_attribute(scan: Scan, keyword: str) -> str | None:
    if scan.source.format not in (Format.DICOM, Format.DICOM_SEG) or scan.source.header is None:
        return None
    value = str(scan.source.header.first.dataset.get(keyword) or "").strip("^ ").upper()
    return None if value in _PLACEHOLDERS else value


def _compare_attribute(first: Scan, second: Scan, keyword: str) -> bool | None:
    values = _get_attribute(first, keyword), _get_attribute(second, keyword)
    return None if None in values else values[0] == values[1]


def check_same_patient(first: Scan, second: Scan) -> bool:
    """Raise `InputError` if the identifiers contradict each other. True if they confirm one patient."""
    has_same_id = _compare_attribute(first, second, "PatientID")
    # A name may change, so it decides only where there is no ID.
    for keyword in ("PatientName" if has_same_id is None else "PatientID", "PatientBirthDate", "PatientSex"):
        if _compare_attribute(first, second, keyword) is False:
            raise InputError(
                f"{second.label}: expected the same patient as {first.label}, but their {keyword} differs"
            )
    return bool(has_same_id)


def compare_frames_of_reference(first: Scan, second: Scan) -> bool | None:
    """Whether their positions are comparable, or None if a file does not say."""
    return _compare_attribute(first, second, "FrameOfReferenceUID")
