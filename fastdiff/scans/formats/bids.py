"""BIDS: the images of a dataset, and a derivative dataset of results."""

import json
import logging
import os
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fastdiff import __version__
from fastdiff.errors import InputError
from fastdiff.files import stage_output
from fastdiff.scans.formats.detection import get_scan_stem, get_scan_suffix, list_visible_entries
from fastdiff.scans.formats.sidecars import DATASET_DESCRIPTION, find_dataset_root, read_json
from fastdiff.scans.scan import Scan

_log = logging.getLogger(__name__)

NIFTI_SUFFIXES = (".nii", ".nii.gz")
_BIDS_VERSION = "1.10.0"
_PIPELINE = "fastdiff"
_SOURCE_LINK = "source"
_IMAGE_DATATYPES = ("anat", "func", "dwi", "perf", "pet", "ct")
_NOT_AN_INTENSITY_IMAGE = re.compile(r".*(_(mask|defacemask|dseg|probseg|phase)|_part-phase_.*)")
_DESC_ENTITY = re.compile(r"_desc-([^_]+)")
# Identifiers that dcm2niix writes unless it anonymises, and fields that hold only for the source's files.
_OMITTED_KEYS = re.compile(
    r"Patient(Name|ID|BirthDate)|AccessionNumber|StudyID|ReferringPhysicianName|\w+InstanceUID"
    r"|AcquisitionDateTime|ImageType|IntendedFor|RawSources|B0Field\w+"
)
_PER_SLICE_KEYS = ("SliceTiming", "SpacingBetweenSlices")


def is_dataset(directory: Path) -> bool:
    return (directory / DATASET_DESCRIPTION).is_file() and any(directory.glob("sub-*/"))


def list_dataset_cases(root: Path) -> list[tuple[str, Path]]:
    """The name and path of each intensity image. A name omits `desc`, so a result pairs with its source."""
    cases, skipped_count = _find_images(root)
    if skipped_count:
        _log.info("%s: skipped %d field maps, phase images or masks", root, skipped_count)
    return cases


def _find_images(root: Path) -> tuple[list[tuple[str, Path]], int]:
    """The cases of a dataset, and the number of its other volumes."""
    directories = [entry for entry in _list_directories(root) if entry.name.startswith("sub-")]
    directories += [
        entry for each in directories for entry in _list_directories(each) if entry.name.startswith("ses-")
    ]
    volumes = [
        file
        for directory in directories
        for datatype in _list_directories(directory)
        for file in list_visible_entries(datatype)
        if get_scan_suffix(file) in NIFTI_SUFFIXES
    ]
    images = [
        file
        for file in volumes
        if file.parent.name in _IMAGE_DATATYPES and not _NOT_AN_INTENSITY_IMAGE.fullmatch(get_scan_stem(file))
    ]
    names = {file: _DESC_ENTITY.sub("", get_scan_stem(file)) for file in images}
    counts = Counter(names.values())
    cases = [(name if counts[name] == 1 else get_scan_stem(file), file) for file, name in names.items()]
    return cases, len(volumes) - len(images)


def _list_directories(parent: Path) -> list[Path]:
    return [entry for entry in list_visible_entries(parent) if entry.is_dir()]


def prepare_derivative(
    sources: Mapping[str, Path | None], root: Path, description: str, map_directory: str
) -> dict[str, Path]:
    """Create a derivative at `root`, and return each case's result path in it, without a file suffix.

    This applies if `sources` is a whole BIDS dataset, or a part of one and `root` is below a directory named
    `derivatives`. Otherwise nothing is created, and no paths are returned.
    """
    files = {name: file for name, file in sources.items() if file and get_scan_suffix(file) in NIFTI_SUFFIXES}
    source_roots = {find_dataset_root(file) for file in files.values()}
    if len(files) < len(sources) or len(source_roots) != 1 or not (source_root := source_roots.pop()):
        return {}
    is_whole_dataset = files.keys() == dict(_find_images(source_root)[0]).keys()
    if not is_whole_dataset and "derivatives" not in root.absolute().parent.parts:
        return {}
    _write_description(root, source_root, map_directory)
    return {
        name: root / file.absolute().parent.relative_to(source_root) / _add_description(file, description)
        for name, file in files.items()
    }


def _add_description(source: Path, description: str) -> str:
    """The stem of `source` with a `desc` entity, which extends any that it has."""
    stem, description = get_scan_stem(source), re.sub("[^a-zA-Z0-9]", "", description)
    if previous := _DESC_ENTITY.search(stem):
        description = previous[1] + description.capitalize()
    entities, _, suffix = _DESC_ENTITY.sub("", stem).rpartition("_")
    return f"{entities}_desc-{description}_{suffix}"


def _write_description(root: Path, source_root: Path, map_directory: str) -> None:
    """Describe `root` as a derivative of `source_root`. Raise if it is already another dataset."""
    link = Path(os.path.relpath(source_root.resolve(), root.resolve())).as_posix()
    if (root / DATASET_DESCRIPTION).exists():
        if _read_source_link(root) != link:
            raise InputError(
                f"{root}: expected a new directory or fastdiff's derivative of {source_root}, got another "
                f"BIDS dataset; use a directory such as {source_root / 'derivatives' / _PIPELINE}"
            )
        return
    description = {
        "Name": f"{_PIPELINE} results",
        "BIDSVersion": _BIDS_VERSION,
        "DatasetType": "derivative",
        "GeneratedBy": [{"Name": _PIPELINE, "Version": __version__}],
        "DatasetLinks": {_SOURCE_LINK: link},
    }
    if not (root / ".bidsignore").exists():
        with stage_output(root / ".bidsignore") as staging_path:
            staging_path.write_text(f"{map_directory}\n")
    with stage_output(root / DATASET_DESCRIPTION) as staging_path:
        staging_path.write_bytes(_encode_json(description))


def _read_source_link(root: Path) -> str | None:
    """The relative path to the source dataset, if fastdiff generated the dataset at `root`."""
    match read_json(root / DATASET_DESCRIPTION):
        case {"GeneratedBy": [{"Name": name}, *_], "DatasetLinks": dict(links)} if name == _PIPELINE:
            return links.get(_SOURCE_LINK)
    return None


def _encode_json(content: dict[str, Any]) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"


def make_sidecar_files(scan: Scan, path: Path) -> dict[str, bytes]:
    """The contents, by file name, of the sidecars for a NIfTI result at `path`.

    The gradient table follows any result with its source's volumes. JSON is written only in a derivative.
    """
    sidecars, stem = scan.source.sidecars, get_scan_stem(path)
    if sidecars is None or scan.is_mask or scan.translated or get_scan_suffix(path) not in NIFTI_SUFFIXES:
        return {}
    files = {}
    axis_change = np.linalg.solve(sidecars.affine, scan.affine)[:3, :3]
    step_ratios = np.linalg.norm(axis_change, axis=0)
    root, source_root = find_dataset_root(path), scan.path and find_dataset_root(scan.path)
    if root and scan.path and source_root and _read_source_link(root):
        metadata = _derive_metadata(scan, sidecars.metadata, step_ratios)
        source = scan.path.absolute().relative_to(source_root).as_posix()
        files[f"{stem}.json"] = _encode_json(metadata | {"Sources": [f"bids:{_SOURCE_LINK}:{source}"]})
        # BIDS allows no `desc` in the names of these tables. They apply to the result by inheritance.
        stem = _DESC_ENTITY.sub("", stem)
        if sidecars.asl_context:
            files[f"{stem}context.tsv"] = sidecars.asl_context
    has_same_axes = np.allclose(axis_change / step_ratios, np.eye(3), atol=1e-3)
    if has_same_axes and scan.voxels.shape[3] == sidecars.volume_count:
        files |= {stem + suffix: content for suffix, content in sidecars.gradient_files.items()}
    return files


def _derive_metadata(scan: Scan, source: dict[str, Any], step_ratios: np.ndarray) -> dict[str, Any]:
    """`step_ratios` is the result's spacing over its source's, for each voxel axis."""
    metadata = {"SkullStripped": False} | source | {"Description": "Made by a fastdiff model; not acquired"}
    step_changes = np.abs(step_ratios - 1)
    if step_changes.max() > 1e-3:
        metadata = {key: value for key, value in metadata.items() if key not in _PER_SLICE_KEYS}
    if scan.super_resolved:
        slice_axis = max((2, 1, 0), key=lambda axis: round(step_changes[axis], 3))
        metadata["SliceThickness"] = round(scan.spacing[slice_axis], 6)
    return {key: value for key, value in metadata.items() if not _OMITTED_KEYS.fullmatch(key)}
