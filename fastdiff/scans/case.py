"""A case: its scans read, validated and aligned to one grid, and the voxels that all of them have."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import get_args

import numpy as np

from fastdiff.errors import InputError, raise_all
from fastdiff.scans.alignment import REGION, Alignment, align_scans
from fastdiff.scans.formats.detection import Format
from fastdiff.scans.geometry import Axis, get_stack_spacing, to_stack
from fastdiff.scans.io import read
from fastdiff.scans.scan import Scan
from fastdiff.scans.values import as_mask, require_finite

_TARGET = "target"  # the only role that "auto" deforms: prediction has to reproduce the inputs' alignment
_DECIMAL = re.compile(r"(\d+\.\d+)")


@dataclass
class Case:
    """Each mask broadcasts to `Scan.voxels`, or is None where it would be all true."""

    scans: dict[str, Scan]  # by role; all lie on the grid
    grid: Scan
    coverage_mask: np.ndarray | None = None  # in every field of view, and in no slice that only some lack
    valid_mask: np.ndarray | None = None  # covered, in the region, and not padding
    notes: list[str] = field(default_factory=list)  # what was done to the scans, without paths
    spacings: dict[str, dict[Axis, tuple[float, ...]]] = field(default_factory=dict)  # before resampling

    def restrict(self, mask: np.ndarray | None) -> None:
        self.valid_mask = intersect_masks(self.valid_mask, mask)

    def stack_mask(self, mask: np.ndarray | None, axis: Axis) -> np.ndarray | None:
        """`mask` in the order of `to_stack`: (volumes, slices, 1, rows, columns)."""
        if mask is None:
            return None
        full = np.broadcast_to(mask, (*self.grid.voxels.shape[:4], 1)).view(np.uint8)
        return to_stack(self.grid.with_data(full.reshape(self.grid.shape)), axis).view(bool)


def intersect_masks(*masks: np.ndarray | None) -> np.ndarray | None:
    """None stands for a mask that is all true."""
    present = [mask for mask in masks if mask is not None]
    return None if not present or (result := reduce(np.logical_and, present)).all() else result


def read_scans(sources: Mapping[str, Path | Scan], masks: Collection[str]) -> dict[str, Scan]:
    """Finite scans, of which those with a role in `masks` are label maps. One error lists every failure."""
    scans, errors = {}, []
    for role, source in sources.items():
        try:
            scan = source if isinstance(source, Scan) else read(source)
            require_finite(scan)
            scans[role] = as_mask(scan) if role in masks or role == REGION else replace(scan, is_mask=False)
        except InputError as error:
            errors.append(str(error))
    raise_all(errors)
    return scans


def load_case(sources: Mapping[str, Path | Scan], masks: Collection[str], alignment: Alignment) -> Case:
    """The first scan gives the grid. A scan that lies on it already is reordered, not resampled."""
    scans = read_scans(sources, masks)
    # A DICOM SEG may omit its empty slices, so any other scan is a better grid.
    grid_role = min(scans, key=lambda role: (role == REGION, scans[role].source.format is Format.DICOM_SEG))
    alignments = {role: "rigid" if alignment == "auto" and role != _TARGET else alignment for role in scans}
    aligned, notes = align_scans(scans, grid_role, alignments)
    region = aligned.pop(REGION, None)

    coverage = intersect_masks(*(one.field_mask for one in aligned.values()))
    blanks = [one.blank_mask for one in aligned.values() if not one.scan.is_mask]
    if any(blank is not None for blank in blanks):
        stacked = np.array(np.broadcast_arrays(*(np.False_ if blank is None else blank for blank in blanks)))
        coverage = intersect_masks(coverage, np.asarray(stacked.all(0) | ~stacked.any(0)))
    if coverage is not None:
        if not coverage.any():
            raise InputError(f"{' and '.join(s.label for s in scans.values())}: no voxel lies in them all")
        notes.append(f"{1 - coverage.mean():.1%} of the voxels are missing from a scan")
    valid_mask = intersect_masks(
        coverage,
        region.scan.voxels != 0 if region else None,
        *(one.measured_mask for one in aligned.values()),
    )
    spacings = {
        role: {
            axis: tuple(get_stack_spacing(scan, axis).tolist())
            for axis in get_args(Axis)
            if scan.source.has_geometry
        }
        for role, scan in scans.items()
    }
    return Case(
        {role: one.scan for role, one in aligned.items()},
        scans[grid_role],
        coverage,
        valid_mask,
        notes,
        spacings,
    )


def summarise_notes(notes_by_case: Mapping[str, Sequence[str]]) -> list[str]:
    """One line for each type of note. Notes that differ only in decimal numbers merge into ranges."""
    groups = defaultdict(list)
    for name, notes in notes_by_case.items():
        for note in notes:
            parts = _DECIMAL.split(note)
            groups[tuple(parts[::2])].append((name, parts[1::2]))
    lines = []
    for texts, members in groups.items():
        names, rows = zip(*members, strict=True)
        columns = [sorted(set(column), key=float) for column in zip(*rows, strict=True)]
        ranges = [column[0] if len(column) == 1 else f"{column[0]}–{column[-1]}" for column in columns]
        line = "".join(text + numbers for text, numbers in zip(texts, [*ranges, ""], strict=True))
        if len(names) <= 3:
            lines.append(f"{', '.join(names)}: {line}")
            continue
        if varying := [index for index, column in enumerate(columns) if len(column) > 1]:
            line += f" (largest in {max(members, key=lambda member: float(member[1][varying[0]]))[0]})"
        lines.append(f"{len(names)} cases: {line}")
    return lines
