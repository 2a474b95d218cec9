"""Thick-slice test cases, simulated from real 1 mm scans without fastdiff's own slice profile."""

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from fastdiff import Scan

# Thickness, spacing, and the profile's exponent: 2 is a Gaussian, and 8 is nearly square.
SLICINGS = {"4 mm": (4.0, 4.0, 2), "5 mm, square, 1 mm gap": (5.0, 6.0, 8)}


def simulate_thick_slices(
    scan: Scan, thickness: float, spacing: float, exponent: float = 2, axis: int = 2
) -> Scan:
    """From voxels of 1 mm, with a profile whose full width at half maximum is `thickness`."""
    count = scan.shape[axis]
    distances = np.arange(0, count - 1 + 1e-6, spacing)[:, None] - np.arange(count)
    weights = 0.5 ** np.minimum(abs(2 * distances / thickness) ** exponent, 50)
    values = np.tensordot(weights / weights.sum(1, keepdims=True), scan.data, (1, axis))
    return Scan(np.moveaxis(values, 0, axis), scan.affine * np.where(np.arange(4) == axis, spacing, 1))


def move_scan(scan: Scan, rng: np.random.Generator) -> Scan:
    """By up to 3 degrees and 3 voxels for each axis, which its affine does not record."""
    rotation = Rotation.from_rotvec(rng.uniform(-3, 3, 3), degrees=True).as_matrix()
    centre = np.array(scan.shape) / 2
    offset = centre - rotation @ centre + rng.uniform(-3, 3, 3)
    return scan.with_data(ndimage.affine_transform(scan.data, rotation, offset).clip(0))
