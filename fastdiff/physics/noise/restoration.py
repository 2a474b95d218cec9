"""Restoring the signal that a denoiser removed along with the noise. These are tensor ops on any device."""

import torch
import torch.nn.functional as F
from torch import Tensor

_BLOB_SIGMA = 1.5  # pixels
_LOW_PASS_SIGMA = 4.0  # pixels; the mean over a Gaussian this wide stays as it was measured
_RING_OFFSETS = (4, 0), (-4, 0), (0, 4), (0, -4), (3, 3), (3, -3), (-3, 3), (-3, -3)
_RING_RADIUS = 4
# In standard deviations of a removed blob. The weight of a blob rises from 0 to 1 over both ranges: the first
# for what was removed of it, and the second for that plus twice the contrast that the denoiser left of it.
_REMOVED_RAMP, _TOTAL_RAMP = (2.0, 2.5), (4.0, 4.8)
_MAX_KEPT_CONTRAST = 3.0

SLAB_DEPTH = 2  # slices in a patch of `extract_local_dynamics`
_PATCH_SIZE = 4
# Multiples of the largest eigenvalue of pure noise, over which a patch's strongest component is restored.
_EIGENVALUE_RAMP = 1.4, 1.75
_MAX_PATCH_RANK = 3


def blur_tensor(planes: Tensor, sigma: float) -> Tensor:
    """A Gaussian filter of (N, C, H, W), with repeated edges."""
    radius = round(2.5 * sigma)
    kernel = torch.arange(-radius, radius + 1.0, device="cpu").div(sigma).square().div(-2).softmax(0).tolist()
    for axis, padding in ((2, (0, 0, radius, radius)), (3, (radius, radius, 0, 0))):
        padded, size = F.pad(planes, padding, "replicate"), planes.shape[axis]
        planes = padded.narrow(axis, 0, size) * kernel[0]
        for offset, weight in enumerate(kernel[1:], 1):
            planes.add_(padded.narrow(axis, offset, size), alpha=weight)
    return planes


def _apply_ramp(values: Tensor, ramp: tuple[float, float]) -> Tensor:
    return (values - ramp[0]).div_(ramp[1] - ramp[0]).clamp_(0, 1)


def _blur_widely(planes: Tensor, sigma: float, stride: int) -> Tensor:
    """About `blur_tensor`, computed at every `stride`th pixel."""
    coarse = blur_tensor(F.avg_pool2d(planes, stride, ceil_mode=True), sigma / stride)
    fine = F.interpolate(coarse, scale_factor=stride, mode="bilinear")
    return fine[..., : planes.shape[2], : planes.shape[3]]


def extract_low_pass(removed: Tensor) -> Tensor:
    return _blur_widely(removed, _LOW_PASS_SIGMA, 2 if min(removed.shape[2:]) > 1 else 1)


def extract_blobs(removed: Tensor, result: Tensor, std: Tensor) -> Tensor:
    """The parts of `removed` that belong to small structures, such as lesions. All are (N, C, H, W).

    A denoiser leaves some of a real structure, and almost none of a blob of noise. So the evidence for a blob
    is what was removed of it, plus the contrast that `result` still has against a whole ring around it.
    """
    blobs, smooth = blur_tensor(removed / std, _BLOB_SIGMA), blur_tensor(result, _BLOB_SIGMA)
    unit = (torch.pi / 2) ** 0.5 * _blur_widely(blobs.abs(), 12, min(4, *removed.shape[2:])) + 1e-9
    (height, width), padded = removed.shape[2:], F.pad(smooth, [_RING_RADIUS] * 4, "replicate")
    sign, ring = blobs.sign(), torch.full_like(smooth, -torch.inf)
    for row, column in _RING_OFFSETS:
        neighbour = padded.narrow(2, _RING_RADIUS + row, height).narrow(3, _RING_RADIUS + column, width)
        ring = torch.maximum(ring, sign * neighbour)
    strength = blobs.abs() / unit
    kept_contrast = ((sign * smooth - ring) / (std * unit)).clamp_(0, _MAX_KEPT_CONTRAST)
    weight = _apply_ramp(strength, _REMOVED_RAMP) * _apply_ramp(strength + 2 * kept_contrast, _TOTAL_RAMP)
    padded = F.pad(weight, [1] * 4)
    weight = padded[:, :, :-2].maximum(padded[:, :, 1:-1]).maximum(padded[:, :, 2:])
    weight = weight[..., :-2].maximum(weight[..., 1:-1]).maximum(weight[..., 2:])
    return blur_tensor(weight, 0.5) * removed


def extract_transients(removed: Tensor, result: Tensor) -> Tensor:
    """The rest of each brief, small change that `result` holds in part. Both are (times, slices, H, W)."""

    def blur_times(series: Tensor) -> Tensor:
        padded = torch.cat([series[:1], series, series[-1:]])
        return (padded[:-2] + padded[1:-1] + padded[2:]) / 3

    changes = result - result.median(0, keepdim=True).values
    std = blur_tensor(removed.square().mean(0, keepdim=True), 1).sqrt() + 1e-30
    return extract_blobs(blur_times(removed), blur_times(changes), std)


def _extract_leading_components(patches: Tensor) -> tuple[Tensor, Tensor]:
    """The best rank-1 approximation of each (times, voxels) matrix, and a weight for its significance."""
    time_count, voxel_count = patches.shape[1:]
    gram = patches.mT @ patches
    vectors = F.one_hot(gram.diagonal(dim1=1, dim2=2).argmax(1), voxel_count).to(gram)[..., None]
    for _ in range(6):  # power iteration, which converges quickly for an eigenvalue that stands out
        vectors = F.normalize(gram @ vectors, dim=1)
    courses = patches @ vectors
    edge = (time_count**0.5 + voxel_count**0.5) ** 2  # of the Marchenko-Pastur distribution
    weight = _apply_ramp(courses.square().sum((1, 2), keepdim=True) / edge, _EIGENVALUE_RAMP)
    return courses * weight * vectors.mT, weight


def extract_local_dynamics(removed: Tensor) -> Tensor:
    """The parts of (times, slices, H, W) in which neighbouring voxels change together more than noise does.

    They are brief changes, or weak responses in a small region, which no component of a whole series holds.
    """
    variance = removed.square().median(0, keepdim=True).values / 0.455  # the median of χ² with 1 degree
    std = blur_tensor(variance, 0.7).sqrt() + 1e-3 * removed.square().mean().sqrt() + 1e-30
    size, half, (time_count, depth, height, width) = _PATCH_SIZE, _PATCH_SIZE // 2, removed.shape
    residual = F.pad(removed / std, (half, -width % size + size, half, -height % size + size))
    rows, columns = ((length - half) // size for length in residual.shape[2:])
    restored = torch.zeros_like(residual)
    for _ in range(_MAX_PATCH_RANK):
        total, counts = torch.zeros_like(residual), torch.zeros_like(residual[:1, :1])
        for top, left in ((0, 0), (0, half), (half, 0), (half, half)):
            views = [
                x[..., top : top + rows * size, left : left + columns * size]
                .unflatten(3, (columns, size))
                .unflatten(2, (rows, size))
                .permute(2, 4, 0, 1, 3, 5)
                for x in (residual, total, counts)
            ]
            components, weight = _extract_leading_components(views[0].reshape(rows * columns, time_count, -1))
            views[1] += components.view(rows, columns, time_count, depth, size, size)
            views[2] += weight.view(rows, columns, 1, 1, 1, 1)
        total /= counts.clamp(min=1)
        restored += total
        residual -= total
    return restored[..., half : half + height, half : half + width] * std
