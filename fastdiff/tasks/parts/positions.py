"""Where a pixel lies in the body. A small network cannot see that, and left looks like right.

Positions are relative to the body's centre, in units of its standard deviation, so padding does not matter.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

POSITION_LIMIT = 3.0
_TISSUE_THRESHOLD = 0.15  # of the range from the darkest value to the 99th percentile of the rest
_MIN_SEPARATION = 2.0  # pooled standard deviations between the centres of two labels


class BodyMoments(NamedTuple):
    """In pixels."""

    row: float = 0.0
    column: float = 0.0
    row_std: float = 1.0
    column_std: float = 1.0

    def rescale(self, row_zoom: float, column_zoom: float) -> "BodyMoments":
        row, column = (self.row + 0.5) * row_zoom - 0.5, (self.column + 0.5) * column_zoom - 0.5
        return BodyMoments(row, column, self.row_std * row_zoom, self.column_std * column_zoom)


def measure_body(volume: np.ndarray) -> BodyMoments:
    """Of a whole (S, C, H, W) volume."""
    images = volume[:: len(volume) // 32 + 1].mean(1, dtype=np.float32)
    low = np.percentile(images, 0.5)
    rest = images[images > low]
    inside = (
        images > low + _TISSUE_THRESHOLD * (np.percentile(rest, 99) - low) if rest.size else images == images
    )
    centres, stds = [], []
    for counts in (inside.sum((0, 2)), inside.sum((0, 1))):
        indices = np.arange(len(counts))
        centres.append(float(np.average(indices, weights=counts)))
        stds.append(max(float(np.average((indices - centres[-1]) ** 2, weights=counts)) ** 0.5, 1.0))
    return BodyMoments(*centres, *stds)


def compute_positions(moments: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """(N, 2, H, W), from (N, 4) `BodyMoments` and the pixels' (N, H) `rows` and (N, W) `columns`."""
    row, column, row_std, column_std = moments[:, :, None].unbind(1)
    down, across = (rows - row) / row_std, (columns - column) / column_std
    return torch.stack(torch.broadcast_tensors(down[:, :, None], across[:, None]), 1)


def estimate_positions(stacks: Tensor) -> Tensor:
    """(N, 2, H, W), from the body in each normalised (S, C, H, W) stack, where there is no whole volume.

    The window's top replaces the percentile, which ONNX lacks.
    """
    images = stacks.detach().mean(2).clamp(-1, 1)
    low, high = images.amin((1, 2, 3), keepdim=True), images.amax((1, 2, 3), keepdim=True)
    counts = (images >= low + _TISSUE_THRESHOLD * (high - low)).to(images.dtype).sum(1, keepdim=True)
    weights, planes = counts / counts.sum((2, 3), keepdim=True), []
    for axis in (2, 3):
        indices = torch.ones_like(weights).cumsum(axis)
        offsets = indices - (weights * indices).sum((2, 3), keepdim=True)
        planes.append(offsets / (weights * offsets.square()).sum((2, 3), keepdim=True).sqrt().clamp(min=1))
    return torch.cat(planes, 1).clamp(-POSITION_LIMIT, POSITION_LIMIT)


def has_separated_labels(slices: Iterable[tuple[np.ndarray, np.ndarray]]) -> bool:
    """Whether any two labels keep to distinct positions, given (2, H, W) positions and one-hot masks.

    A tumour's parts do not, and a network would only learn where the training cases had theirs.
    """
    sums = np.sum(
        [np.einsum("lhw,phw->lp", mask, np.concatenate([at, at**2, at[:1] ** 0])) for at, mask in slices], 0
    )
    sums = sums[sums[:, -1] > 0]
    means = sums[:, :2] / sums[:, -1:]
    variances = sums[:, 2:4] / sums[:, -1:] - means**2
    pooled = (variances[:, None] + variances) / 2
    return bool(((means[:, None] - means) ** 2 > _MIN_SEPARATION**2 * pooled + 1e-6).any())
