"""Pairing collections of scans into cases. Each is a file, a directory, a glob, a `Scan`, or a list."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from fastdiff.errors import InputError, raise_all
from fastdiff.scans.discovery import find
from fastdiff.scans.formats.detection import get_scan_stem
from fastdiff.scans.scan import Scan

ScanLike = str | os.PathLike[str] | Scan
ScanCollection = ScanLike | Sequence[ScanLike] | Mapping[str, ScanLike]  # a mapping is by case name
Sources = dict[str, Path | Scan]  # one case's scans, by role

_CHANNEL_NAME = re.compile(r"(.+)_(\d{4})")  # nnU-Net's CASE_0000, CASE_0001...


def is_list(value: object) -> bool:
    return isinstance(value, list | tuple)


def as_source(role: str, value: object) -> Path | Scan:
    if isinstance(value, Scan):
        return value
    if isinstance(value, str | os.PathLike) and os.fspath(value):
        return Path(value).expanduser()
    hint = "; wrap an array as fastdiff.Scan(array, affine)" if hasattr(value, "shape") else ""
    raise InputError(
        f"{role}: expected a path or a Scan, got {type(value).__name__ if hint else value!r}{hint}"
    )


def get_source_path(source: Path | Scan) -> Path | None:
    return source.path if isinstance(source, Scan) else source


def list_cases(role: str, scans: ScanCollection, stacks: bool = False) -> dict[str, Path | Scan]:
    """A collection's scans by case name. With `stacks`, a directory of numbered images is one volume."""
    if isinstance(scans, Mapping) and scans:
        return {str(name): as_source(role, scan) for name, scan in scans.items()}
    if not is_list(scans) and isinstance(source := as_source(role, scans), Path):
        return dict(find(source, stacks=stacks))
    sources = [as_source(role, item) for item in (scans if isinstance(scans, list | tuple) else [scans])]
    if not sources:
        raise InputError(f"{role}: expected scans, got an empty list")
    return dict(zip(_derive_case_names([*map(get_source_path, sources)]), sources, strict=True))


def _derive_case_names(paths: list[Path | None]) -> list[str]:
    """The file names; if those repeat, the directory names that differ; or else the indices."""
    files = [path for path in paths if path]
    if len(files) == len(paths):
        parts = [(*path.absolute().parent.parts, get_scan_stem(path)) for path in files]
        varies = [len(set(column)) > 1 for column in zip(*parts, strict=False)]
        by_directory = [
            "_".join(part for part, kept in zip(path_parts, varies, strict=False) if kept)
            for path_parts in parts
        ]
        for names in ([path_parts[-1] for path_parts in parts], by_directory):
            if len(set(names)) == len(paths):
                return names
    return [f"{index:0{len(str(len(paths) - 1))}}" for index in range(len(paths))]


def _group_by_channel(cases: Mapping[str, Path | Scan]) -> list[dict[str, Path | Scan]]:
    """The scans of each channel by case name, if all are named as nnU-Net's; otherwise an empty list."""
    channels: dict[int, dict[str, Path | Scan]] = defaultdict(dict)
    for name, source in cases.items():
        if not (match := _CHANNEL_NAME.fullmatch(name)):
            return []
        channels[int(match[2])][match[1]] = source
    return [channels[index] for index in sorted(channels)] if max(channels) == len(channels) - 1 else []


def split_channels(
    inputs: Sequence[ScanCollection], *, target: ScanCollection | None = None, count: int = 0
) -> Sequence[ScanCollection]:
    """One input for each channel of a single collection in nnU-Net's layout; otherwise `inputs` as they are.

    Slices are often numbered alike, so the case names must be those of `target`, or the channels `count`.
    """
    if len(inputs) != 1 or (target is None and count < 2):
        return inputs
    if len(channels := _group_by_channel(list_cases("input", inputs[0]))) < 2:
        return inputs
    if target is None:
        return channels if len(channels) == count else inputs
    return inputs if channels[0].keys().isdisjoint(list_cases("target", target)) else channels


def pair_cases(
    collections: Mapping[str, ScanCollection], stacks: bool = False
) -> tuple[dict[str, Sources], list[str]]:
    """The cases that every collection has, by name, and a message for each of the others.

    Collections of one scan always pair. Lists of one length pair in their order, if their names do not match.
    """
    scans_by_role = {role: list_cases(role, scans, stacks) for role, scans in collections.items()}
    for role, cases in scans_by_role.items():
        names = {name for other in scans_by_role if other != role for name in scans_by_role[other]}
        if len(channels := _group_by_channel(cases)) == 1 and not names.isdisjoint(channels[0]):
            scans_by_role[role] = channels[0]
    first, *others = scans_by_role.values()
    lengths = {len(cases) for cases in scans_by_role.values()}
    unrelated = all(map(is_list, collections.values())) and any(
        first.keys().isdisjoint(cases) for cases in others
    )
    if lengths == {1} or (unrelated and len(lengths) == 1):
        rows = zip(first, *(cases.values() for cases in scans_by_role.values()), strict=True)
        return {name: dict(zip(scans_by_role, row, strict=True)) for name, *row in rows}, []

    pairs, unpaired = {}, []
    for name in dict.fromkeys(name for cases in scans_by_role.values() for name in cases):
        sources = {role: cases[name] for role, cases in scans_by_role.items() if name in cases}
        if missing_from := [
            _describe_collection(role, collections[role]) for role in collections if role not in sources
        ]:
            where = get_source_path(next(iter(sources.values()))) or "scan"
            unpaired.append(f"{where}: case {name!r} has no match in {' or '.join(missing_from)}")
        else:
            pairs[name] = sources
    return pairs, unpaired


def _describe_collection(role: str, scans: ScanCollection) -> str:
    return os.fspath(scans) if isinstance(scans, str | os.PathLike) else f"the {role} scans"


def collect_cases(
    collections: Mapping[str, ScanCollection], stacks: bool, skip_unpaired: bool
) -> tuple[dict[str, Sources], list[str], list[str]]:
    """The complete cases; and the others, as errors or, if they may be skipped, as notes."""
    cases, unpaired = pair_cases(collections, stacks)
    if not cases:
        raise_all(unpaired)
    if skip_unpaired:
        return cases, [], [f"Skipped {line}" for line in unpaired]
    return cases, [f"{line} (--skip-unpaired goes on without it)" for line in unpaired], []
