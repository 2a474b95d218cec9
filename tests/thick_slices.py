"""Thick slices of a known volume, simulated without fastdiff's slice model."""

import numpy as np
from scipy import ndimage
from scipy.interpolate import CubicSpline
from scipy.spatial.transform import Rotation

from fastdiff import Scan

OBLIQUE = np.array([[0.96, -0.28, 0, 5], [0.28, 0.96, 0, -7], [0, 0, 1, 11], [0, 0, 0, 1]])


def make_blobs(shape, seed=0, sigma=3):
    """Isotropic regions of about 20 and 220, with sharp edges."""
    field = ndimage.gaussian_filter(np.random.default_rng(seed).standard_normal(shape), sigma, mode="wrap")
    return (120 + 100 * np.tanh(5 * field / field.std())).astype(np.float32)


def thicken(values, spacing=4, thickness=4, exponent=2):
    """Along the last axis, whose voxels are 1 mm."""
    distances = np.arange(0, values.shape[-1] - 0.99, spacing)[:, None] - np.arange(values.shape[-1])
    weights = 0.5 ** np.minimum(abs(2 * distances / thickness) ** exponent, 50)
    return (values @ (weights / weights.sum(1, keepdims=True)).T).astype(np.float32)


def make_thick_scan(thin, spacing=4, thickness=4, exponent=2):
    return Scan(thicken(thin, spacing, thickness, exponent), OBLIQUE * (1, 1, spacing, 1))


def make_pose(shape, degrees=(0, 0, 0), shift=(0, 0, 0)):
    """A rotation about the centre of a volume of `shape`, and then a shift."""
    pose, centre = np.eye(4), (np.array(shape) - 1) / 2
    pose[:3, :3] = Rotation.from_rotvec(degrees, degrees=True).as_matrix()
    pose[:3, 3] = centre - pose[:3, :3] @ centre + shift
    return pose


def make_stack(thin, pose, motion=None, shape=None, pixel_size=1.0, exponent=2):
    """Slices of 4 mm, planned at `pose` in `thin`. The header does not record `motion`."""
    planned = pose @ np.diag([pixel_size, pixel_size, 1, 1])
    actual = planned if motion is None else motion @ planned
    values = ndimage.affine_transform(thin, actual, output_shape=shape or thin.shape, mode="grid-wrap")
    return Scan(thicken(values, exponent=exponent), OBLIQUE @ planned * (1, 1, 4, 1))


def interpolate_cubic(thick, spacing=4):
    count = thick.shape[2]
    return CubicSpline(spacing * np.arange(count), thick, 2)(np.arange(spacing * (count - 1) + 1))


def compute_gain_db(before, after, truth):
    return 10 * np.log10(np.mean((before - truth) ** 2) / np.mean((after - truth) ** 2))
