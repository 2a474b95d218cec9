"""The batches of slices that conditions are built from. Training and prediction share them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastdiff.errors import InputError
from fastdiff.scans import Axis, Scan, to_stack
from fastdiff.scans.labels import is_binary
from fastdiff.tasks.parts.positions import POSITION_LIMIT


class SliceBatch(NamedTuple):
    """N slices or crops, each with its neighbours. In the first three tensors, N may be 1 and broadcast."""

    windows: Tensor  # (N, input channels, 2, 1, 1): the physical values that map to −1 and 1
    minimum: Tensor  # (N, 1, 1, 1): the lowest physical value in the first input's whole volume
    positions: Tensor | None  # (N, 2, H, W), not yet clamped
    images: Tensor  # (N, slices, input channels, H, W), normalised
    coarse: Tensor | None = None  # (N, 1, H, W) label values
    target: Tensor | None = None  # (N, slices, channels, H, W): a normalised image, or label values
    valid_mask: Tensor | None = None  # (N, 1, H, W), boolean; in training only
    slice_masks: Tensor | None = None  # (N, slices, 1, H, W): the same for each slice

    def select(self, index: int) -> "SliceBatch":
        return SliceBatch(*(None if part is None else part[index : index + 1] for part in self))  # type: ignore[arg-type]

    def to_condition(self, *extra: Tensor) -> Tensor:
        """(N, channels, H, W): the images, any positions, then `extra`."""
        parts = [self.images.flatten(1, 2)]
        if self.positions is not None:
            parts.append(
                self.positions.clamp(-POSITION_LIMIT, POSITION_LIMIT).expand(len(parts[0]), -1, -1, -1)
            )
        return torch.cat([*parts, *extra], 1) if len(parts) + len(extra) > 1 else parts[0]


class Samples(NamedTuple):
    """Statistics over the samples drawn for a batch, each (N, channels, H, W) and normalised."""

    decision: Tensor  # the mean of `Method.to_decision`
    mean: Tensor  # of `Method.to_estimate`
    std: Tensor | None  # None for one sample


def normalise_values(values: Tensor, windows: Tensor) -> Tensor:
    """Map each channel's window to [−1, 1], without clipping. `windows` is (..., channels, 2, 1, 1)."""
    low, high = windows.unbind(-3)
    return (values - low).mul_(2 / (high - low)).sub_(1)


def denormalise_values(values: Tensor, windows: Tensor) -> Tensor:
    low, high = windows.unbind(-3)
    return (values + 1).mul_((high - low) / 2).add_(low)


def encode_labels(mask: Tensor, labels: Sequence[int]) -> Tensor:
    """(N, 1, H, W) label values as (N, labels − 1, H, W) of 0 and 1, with no channel for the background."""
    return (mask != 0 if is_binary(labels) else torch.cat([mask == label for label in labels[1:]], 1)).float()


def clamp_slice_indices(indices: np.ndarray, slice_counts: np.ndarray | int) -> np.ndarray:
    """Past an end of the volume, its last slice is repeated."""
    return np.clip(indices, 0, slice_counts - 1)


def mirror_slice_indices(indices: np.ndarray, slice_counts: np.ndarray | int) -> np.ndarray:
    """Past an end of the volume, the slices are reflected about the last one."""
    last = slice_counts - 1
    return np.clip(abs(last - abs(last - abs(indices))), 0, last)


def to_image_stack(scan: Scan, axis: Axis, channel_count: int | None = None) -> np.ndarray:
    """`to_stack`, for a scan that must have `channel_count` channels."""
    stack = to_stack(scan, axis)
    if channel_count and stack.shape[2] != channel_count:
        expected, actual = ("colour", "grey") if channel_count == 3 else ("grey", "colour")
        raise InputError(
            f"{scan.label}: expected a {expected} image, like the others in training; got a {actual} one"
        )
    return stack
