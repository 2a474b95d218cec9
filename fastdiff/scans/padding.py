"""Padding: the value that a scanner gives to voxels it did not measure, as outside a CT's circle."""

from dataclasses import replace

import numpy as np

from fastdiff.scans.scan import Scan, is_padding


def find_padding(scan: Scan) -> np.ndarray | None:
    """A mask shaped as `scan.voxels`, or None if no voxel is padding, or all are."""
    if scan.padding is None or scan.colour:
        return None
    if scan.data.min() > scan.padding[1]:  # as in most scans whose header names a value
        return None
    mask = is_padding(scan.voxels, scan.padding)
    return mask if mask.any() and not mask.all() else None


def fill_padding(scan: Scan) -> Scan:
    """Padding takes the lowest measured value, which is air's, so that it draws no false edge."""
    if (mask := find_padding(scan)) is None:
        return scan
    mask = mask.reshape(scan.shape)
    return replace(scan, data=np.where(mask, scan.data[~mask].min(), scan.data), padding=None)
