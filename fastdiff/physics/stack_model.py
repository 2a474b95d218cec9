"""The slice model in three dimensions: what a stack of thick slices in any pose measures of a volume."""

from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from fastdiff.physics.slice_profile import FWHM_PER_STD, SliceProfile

_TRANSFER_TABLE_SIZE = 4096
_MIN_SIZE_RATIO = 1.1  # of a pixel to a voxel or the reverse; closer sizes count as equal
_CHUNK_SIZE = 2**20  # voxels that are resampled at once


@dataclass
class Stack:
    """Measured slices, and their poses in the volume that is being reconstructed."""

    slices: Tensor  # (slices, rows, columns)
    is_measured: Tensor  # of the same shape; false in padding
    profile: SliceProfile
    affine: np.ndarray  # from (slice, row, column) to the volume's indices

    def __post_init__(self) -> None:
        self.gain = 1.0  # the slices' values divided by the volume's
        self.weights = torch.ones_like(self.slices)  # of each pixel in the fit, from 0 to 1
        # Each slice's own rigid motion, in the volume's indices. It applies after `affine`.
        self.slice_motions = np.tile(np.eye(4), (len(self.slices), 1, 1))

    @property
    def antialiasing_stds(self) -> np.ndarray:
        """In pixels along rows and columns: the blur that makes pixels as large as the volume's voxels."""
        ratios = 1 / np.linalg.norm(self.affine[:3, 1:3], axis=0)
        return np.sqrt(np.where(ratios > _MIN_SIZE_RATIO, ratios**2 - 1, 0)) / FWHM_PER_STD


def compute_frequencies(volume: Tensor) -> list[Tensor]:
    """The frequencies of `rfftn(volume)` along each axis, in cycles per voxel, shaped to broadcast."""
    (depth, height, width), device = volume.shape, volume.device
    return [
        torch.fft.fftfreq(depth, device=device)[:, None, None],
        torch.fft.fftfreq(height, device=device)[:, None],
        torch.fft.rfftfreq(width, device=device),
    ]


def project_frequencies(volume: Tensor, step: np.ndarray) -> Tensor:
    """The absolute frequencies of `rfftn(volume)` in cycles per `step`, which is a vector in voxels."""
    first, second, third = (f * d for f, d in zip(compute_frequencies(volume), step.tolist(), strict=True))
    return (first + second + third).abs_()


def compute_transfer_function(stack: Stack, volume: Tensor) -> Tensor:
    """The factor of `rfftn(volume)` that blurs it as the stack's profile and pixels do."""
    direction = stack.affine[:3, 0] / stack.profile.spacing
    table_step = abs(direction).sum() / 2 / (_TRANSFER_TABLE_SIZE - 1)
    table = stack.profile.compute_transfer_function(table_step * np.arange(_TRANSFER_TABLE_SIZE))
    indices = project_frequencies(volume, direction / table_step).round_().int()
    transfer = torch.from_numpy(table).to(volume)[indices]
    return transfer.mul_(compute_pixel_response(stack, volume))


def compute_pixel_response(stack: Stack, volume: Tensor) -> Tensor:
    """The part of that factor that is due to pixels larger than the voxels: a cubic spline's response."""
    response = volume.new_ones(())
    for step in stack.affine[:3, 1:3].T:
        if np.linalg.norm(step) > _MIN_SIZE_RATIO:
            response = response / (1 + (2 * project_frequencies(volume, step)).clamp_(max=8) ** 6)
    return response


def filter_volume(volume: Tensor, transfer: Tensor) -> Tensor:
    return torch.fft.irfftn(torch.fft.rfftn(volume).mul_(transfer), volume.shape)


def smooth_planes(planes: Tensor, stds: np.ndarray) -> Tensor:
    """A Gaussian filter along the last two axes, with `stds` in pixels."""
    for std in stds[::-1].tolist():
        if std > 0:
            indices = torch.arange(planes.shape[-1]).to(planes)
            distances = (indices[:, None] - indices).abs() / std
            weights = torch.exp(-0.5 * distances.clamp(max=6) ** 2) * (distances < 5)
            planes = planes @ (weights / weights.sum(0))
        planes = planes.transpose(-1, -2)
    return planes


def interpolate_planes(planes: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Each of (planes, height, width) at its own fractional indices, by a cubic B-spline.

    torch's "bicubic" does not reproduce a ramp. The spline is a weighted sum of four bilinear samples.
    """
    samples = []
    for indices in (columns, rows):
        length = planes.shape[-1]
        prefilter = ndimage.spline_filter1d(np.eye(length), axis=1, mode="reflect")
        planes = (planes @ planes.new_tensor(prefilter * (abs(prefilter) > 1e-7))).mT
        t = indices - indices.floor()
        lower_weight = (2 * t**3 - 3 * t**2 - 3 * t + 5) / 6
        lower = indices - t - (1 - t) ** 3 / 6 / lower_weight
        upper = indices - t + 1 + t**3 / 6 / (1 - lower_weight)
        samples.append(
            [((2 * x + 1) / length - 1, w) for x, w in ((lower, lower_weight), (upper, 1 - lower_weight))]
        )
    result = torch.zeros_like(rows)
    for (x, x_weight), (y, y_weight) in product(*samples):
        values = F.grid_sample(planes[:, None], torch.stack([x, y], -1), "bilinear", "reflection", False)
        result.addcmul_(values[:, 0], x_weight * y_weight)
    return result


def interpolate_volume(volume: Tensor, points: Tensor) -> Tensor:
    """Trilinear interpolation at (..., 3) fractional indices. Past its faces, the volume's border repeats."""
    grid = ((2 * points + 1) / points.new_tensor(volume.shape) - 1).flip(-1).reshape(1, 1, 1, -1, 3)
    values = F.grid_sample(volume[None, None], grid, padding_mode="border", align_corners=False)
    return values.reshape(points.shape[:-1])


def resample_volume(volume: Tensor, affine: np.ndarray, shape: tuple[int, ...]) -> Tensor:
    """`volume` on a grid of `shape`, whose indices `affine` maps to the volume's."""
    matrix, result = torch.from_numpy(affine[:3].T).to(volume), volume.new_empty(shape)
    first, second, third = (torch.arange(n).to(volume)[:, None] * matrix[i] for i, n in enumerate(shape))
    plane = second[:, None] + third + matrix[3]
    count = max(1, _CHUNK_SIZE // (shape[1] * shape[2]))
    for offsets, chunk in zip(first.split(count), result.split(count), strict=True):
        chunk.copy_(interpolate_volume(volume, offsets[:, None, None] + plane))
    return result


def sharpen_for_resampling(volume: Tensor, affine: np.ndarray, shape: tuple[int, ...]) -> Tensor:
    """Compensate in place for the mean blur of `resample_volume` with the same arguments."""
    indices = np.random.default_rng(0).integers(shape, size=(256, 3))
    fractions = (indices @ affine[:3, :3].T + affine[:3, 3]) % 1
    for axis, variance in enumerate((fractions * (1 - fractions)).mean(0).tolist()):
        volume.narrow(axis, 1, volume.shape[axis] - 2).sub_(volume.diff(n=2, dim=axis), alpha=variance / 2)
    return volume


class SliceSampler:
    """Samples a volume at the points where its columns of voxels intersect a stack's slices.

    The slices are finely sampled in-plane, so they are interpolated to those points, once. The volume then
    needs interpolation only along `axis`, the one nearest to the slices' normal.
    """

    def __init__(self, stack: Stack, shape: tuple[int, ...], margins: np.ndarray) -> None:
        """Points less than `margins` voxels from the volume's faces get no weight."""
        self.shape, self.axis = shape, int(abs(np.linalg.inv(stack.affine)[0, :3]).argmax())
        first, second = (axis for axis in range(3) if axis != self.axis)
        inverses = torch.from_numpy(np.linalg.inv(stack.slice_motions @ stack.affine)).to(stack.slices)
        coefficients = inverses[:, :3, :, None, None].permute(1, 2, 0, 3, 4)
        u, v = torch.arange(shape[first]).to(inverses)[:, None], torch.arange(shape[second]).to(inverses)
        offsets = coefficients[:, first] * u + coefficients[:, second] * v + coefficients[:, 3]
        slopes = coefficients[:, self.axis]
        positions = (torch.arange(len(inverses)).to(inverses)[:, None, None] - offsets[0]) / slopes[0]
        rows, columns = offsets[1:] + slopes[1:] * positions

        height, width = stack.slices.shape[1:]
        grid = torch.stack([(2 * columns + 1) / width - 1, (2 * rows + 1) / height - 1], -1)
        slices = smooth_planes(stack.slices / stack.gain, stack.antialiasing_stds)
        self.values = interpolate_planes(slices, rows, columns)
        is_valid = F.grid_sample(stack.is_measured[:, None].float(), grid, align_corners=False)[:, 0] > 0.9
        for axis, indices in ((self.axis, positions), (first, u), (second, v)):
            is_valid &= (indices >= margins[axis]) & (indices <= shape[axis] - 1 - margins[axis])
        self.weights = is_valid * F.grid_sample(stack.weights[:, None], grid, align_corners=False)[:, 0]
        self.density = float(slopes[0].abs().mean())  # samples per voxel

        # Lagrange's cubic through four voxels.
        start = positions.floor().clamp_(1, shape[self.axis] - 3)
        t = (positions - start).clamp_(0, 1)
        self._start = start.long() - 1
        self._taps = [
            -t * (t - 1) * (t - 2) / 6,
            (t + 1) * (t - 1) * (t - 2) / 2,
            -(t + 1) * t * (t - 2) / 2,
            (t + 1) * t * (t - 1) / 6,
        ]

    def sample(self, volume: Tensor) -> Tensor:
        """The volume at the points, in the shape of `values`."""
        planes, values = volume.movedim(self.axis, 0), torch.zeros_like(self.values)
        for offset, tap in enumerate(self._taps):
            values.addcmul_(tap, planes[offset:].gather(0, self._start))
        return values

    def scatter(self, values: Tensor) -> Tensor:
        """The adjoint of `sample`."""
        volume = values.new_zeros(self.shape)
        planes = volume.movedim(self.axis, 0)
        for offset, tap in enumerate(self._taps):
            planes[offset:].scatter_add_(0, self._start, tap * values)
        return volume
