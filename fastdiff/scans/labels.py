"""Which label values mean the same. Tools save a mask of one structure as 0 and 1, or as 0 and 255."""

from collections.abc import Iterable, Sequence, Set

import numpy as np

from fastdiff.errors import InputError

_TRUE = ({1}, {255})
_MAX_LABEL_COUNT = 2000
_SAMPLED_SLICE_COUNT = 8


def merge_labels(present: Iterable[Set[int]]) -> tuple[int, ...]:
    """The union of the masks' labels. If every mask uses only 1 or only 255, those are one label."""
    masks = list(present)
    labels = set[int]().union(*masks)
    if labels >= {1, 255} and all(not (mask - {0}) or mask - {0} in _TRUE for mask in masks):
        labels.remove(1)
    return tuple(sorted(labels))


def is_binary(labels: Sequence[int]) -> bool:
    return len(labels) == 2 and labels[0] == 0


def check_labels(name: str, present: Set[int], labels: Sequence[int]) -> None:
    if is_binary(labels) and present - {0} in _TRUE:
        return
    if unknown := sorted(present - set(labels)):
        raise InputError(f"{name}: expected only the labels {list(labels)}, got {unknown[:8]} too")


def is_label_map(planes: np.ndarray) -> bool:
    """Whether (..., rows, columns) holds a few integers, most of which form uniform regions."""
    slices = [planes[index] for index in np.ndindex(planes.shape[:-2])]
    slices = [plane for plane in slices if plane.min() < plane.max()]
    planes = np.array(slices[:: max(1, len(slices) // _SAMPLED_SLICE_COUNT)])
    if not slices or (planes.dtype.kind == "f" and (planes % 1).any()):
        return False
    centres, below, beside = planes[..., :-1, :-1], planes[..., 1:, :-1], planes[..., :-1, 1:]
    values, indices, counts = np.unique(centres, return_inverse=True, return_counts=True)
    if not 2 < len(values) <= _MAX_LABEL_COUNT:
        return len(values) == 2
    is_uniform = (centres == below) & (centres == beside)
    steps = abs(centres.astype(np.float32) - below)[centres != below]
    if len(values) > 32 and np.mean(steps == 1) > 0.5:  # a smooth image, rounded
        return False
    return bool(np.median(np.bincount(indices.ravel(), is_uniform.ravel()) / counts) > 0.5)
