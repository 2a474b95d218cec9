"""Bringing slices to the pixel size at which a network was trained, and its results back."""

from collections.abc import Callable, Sequence

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from fastdiff.errors import InputError
from fastdiff.scans import Axis, Scan
from fastdiff.scans.geometry import get_stack_spacing
from fastdiff.tasks.parts.slices import Samples

Size = tuple[int, int]
Sample = Callable[[Tensor], Samples]  # from a batch of conditions

_MAX_IGNORED_ZOOM = 1.15  # within this ratio, resampling costs a result more than it gains
_MAX_ZOOM = 10


def get_known_spacing(scan: Scan, axis: Axis) -> tuple[float, float, float] | None:
    """Between the slices, rows and columns that a network sees, if the file stores it."""
    return tuple(get_stack_spacing(scan, axis).tolist()) if scan.source.has_geometry else None


def compute_working_size(
    label: str, size: Sequence[int], spacing: Sequence[float] | None, pixel_size: Sequence[float] | None
) -> Size:
    """The rows and columns that a slice of this `size` and `spacing` has at a model's `pixel_size`."""
    if spacing is None or pixel_size is None:
        return size[0], size[1]
    zooms = np.divide(spacing[1:], pixel_size)
    if (max_zoom := max(*zooms, *1 / zooms)) > _MAX_ZOOM:
        raise InputError(
            f"{label}: expected pixels within {_MAX_ZOOM} times the model's {pixel_size[0]:.3g} mm, got "
            f"{spacing[1]:.3g}×{spacing[2]:.3g} mm. Are the units in its header right?"
        )
    if max_zoom <= _MAX_IGNORED_ZOOM:
        return size[0], size[1]
    height, width = np.rint(size * zooms).clip(1).astype(int).tolist()
    return height, width


def resize_planes(planes: Tensor, size: Sequence[int], mode: str = "bilinear") -> Tensor:
    """(N, C, H, W) at another `size`, over the same field of view."""
    if tuple(planes.shape[2:]) == tuple(size):
        return planes
    return F.interpolate(planes, size, mode=mode, antialias=mode != "nearest-exact")


def resize_samples(samples: Samples, size: Sequence[int], mode: str = "bilinear") -> Samples:
    decision, mean = (resize_planes(part, size, mode) for part in samples[:2])
    return Samples(decision, mean, None if samples.std is None else resize_planes(samples.std, size))


def sample_resized(sample: Sample, condition: Tensor, size: Size) -> Samples:
    return resize_samples(sample(resize_planes(condition, size)), condition.shape[2:])


def sample_as_official(sample: Sample, condition: Tensor, size: Size) -> Samples:
    """As Fast-DDPM's loaders do: with Pillow's bicubic filter, and nothing beyond ±1."""
    resized = resize_planes(condition.clamp(-1, 1), size, "bicubic").clamp(-1, 1)
    return resize_samples(sample(resized), condition.shape[2:], "bicubic")
