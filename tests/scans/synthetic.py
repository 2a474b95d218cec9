"""Synthetic scans whose value at every position is known."""

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from fastdiff import Scan


def make_affine(spacing, origin=(0, 0, 0), degrees=(0, 0, 0)):
    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix() * spacing
    affine[:3, 3] = origin
    return affine


def compute_positions(shape, affine, slice_positions=None):
    slices = np.arange(shape[2]) if slice_positions is None else slice_positions
    indices = np.meshgrid(np.arange(shape[0]), np.arange(shape[1]), slices, indexing="ij")
    return np.stack(indices, -1) @ affine[:3, :3].T + affine[:3, 3]


def make_ramp(shape, affine, slice_positions=None):
    values = compute_positions(shape, affine, slice_positions) @ [1, 2, 3]
    return Scan(values, affine, slice_positions=slice_positions)


def make_anatomy(shape, affine, motion=None, *, patient=0, bend_mm=0):
    """A patient's texture, on a 2 mm lattice, after a rigid `motion` and a smooth deformation."""
    tissue = ndimage.gaussian_filter(np.random.default_rng(patient).standard_normal((60, 60, 40)), 2)
    points = compute_positions(shape, affine if motion is None else np.linalg.inv(motion) @ affine)
    points[..., :2] += bend_mm * np.sin(points[..., 1::-1] / 16)
    values = ndimage.map_coordinates(tissue, np.moveaxis(points / 2 + 8, -1, 0), order=1)
    return Scan(500 + 100 * values / tissue.std(), affine)


def make_pair(motion=None, **options):
    """A fixed scan, and a moving one on another grid and of another contrast."""
    moving = make_anatomy((56, 52, 16), make_affine((1.6, 1.7, 3)), motion, **options)
    return make_anatomy((44, 44, 14), make_affine((2, 2, 3))), moving.with_data(
        1 - np.tanh(moving.data / 200 - 2.5)
    )
