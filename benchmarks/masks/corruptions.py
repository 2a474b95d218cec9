"""Corruptions of a reference mask. Each takes a 2-D label map.

The refiner's training has no stripes, outlines or sliding rows. It does have coarse grids, margins and
shifts of random sizes, so it has seen corruptions like `downsample_mask`, `dilate_mask` and `shift_mask`.
The sizes leave STARE's training labels with a Dice of about 0.65.
"""

import numpy as np
from scipy import ndimage


def downsample_mask(mask: np.ndarray) -> np.ndarray:
    """Kept at a sixth of the resolution, as by a tool that works on a coarse grid."""
    rows, columns = (np.minimum(np.arange(size) // 6 * 6 + 3, size - 1) for size in mask.shape)
    return mask[np.ix_(rows, columns)]


def dilate_mask(mask: np.ndarray) -> np.ndarray:
    """Dilated by a disc five pixels wide."""
    return ndimage.grey_dilation(mask, footprint=np.hypot(*np.mgrid[-2:3, -2:3]) < 2.5)


def shift_mask(mask: np.ndarray) -> np.ndarray:
    """Misregistered by one row and two columns."""
    return ndimage.shift(mask, (1, -2), order=0)


def erase_rows(mask: np.ndarray) -> np.ndarray:
    """Bands of six rows in every twelve are missing."""
    return mask * (np.arange(len(mask)) % 12 < 6)[:, None]


def extract_outline(mask: np.ndarray) -> np.ndarray:
    """Outlined, and never filled."""
    return mask * ~ndimage.binary_erosion(mask)


def shift_rows(mask: np.ndarray) -> np.ndarray:
    """Each row is shifted independently, by up to five pixels."""
    offsets = np.random.default_rng(0).integers(-5, 6, len(mask))
    return np.stack([np.roll(line, offset) for line, offset in zip(mask, offsets, strict=True)])


CORRUPTIONS = {
    corrupt.__name__: corrupt
    for corrupt in (downsample_mask, erase_rows, extract_outline, shift_rows, dilate_mask, shift_mask)
}
