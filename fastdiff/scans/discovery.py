"""Finding the scans in a file, a directory or a glob."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path

from fastdiff.errors import InputError, raise_all
from fastdiff.scans.formats.bids import is_dataset, list_dataset_cases
from fastdiff.scans.formats.detection import (
    IMAGE_2D_FORMATS,
    Format,
    detect_formats,
    format_open_error,
    get_scan_stem,
    get_scan_suffix,
    is_broken_link,
    list_scan_files,
    list_visible_entries,
    sort_numbered_images,
)
from fastdiff.scans.scan import wrap_read_errors

# "**/" alone, or a run of other wildcards: "p??" must name p11 "11", not a repeat of "1".
_WILDCARDS = re.compile(r"((?<![^/])\*\*/|(?:[*?]|\[!?\]?[^\]/]*\])+)")

UNCERTAINTY_DIRECTORY = "uncertainty"  # where `predict` puts its maps, which are not cases of their own

_Cases = list[tuple[str, Path]]


def find(spec: str | Path, *, stacks: bool = False) -> dict[str, Path]:
    """The scans of a file, a directory or a glob, sorted by case name.

    With `stacks`, a directory of numbered 2-D images is one volume instead of a case for each image.
    """
    path = Path(spec).expanduser()
    with wrap_read_errors(path):
        if path.is_file():
            cases = [(get_scan_stem(path), path)]
        elif is_dataset(path):
            cases = list_dataset_cases(path)
        elif path.is_dir():
            cases = _list_directory_cases(path, stacks)
        elif is_broken_link(path):
            raise InputError(format_open_error(path))
        elif _WILDCARDS.search(str(path)):
            cases = _list_glob_cases(path.as_posix(), stacks)
        else:
            raise InputError(f"{spec}: no such file or directory")
    if not cases:
        raise InputError(
            f"{spec}: expected scans, found none. For files in subdirectories, give a quoted glob such as "
            "'cases/*/t1.nii.gz'"
        )
    return _index_by_name(cases)


def _index_by_name(cases: _Cases) -> dict[str, Path]:
    named = defaultdict(list)
    for name, path in cases:
        # A leading dot would hide the result, and ".." would leave its directory.
        named[re.sub(r"[\\\x00-\x1f]", "_", name).lstrip(".") or "scan"].append(path)
    raise_all(
        [
            f"{' and '.join(map(str, paths))}: expected one scan for a case, but each is named {name!r}"
            for name, paths in named.items()
            if len(paths) > 1
        ]
    )
    return {name: named[name][0] for name in sorted(named)}


def _join_name(parts: Iterable[str]) -> str:
    return "_".join(part for part, _ in groupby(filter(None, parts)))


def _drop_analyze_data(paths: Iterable[Path]) -> list[Path]:
    """An .img beside its .hdr is the same scan."""
    paths = list(paths)
    headers = {
        path.parent / get_scan_stem(path) for path in paths if get_scan_suffix(path).startswith(".hdr")
    }
    return [
        p
        for p in paths
        if not (get_scan_suffix(p).startswith(".img") and p.parent / get_scan_stem(p) in headers)
    ]


def _list_dicom_files(files: dict[Path, Format]) -> list[Path]:
    return [file for file, file_format in files.items() if file_format is Format.DICOM]


def _is_one_scan(files: dict[Path, Format], stacks: bool) -> bool:
    """Whether a directory's files are the slices of one scan. Images beside DICOM are previews."""
    dicom = _list_dicom_files(files)
    if len(dicom) > 1:
        from fastdiff.scans.formats.dicom.headers import is_single_scan

        return is_single_scan(dicom)
    if dicom:
        return len(files) == 1
    return stacks and len(sort_numbered_images(files)) > 1


def _list_directory_cases(directory: Path, stacks: bool) -> _Cases:
    files = list_scan_files(directory)
    nested = _find_scan_directories(directory, stacks)
    cases = [
        (_join_name([*p.parent.relative_to(directory).parts, p.name if p.is_dir() else get_scan_stem(p)]), p)
        for p in nested
    ]
    lone_file_among_series = len(files) == 1 and nested
    if _is_one_scan(files, stacks) and not lone_file_among_series:
        cases.append((directory.resolve().name, directory))
        files = {
            file: file_format
            for file, file_format in files.items()
            if file_format not in (Format.DICOM, *IMAGE_2D_FORMATS)
        }
    elif dicom := _list_dicom_files(files):
        from fastdiff.scans.formats.dicom.headers import find_non_image_files

        for file in find_non_image_files(dicom):
            del files[file]
    return cases + [(get_scan_stem(file), file) for file in _drop_analyze_data(files)]


def _find_scan_directories(directory: Path, stacks: bool) -> list[Path]:
    """Archives export DICOM as patient/study/series, so series are looked for at any depth."""
    scan_paths = []
    for child in filter(Path.is_dir, list_visible_entries(directory)):
        if child.name == UNCERTAINTY_DIRECTORY:
            continue
        if _is_one_scan(files := list_scan_files(child), stacks):
            scan_paths.append(child)
        elif not directory.resolve().is_relative_to(child.resolve()):
            if len(dicom := _list_dicom_files(files)) > 1:
                from fastdiff.scans.formats.dicom.headers import list_series_views

                scan_paths += list_series_views(dicom)
            scan_paths += _find_scan_directories(child, stacks)
    return scan_paths


def _list_glob_cases(pattern: str, stacks: bool) -> _Cases:
    if Path(pattern).name == "**":
        pattern += "/*"
    _require_readable_directories(pattern)
    matches = _expand_glob(pattern)
    files = detect_formats(matches)
    scans = [p for p in matches if p in files or (p.is_dir() and _is_one_scan(list_scan_files(p), stacks))]
    directories = set(filter(Path.is_dir, scans))
    pieces = _WILDCARDS.split(pattern)
    pieces[::2] = map(re.escape, pieces[::2])
    pieces[1::2] = map(_to_capture_group, pieces[1::2])
    regex = re.compile("".join(pieces), re.DOTALL)
    return [
        (_extract_case_name(regex, p), p) for p in _drop_analyze_data(scans) if p.parent not in directories
    ]


def _expand_glob(pattern: str) -> list[Path]:
    # Unlike Path.glob, this takes absolute patterns and skips hidden entries.
    paths = map(Path, sorted(set(glob.glob(pattern, recursive=True))))  # noqa: PTH207
    return [path for path in paths if path.name != "lost+found"]


def _require_readable_directories(pattern: str) -> None:
    """A glob silently skips the directories that it cannot enter, and therefore the cases in them."""
    parts, errors = Path(pattern).parts, {}
    for depth in range(1, len(parts)):
        for path in _expand_glob(str(Path(*parts[:depth]))):
            try:
                os.stat(f"{path}/.")  # noqa: PTH116
                if _WILDCARDS.search(parts[depth]) or parts[depth - 1] == "**":
                    os.scandir(path).close()
            except OSError as error:
                is_file = isinstance(error, NotADirectoryError) or (
                    isinstance(error, FileNotFoundError) and get_scan_suffix(path)
                )
                if not is_file:
                    errors[path] = format_open_error(path, error)
    raise_all(list(errors.values()))


def _to_capture_group(wildcards: str) -> str:
    """The glob has already chosen the files, so a character class need only count as one character."""
    if wildcards == "**/":
        return "((?:[^/]+/)*)"
    characters = re.sub(r"\[!?\]?[^\]]*\]", "?", wildcards)
    return "(" + "".join("[^/]*" if character == "*" else "[^/]" for character in characters) + ")"


def _extract_case_name(regex: re.Pattern[str], path: Path) -> str:
    text = path.as_posix()
    without_suffix = text[: len(text) - len(get_scan_suffix(path))]
    match = regex.fullmatch(text)
    matched = (
        [without_suffix[slice(*match.span(group + 1))] for group in range(regex.groups)] if match else []
    )
    return _join_name("/".join(matched).split("/")) or get_scan_stem(path)
