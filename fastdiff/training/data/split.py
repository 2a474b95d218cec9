"""Which volumes are held out. The split does not depend on the seed, so that runs can be compared.

What is held out has foreground if any can be spared: on blank slices, a model that marks nothing is perfect.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastdiff.errors import InputError
from fastdiff.tasks.parts.loader import Split
from fastdiff.training.data.cache import CachedVolume

_HELD_OUT_FRACTION = 0.2  # of the patients
_MIN_HELD_OUT, _MAX_HELD_OUT = 2, 16  # with fewer, one lucky case could select the weights
_MIN_CASE_COUNT = 5  # below this, slices are held out instead
_MIN_PATIENT_DIRECTORIES = 3  # two are more likely to be classes, and one would be half of the data
_MIN_AREA_FRACTION = 0.25  # of the median slice's; a smaller scan does not represent the rest
_MAX_LISTED_NAMES = 20


class CachedCase(NamedTuple):
    name: str
    volumes: list[CachedVolume]
    directory: Path | None = None  # of a single 2-D image


def _select_slices(volume: CachedVolume, start: int, stop: int) -> CachedVolume:
    is_inside = (volume.anchors[:, 0] >= start) & (volume.anchors[:, 0] < stop)
    return replace(
        volume,
        offset=volume.offset + start * volume.slice_size,
        slice_count=stop - start,
        is_whole=False,
        anchors=volume.anchors[is_inside] - (start, 0, 0),
    )


def _format_names(names: Sequence[str]) -> str:
    rest = len(names) - _MAX_LISTED_NAMES
    return ", ".join(names[:_MAX_LISTED_NAMES]) + (f" and {rest} more" if rest > 0 else "")


def _split_by_slices(cases: Sequence[CachedCase], min_slice_count: int) -> Split[CachedVolume]:
    """Holds out an eighth of each volume's foreground slices: the last ones of a typical area."""
    training, validation, names = [], [], {}
    for name, volume in ((case.name, volume) for case in cases for volume in case.volumes):
        areas = np.bincount(volume.anchors[:, 0], minlength=1)
        filled = np.flatnonzero(areas)
        if not len(filled) or np.ptp(filled) + 1 < 2 * min_slice_count:
            training.append(volume)
            continue
        count = max(min_slice_count, int(np.ptp(filled) + 1) // 8)
        last = np.flatnonzero(areas >= np.median(areas[filled]) / 2)[-1]
        stop = int(max(last + 1, filled[0] + count + min_slice_count))
        validation.append(_select_slices(volume, stop - count, stop))
        training.append(_select_slices(volume, 0, stop - count))
        if volume.slice_count - stop >= min_slice_count:
            training.append(_select_slices(volume, stop, volume.slice_count))
        names[name] = True
    total = sum(volume.slice_count for volume in validation)
    return Split(
        training,
        validation,
        f"{total} slices, as there are too few cases to spare two: {_format_names([*names])}",
    )


def split_by_cases(
    cases: Sequence[CachedCase], indices: Sequence[int], names: Sequence[str] = (), remark: str = ""
) -> Split[CachedVolume]:
    held_out, listed = set(indices), _format_names(names or [cases[i].name for i in indices])
    training = [volume for i, case in enumerate(cases) if i not in held_out for volume in case.volumes]
    validation = [volume for i in indices for volume in cases[i].volumes]
    return Split(training, validation, f"{len(indices)} of {len(cases)} cases{remark}: {listed}")


def _group_by_patient(cases: Sequence[CachedCase]) -> list[tuple[str, list[int]]]:
    """The name and the case indices of each. 2-D images in one directory of several are one patient's."""
    is_grouped = len({case.directory for case in cases} - {None}) >= _MIN_PATIENT_DIRECTORIES
    groups: dict[Path | int, list[int]] = defaultdict(list)
    for index, case in enumerate(cases):
        groups[case.directory if is_grouped and case.directory else index].append(index)
    return [
        (
            f"the directory {key.name}"
            if isinstance(key, Path) and len(indices) > 1
            else cases[indices[0]].name,
            indices,
        )
        for key, indices in groups.items()
    ]


def find_case_indices(cases: Sequence[CachedCase], names: Sequence[str]) -> tuple[int, ...]:
    """Of the cases with these names, or of the 2-D images in directories with these names."""
    matches = {
        name: [
            i for i, case in enumerate(cases) if name in (case.name, case.directory and case.directory.name)
        ]
        for name in names
    }
    if unknown := [name for name, indices in matches.items() if not indices]:
        raise InputError(
            f"validate: expected case names, such as {_format_names([case.name for case in cases])}; "
            f"got {', '.join(map(repr, unknown))}"
        )
    result = tuple(sorted({index for indices in matches.values() for index in indices}))
    if len(result) == len(cases):
        raise InputError("validate: names every case, which leaves none to train on")
    return result


def split_cases(cases: Sequence[CachedCase], min_slice_count: int) -> Split[CachedVolume]:
    patients = _group_by_patient(cases)
    filled = [p for p in patients if any(len(volume.anchors) for i in p[1] for volume in cases[i].volumes)]
    if len(filled) < _MIN_CASE_COUNT and (by_slices := _split_by_slices(cases, min_slice_count)).validation:
        return by_slices
    if len(patients) < 2:
        raise InputError(
            f"expected two cases, or {2 * min_slice_count} slices that are not blank, so that one can be "
            "held out; got fewer"
        )
    candidates = filled if len(filled) > 1 else [patient for patient in patients if patient not in filled]
    areas = [cases[i].volumes[0].height * cases[i].volumes[0].width for _, (i, *_) in candidates]
    min_area = _MIN_AREA_FRACTION * np.quantile(areas, 0.5, method="lower")
    candidates = [patient for patient, area in zip(candidates, areas, strict=True) if area >= min_area]
    count = min(max(_MIN_HELD_OUT, round(len(candidates) * _HELD_OUT_FRACTION)), _MAX_HELD_OUT)
    count = count if len(candidates) >= _MIN_CASE_COUNT else 1
    held_out = [candidates[(2 * i + 1) * len(candidates) // (2 * count)] for i in range(count)]
    remark = "" if len(filled) > 1 else ", which are blank, so the latest weights are kept"
    return split_by_cases(
        cases, [i for _, indices in held_out for i in indices], [name for name, _ in held_out], remark
    )
