"""Storing per-frame attributes: at the top level, in functional groups or in frame vectors."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from pydicom import Dataset
from pydicom.tag import Tag
from pydicom.uid import SecondaryCaptureImageStorage

from fastdiff.scans.formats.dicom.headers import (
    FUNCTIONAL_GROUPS,
    MAPPINGS,
    Frame,
    is_dose,
    is_enhanced,
    list_index_vectors,
)
from fastdiff.scans.formats.dicom.identity import copy_inheritable
from fastdiff.scans.formats.dicom.pixels import format_decimal

_SLICE_POINTERS = (Tag("InStackPositionNumber"), Tag("ImagePositionPatient"))
_RESCALE_KEYWORDS = ("RescaleSlope", "RescaleIntercept", "RescaleType")


@dataclass
class NewFrame:
    volume: int
    slice: int
    source: Frame | None  # the nearest
    stored: np.ndarray = field(init=False)
    changes: dict[str, Any] = field(default_factory=dict)  # what differs from the source's; None removes

    def get(self, keyword: str) -> Any:
        return self.changes.get(keyword, self.source and self.source.get(keyword))


def describe_frames(header: Dataset, frames: Sequence[NewFrame], *, inherit: bool, regridded: bool) -> None:
    source = frames[0].source.dataset if frames[0].source and inherit else Dataset()
    if is_enhanced(header) or is_enhanced(source):
        _set_functional_groups(header, frames, inherit, regridded)
        if header.SOPClassUID.startswith(SecondaryCaptureImageStorage):
            pages = {
                "FrameIncrementPointer": Tag("PageNumberVector"),
                "PageNumberVector": [*range(1, len(frames) + 1)],
            }
            _apply_changes(pages | {key: frames[0].get(key) for key in _RESCALE_KEYWORDS}, header)
    elif regridded and (is_dose(source) or "SliceVector" in source):
        _set_vectors(header, frames)
    else:
        _apply_changes(
            frames[0].changes | ({"NumberOfFrames": len(frames)} if len(frames) > 1 else {}), header
        )


def _apply_changes(changes: dict[str, Any], header: Dataset) -> None:
    for keyword, value in changes.items():
        header.pop(keyword, None)
        if isinstance(value, np.integer):  # a pixel value, which is typed as the pixels are
            header.add_new(keyword, "SS" if value.dtype.kind == "i" else "US", int(value))
        elif value is not None:
            setattr(header, keyword, value)


def _set_vectors(header: Dataset, frames: Sequence[NewFrame]) -> None:
    """Dose and SPECT have one position for the file, and a list with a value for each frame."""
    first = frames[0]
    changes = first.changes | {"NumberOfFrames": len(frames)}
    if is_dose(header):
        normal = np.cross(*np.reshape(first.get("ImageOrientationPatient"), (2, 3)).astype(float))
        heights = np.array([frame.get("ImagePositionPatient") for frame in frames], float) @ normal
        changes["GridFrameOffsetVector"] = [*map(format_decimal, heights - heights[0])]
        changes |= {"FrameIncrementPointer": Tag("GridFrameOffsetVector"), "SpacingBetweenSlices": None}
    else:
        changes |= {
            keyword: [frame.get(keyword) for frame in frames] for keyword in list_index_vectors(header)
        }
        # Frames keep their source's order, so the first slice is the top one if the source stacked downwards.
        direction = -1 if first.slice else 1
        changes["SliceVector"] = [abs(frame.slice - first.slice) + 1 for frame in frames]
        changes["NumberOfSlices"] = len({frame.slice for frame in frames})
        changes["SpacingBetweenSlices"] = format_decimal(direction * float(changes["SpacingBetweenSlices"]))
        for keyword in ("ImagePositionPatient", "ImageOrientationPatient"):
            setattr(header.DetectorInformationSequence[0], keyword, first.get(keyword))
            changes[keyword] = first.get(keyword) if keyword in header else None
    _apply_changes(changes, header)


def _set_functional_groups(
    header: Dataset, frames: Sequence[NewFrame], inherit: bool, regridded: bool
) -> None:
    """A group is either shared or in every frame. Build all per frame, then share the equal ones."""
    changes = frames[0].changes
    _apply_changes(
        {key: None if key in FUNCTIONAL_GROUPS else value for key, value in changes.items()}, header
    )
    shared_by_file: dict[Any, Dataset] = {}
    per_frame = []
    for frame in frames:
        source = frame.source if inherit else None
        file = source and source.file
        if file not in shared_by_file:
            shared = (source.dataset if source else header).get("SharedFunctionalGroupsSequence")
            shared_by_file[file] = _derive_groups(shared[0] if shared else Dataset())
        groups = Dataset()
        groups.update(shared_by_file[file])
        if source:
            groups.update(_derive_groups(source.dataset.PerFrameFunctionalGroupsSequence[source.index]))
        _update_groups(groups, frame.changes)
        groups.FrameContentSequence = deepcopy(groups.get("FrameContentSequence") or [Dataset()])
        if not inherit and "UnassignedSharedConvertedAttributesSequence" in groups:
            groups.UnassignedPerFrameConvertedAttributesSequence = [Dataset()]
        if regridded:
            _set_stack_position(groups.FrameContentSequence[0], header, frame.slice + 1)
        per_frame.append(groups)

    shareable = {tag for shared in shared_by_file.values() for tag in shared.keys()}  # noqa: SIM118
    if not inherit:
        shareable |= {Tag("PixelMeasuresSequence"), Tag("PlaneOrientationSequence")}
    shared = Dataset()
    for element in list(per_frame[0]):
        others = (groups.get(element.tag) for groups in per_frame)
        if element.tag in shareable | {Tag(MAPPINGS)} and all(o is element or o == element for o in others):
            shared.add(element)
            for groups in per_frame:
                del groups[element.tag]
    header.NumberOfFrames = len(frames)
    header.SharedFunctionalGroupsSequence, header.PerFrameFunctionalGroupsSequence = [shared], per_frame


def _derive_groups(source: Dataset) -> Dataset:
    groups = copy_inheritable(source)
    for element in groups.iterall():
        if element.keyword == "FrameType":
            element.value = ["DERIVED", *element.value[1:]]
    return groups


def _update_groups(groups: Dataset, changes: dict[str, Any]) -> None:
    for group in {FUNCTIONAL_GROUPS[keyword] for keyword in changes.keys() & FUNCTIONAL_GROUPS.keys()}:
        group_changes = {
            keyword: value for keyword, value in changes.items() if FUNCTIONAL_GROUPS.get(keyword) == group
        }
        if group not in group_changes:
            entry = deepcopy(groups[group][0]) if groups.get(group) else Dataset()
            _apply_changes(group_changes, entry)
            group_changes = {group: [entry] if len(entry) else None}
        _apply_changes(group_changes, groups)


def _set_stack_position(content: Dataset, header: Dataset, position: int) -> None:
    if "StackID" in content:
        content.InStackPositionNumber = position
    if not (dimensions := header.get("DimensionIndexSequence")):
        content.pop("DimensionIndexValues", None)
    elif "DimensionIndexValues" in content:
        indices = np.atleast_1d(content.DimensionIndexValues).tolist()
        for n, dimension in enumerate(dimensions):
            if dimension.DimensionIndexPointer in _SLICE_POINTERS:
                indices[n] = position
        content.DimensionIndexValues = indices
