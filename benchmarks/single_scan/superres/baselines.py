"""Baselines for through-plane super-resolution."""

import time

import numpy as np
import torch
from scipy import ndimage
from scipy.interpolate import CubicSpline

from fastdiff import Scan


def interpolate_cubic(thick: Scan, positions: np.ndarray) -> np.ndarray:
    """Sample the through-plane spline at `positions`, in mm from the first slice."""
    return CubicSpline(thick.spacing[2] * np.arange(thick.shape[2]), thick.data, 2)(positions)


def run_eclare_baseline(thick: Scan, column: tuple[slice, ...], seconds: float) -> np.ndarray:
    """Given the true profile, and trained on the whole scan. Its result is moved onto fastdiff's grid."""
    from eclare.eclare import run_eclare
    from eclare.models.wdsr import WDSR
    from eclare.utils.blur_kernel_ops import parse_kernel
    from eclare.utils.train_set import TrainSet

    # Its budget is a number of patches, in batches that are small enough to give it some steps on a CPU.
    ratio, batch, net = round(thick.spacing[2]), 4, WDSR(16, 256, 1)
    for _ in range(2):
        start = time.monotonic()
        net(torch.zeros(batch, 1, 8, 8))[0].sum().backward()
    patches = batch * round(seconds / (time.monotonic() - start))
    image, kernel = thick.data / thick.data.max(), parse_kernel(None, "gaussian", ratio)
    settings = ratio, [1, 1, 1], 2, None, None, 0, thick.data.max(), kernel, TrainSet(image, 2, False)
    result = run_eclare(np.ascontiguousarray(image[column]), *settings, torch.device("cpu"), batch, patches)[
        0
    ]
    return ndimage.shift(result, (0, 0, (1 - ratio) / 2), mode="nearest")
