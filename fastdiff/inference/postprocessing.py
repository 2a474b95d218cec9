"""Removing the small connected components of a mask, in three dimensions."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from fastdiff.config.spec import Cleanup
from fastdiff.scans import Axis, Scan, from_stack, to_stack


def remove_small_components(mask: np.ndarray, labels: Sequence[int], cleanup: Cleanup) -> None:
    """In place, on (slices, H, W) label values. The first of `labels` is the background."""
    if len(mask) < cleanup.min_slices:
        return
    groups = (
        np.searchsorted(labels, mask).astype(np.uint8)
        if cleanup.by_label
        else (mask != labels[0]).view(np.uint8)
    )
    for group, box in enumerate(ndimage.find_objects(groups), 1):
        if box:
            components, _ = ndimage.label(groups[box] == group, np.ones((3, 3, 3)))
            sizes = np.bincount(components.ravel())
            sizes[0] = 0
            mask[box][(sizes < cleanup.min_fraction * sizes.max())[components] & (components > 0)] = labels[0]


def clean_mask(scan: Scan, axis: Axis, labels: Sequence[int], cleanup: Cleanup) -> Scan:
    stack = np.array(to_stack(scan, axis))
    for volume in stack:
        remove_small_components(volume[:, 0], labels, cleanup)
    return from_stack(stack, scan, axis, mask=True)
