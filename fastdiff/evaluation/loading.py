"""Loading a case for scoring. Only the truth's own gaps and the region narrow a score; a result's do not."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastdiff.errors import InputError
from fastdiff.scans import Scan, choose_axis, find_foreground, from_stack, resample_to_even_spacing, to_stack
from fastdiff.scans.alignment import REGION, AlignedScan, Alignment, align_scans, reorder_onto
from fastdiff.scans.case import Case, intersect_masks, read_scans
from fastdiff.scans.formats.detection import Format
from fastdiff.scans.padding import fill_padding
from fastdiff.scans.pairing import Sources
from fastdiff.scans.regions import restrict_to_body
from fastdiff.scans.scan import MAX_VOXELS

TRUTH, RESULT, BASELINE, IMAGE = "truth", "result", "baseline", "image"
BODY, OVERLAP = "body", "overlap"

# Of the truth's anatomy. A correct result may be constant in a slice that holds only the tip of it.
_MAX_BLANK_FRACTION = 0.005
_MAX_MOTION_MM, _MAX_MOTION_LOSS = 10.0, 0.15  # of a patient within one study, and the voxels that it costs


class CaseLoader(NamedTuple):
    masks: bool
    alignment: Alignment
    named_regions: frozenset[str]  # of BODY and OVERLAP

    def load(self, sources: Sources) -> Case:
        """On the truth's grid, unless the alignment is deformable: then the truth moves to the image's."""
        scans = read_scans({TRUTH: sources[TRUTH]} | sources, sources if self.masks else ())
        grid_role, alignments = TRUTH, dict.fromkeys(scans, self.alignment)
        if self.alignment == "deformable":
            grid_role, alignments = (
                IMAGE,
                {role: self.alignment if role == TRUTH else "header" for role in scans},
            )
        elif scans[TRUTH].source.format is Format.DICOM_SEG:
            scans[TRUTH] = _restore_empty_frames(scans[TRUTH], scans)
        aligned, notes = align_scans(scans, grid_role, alignments)
        aligned.pop(IMAGE, None)
        region, truth = aligned.pop(REGION, None), aligned[TRUTH]
        results = {role: one for role, one in aligned.items() if role != TRUTH}

        narrowing = [
            one for one in results.values() if OVERLAP in self.named_regions or _is_other_acquisition(one)
        ]
        coverage = intersect_masks(
            *(one.field_mask for one in (truth, *narrowing)),
            *(
                ~one.blank_mask
                for one in (truth, *(narrowing if OVERLAP in self.named_regions else ()))
                if one.blank_mask is not None
            ),
        )
        valid_mask = intersect_masks(
            coverage, truth.measured_mask, region.scan.voxels != 0 if region else None
        )
        grid = truth.scan if grid_role == TRUTH else scans[grid_role]
        case = Case({role: one.scan for role, one in aligned.items()}, grid, coverage, valid_mask, notes)
        if BODY in self.named_regions:
            restrict_to_body(case, [TRUTH])
        if case.valid_mask is not None and not case.valid_mask.any():
            raise InputError(f"{truth.scan.label}: none of its voxels lies in the region")
        for role, one in results.items():
            _require_same_channels(one.scan, truth.scan)
            _check_gaps(role, one, case)
        if coverage is not None:
            notes.append(
                f"{1 - coverage.mean():.1%} of the voxels are missing from a scan, and are not scored"
            )
            if self.masks and (count := np.count_nonzero(truth.scan.voxels * ~coverage)):
                fraction = count / np.count_nonzero(truth.scan.data)
                notes.append(f"{fraction:.1%} of the truth's labelled voxels are not scored")
        return case

    def with_image(self, volume: Case, index: int, source: Path | Scan) -> Case:
        """The volume with a scan to draw. It is read apart from the case, so that it changes no score."""
        image = read_scans({IMAGE: source}, ())[IMAGE]
        image = _extract_volume(fill_padding(image), min(index, image.voxels.shape[3] - 1))
        scans = {TRUTH: volume.grid, IMAGE: image}
        aligned, _ = align_scans(
            scans, TRUTH, dict.fromkeys(scans, "exact" if self.alignment == "exact" else "header")
        )
        return replace(volume, scans=volume.scans | {IMAGE: clear_outside(*aligned[IMAGE][:2])})


def _is_other_acquisition(scan: AlignedScan) -> bool:
    """Whether registration explains the voxels that `scan` lacks, as for a cone-beam CT."""
    if not scan.displacement_mm or scan.field_mask is None:
        return False
    return scan.displacement_mm > _MAX_MOTION_MM or scan.field_mask.mean() > 1 - _MAX_MOTION_LOSS


def _restore_empty_frames(truth: Scan, scans: Mapping[str, Scan]) -> Scan:
    """A SEG may omit its empty frames. They are background, in which a result's labels are errors."""
    if scans[RESULT].source.format is not Format.DICOM_SEG and (full := reorder_onto(truth, scans[RESULT])):
        return full
    truth = resample_to_even_spacing(truth)
    shape = np.array(truth.voxels.shape[:3])
    indices = [np.zeros(3), shape - 1]
    for scan in (scans[role] for role in (RESULT, BASELINE) if role in scans):
        ends: list[Iterable[float]] = [
            (0, scan.voxels.shape[0] - 1),
            (0, scan.voxels.shape[1] - 1),
            scan.slice_indices[[0, -1]],
            [1],
        ]
        indices += [np.linalg.solve(truth.affine, scan.affine @ corner)[:3] for corner in product(*ends)]
    low, high = np.rint([np.min(indices, 0), np.max(indices, 0)])
    if not truth.source.has_geometry or np.prod(high - low + 1) > MAX_VOXELS:
        return truth
    affine = truth.affine.copy()
    affine[:3, 3] += affine[:3, :3] @ low
    padding = [*np.c_[-low, high + 1 - shape].astype(int).tolist(), (0, 0), (0, 0)]
    return truth.with_voxels(np.pad(truth.voxels, padding), affine, axes=3)


def _require_same_channels(scan: Scan, truth: Scan) -> None:
    if scan.colour != truth.colour:
        expected, actual = ("colour", "grey") if truth.colour else ("grey", "colour")
        raise InputError(f"{scan.label}: expected a {expected} image like {truth.label}, got a {actual} one")


def _check_gaps(role: str, result: AlignedScan, case: Case) -> None:
    """What a mask lacks is background. An image has no such value, so its gaps are an error."""
    truth = case.scans[TRUTH]
    valid = np.broadcast_to(
        True if case.valid_mask is None else case.valid_mask, (*truth.voxels.shape[:4], 1)
    )
    advice = f"To score only the rest, add --region {OVERLAP}"
    if result.field_mask is not None and (count := np.count_nonzero(valid & ~result.field_mask)):
        fraction = count / np.count_nonzero(valid)
        if not truth.is_mask:
            raise InputError(
                f"{result.scan.label}: expected to cover {truth.label}, but {fraction:.2%} of the scored "
                f"voxels lie outside its field of view. {advice}"
            )
        case.notes.append(f"{fraction:.1%} of the voxels lie outside the {role}, and count as background")
    if result.blank_mask is not None and (valid & result.blank_mask).any():
        axis = choose_axis(truth)
        anatomy = valid & from_stack(find_foreground(to_stack(truth, axis)), truth, axis).voxels.astype(bool)
        fraction = np.count_nonzero(anatomy & result.blank_mask) / (np.count_nonzero(anatomy) or 1)
        if fraction > _MAX_BLANK_FRACTION:
            raise InputError(
                f"{result.scan.label}: is blank in slices that hold {fraction:.1%} of the anatomy of "
                f"{truth.label}. {advice}"
            )


def clear_outside(scan: Scan, inside: np.ndarray | None) -> Scan:
    if inside is None:
        return scan
    return scan.with_data(np.where(inside, scan.voxels, scan.data.min()).reshape(scan.data.shape))


def _extract_volume(scan: Scan, index: int) -> Scan:
    return scan.with_voxels(
        scan.voxels[:, :, :, index : index + 1], scan.affine, axes=min(len(scan.shape), 3)
    )


def iterate_volumes(case: Case) -> Iterator[tuple[int, Case]]:
    """Each volume of a 4-D case that has valid voxels, by index. Any other case is one volume."""
    for index in range(case.grid.voxels.shape[3]):
        coverage_mask, valid_mask = (
            mask if mask is None or mask.shape[3] == 1 else mask[:, :, :, index : index + 1]
            for mask in (case.coverage_mask, case.valid_mask)
        )
        if valid_mask is None or np.any(valid_mask):
            scans = {role: _extract_volume(scan, index) for role, scan in case.scans.items()}
            yield index, Case(scans, _extract_volume(case.grid, index), coverage_mask, valid_mask)
