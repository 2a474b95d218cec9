"""The JSON, .bval and .bvec files that BIDS and dcm2niix store beside a volume."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fastdiff.errors import InputError
from fastdiff.scans.formats.detection import get_scan_stem, list_visible_entries

DATASET_DESCRIPTION = "dataset_description.json"
GRADIENT_SUFFIXES = (".bval", ".bvec")

_MR_DATATYPES = ("anat", "func", "dwi", "fmap", "perf")
_MODALITY_BY_DATATYPE = {**dict.fromkeys(_MR_DATATYPES, "MR"), "pet": "PT", "ct": "CT"}
_MODALITY_BY_NAME = {"MR": "MR", "MRI": "MR", "PT": "PT", "PET": "PT", "CT": "CT", "NM": "NM", "US": "US"}


@dataclass(frozen=True, eq=False)
class Sidecars:
    """The sidecars of one volume, after BIDS inheritance."""

    metadata: dict[str, Any]
    gradient_files: dict[str, bytes]  # by suffix
    asl_context: bytes | None  # the table of label and control volumes
    modality: str | None
    # The gradient table is valid only for this volume count and these voxel axes.
    volume_count: int
    affine: np.ndarray

    @property
    def slice_thickness(self) -> float | None:
        return parse_thickness(self.metadata.get("SliceThickness"))


def parse_thickness(value: Any) -> float | None:
    """A header's slice thickness in mm, or None if it is absent, zero or not a number."""
    try:
        thickness = abs(float(value))
    except (TypeError, ValueError):
        return None
    return thickness if 0 < thickness < math.inf else None


def find_dataset_root(path: Path) -> Path | None:
    """The root of the BIDS dataset if `path` is ROOT/sub-LABEL/[ses-LABEL/]DATATYPE/FILE."""
    subject = path.absolute().parent.parent
    if subject.name.startswith("ses-"):
        subject = subject.parent
    is_bids = subject.name.startswith("sub-") and (subject.parent / DATASET_DESCRIPTION).is_file()
    return subject.parent if is_bids else None


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file, or an empty one if the file holds another JSON type."""
    # Converters copy DICOM text in its original encoding, with its control characters.
    text = path.read_text("utf-8-sig", errors="replace")
    try:
        content = json.loads(text, strict=False)
    except ValueError as error:
        raise InputError(f"{path}: expected valid JSON: {error}") from error
    return content if isinstance(content, dict) else {}


def read_sidecars(path: Path, volume_count: int, affine: np.ndarray) -> Sidecars:
    """Read the sidecars of the volume at `path`. A missing sidecar is not an error."""
    root = find_dataset_root(path)
    metadata: dict[str, Any] = {}
    for file in _list_sidecars(path, root, ".json"):
        metadata |= read_json(file)
    gradient_files = {
        suffix: files[-1].read_bytes()
        for suffix in GRADIENT_SUFFIXES
        if (files := _list_sidecars(path, root, suffix))
    }
    modality = _MODALITY_BY_NAME.get(str(metadata.get("Modality")).upper())
    if modality is None and root:
        modality = _MODALITY_BY_DATATYPE.get(path.absolute().parent.name)
    contexts = _list_sidecars(path, root, "context.tsv") if get_scan_stem(path).endswith("_asl") else []
    asl_context = contexts[-1].read_bytes() if contexts else None
    return Sidecars(metadata, gradient_files, asl_context, modality, volume_count, affine)


def _list_sidecars(path: Path, root: Path | None, suffix: str) -> list[Path]:
    """The applicable files, most specific last.

    In a BIDS dataset, a file at any level applies if it has the volume's suffix and a subset of its entities.
    """
    stem = get_scan_stem(path)
    if root is None:
        return [file] if (file := path.with_name(stem + suffix)).is_file() else []
    parts = stem.split("_")
    files = [
        file
        for directory in path.absolute().parents
        if directory.is_relative_to(root)
        for file in list_visible_entries(directory)
        if file.name.split("_")[-1] == parts[-1] + suffix and set(file.name.split("_")[:-1]) <= set(parts)
    ]
    return sorted(files, key=lambda file: (len(file.parts), file.stem.count("_")))
