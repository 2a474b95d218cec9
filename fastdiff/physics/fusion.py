"""One volume from several stacks of thick slices.

Each stack's own thin slices are an estimate of the volume, and their mean is the prior. The result minimises
the squared error of the slices that it would give, plus a multiple of its squared gradient about that prior.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from scipy.fft import next_fast_len
from torch import Tensor

from fastdiff.physics.profile_estimation import fit_profile
from fastdiff.physics.slice_profile import SliceProfile
from fastdiff.physics.slice_upsampling import subdivide_indices
from fastdiff.physics.stack_calibration import StackCalibration
from fastdiff.physics.stack_model import (
    SliceSampler,
    Stack,
    compute_frequencies,
    compute_pixel_response,
    compute_transfer_function,
    filter_volume,
    resample_volume,
    sharpen_for_resampling,
    smooth_planes,
)

# upsample(slices, profile, indices, is_repeat) gives the thin slices at the fractional slice `indices`.
Upsampler = Callable[[Tensor, SliceProfile, np.ndarray, bool], Tensor]

# The prior's weight is this multiple of the ratio of the noise's variance to the prior's, within a range.
_PRIOR_WEIGHT, _PRIOR_WEIGHT_RANGE = 0.06, (0.001, 0.05)
_ITERATION_COUNT, _POSE_ITERATION_COUNT = 3, 15
_PADDING = 3.0  # in standard deviations of the widest profile; the convolutions are circular
_MAX_UPSAMPLING = 8
_MAX_COSINE = math.cos(math.radians(45))  # between normals, for one stack to resolve another's profile


def solve_volume(
    stacks: Sequence[Stack],
    prior: Tensor,
    prior_weight: float,
    voxel_sizes: np.ndarray,
    margins: np.ndarray,
    iteration_count: int,
) -> Tensor:
    """Preconditioned conjugate gradients on the spectrum of the difference from `prior`."""
    shape = prior.shape
    operators = [
        (SliceSampler(stack, shape, margins), compute_transfer_function(stack, prior)) for stack in stacks
    ]
    weight = prior_weight * np.mean([stack.profile.spacing for stack in stacks]) * voxel_sizes.min()
    first, second, third = (
        float(weight / size**2) * (2 * torch.sin(math.pi * frequencies)) ** 2
        for frequencies, size in zip(compute_frequencies(prior), voxel_sizes, strict=True)
    )
    penalty = first + second + third
    preconditioner = 1 / (penalty + sum(sampler.density * transfer**2 for sampler, transfer in operators))

    def compute_backprojection(spectrum: Tensor, subtract_measured: bool) -> Tensor:
        total = torch.zeros_like(spectrum)
        for sampler, transfer in operators:
            values = sampler.sample(torch.fft.irfftn(spectrum * transfer, shape))
            values = (values - sampler.values if subtract_measured else values) * sampler.weights
            total += torch.fft.rfftn(sampler.scatter(values)).mul_(transfer)
        return total

    def compute_dot_product(left: Tensor, right: Tensor) -> Tensor:
        """The last axis is even, and its first and last frequencies are the only ones with no conjugate."""
        products = torch.view_as_real(left) * torch.view_as_real(right)
        return 2 * products.sum() - products[:, :, 0].sum() - products[:, :, -1].sum()

    residual = compute_backprojection(torch.fft.rfftn(prior), subtract_measured=True).neg_()
    solution, direction = torch.zeros_like(residual), residual * preconditioner
    norm = compute_dot_product(residual, direction).clamp(1e-30)
    for _ in range(iteration_count):
        product = compute_backprojection(direction, subtract_measured=False).add_(direction * penalty)
        step = norm / compute_dot_product(direction, product).clamp(1e-30)
        solution += step * direction
        product = residual.sub_(product.mul_(step)) * preconditioner
        previous_norm, norm = norm, compute_dot_product(residual, product).clamp(1e-30)
        direction = product.add_(direction.mul_(norm / previous_norm))
    return torch.fft.irfftn(solution, shape).add_(prior)


class Fusion:
    """Reconstructs the volume on the grid of `first_estimate`, which holds the first stack's thin slices.

    `voxel_axes` maps that grid's indices to mm. The first stack defines the pose and the gain. The other
    stacks must be within about a slice spacing of their poses. `fuse` refines all of `stacks` in place.
    """

    def __init__(
        self, stacks: Sequence[Stack], first_estimate: Tensor, voxel_axes: np.ndarray, upsample: Upsampler
    ) -> None:
        self.stacks, self.first_estimate, self.voxel_axes, self.upsample = (
            stacks,
            first_estimate,
            voxel_axes,
            upsample,
        )
        self.voxel_sizes = np.linalg.norm(voxel_axes, axis=0)
        radius = _PADDING * max(max(stack.profile.std, stack.profile.spacing / 3) for stack in stacks)
        self.padding = np.ceil(radius / self.voxel_sizes).astype(int).clip(3)
        sizes = np.array(first_estimate.shape)
        self.shape = tuple(2 * next_fast_len(math.ceil(n / 2), real=True) for n in sizes + 2 * self.padding)
        self.padding = (self.shape - sizes) // 2
        self.interior = tuple(map(slice, self.padding, self.padding + sizes))
        self.outliers = [np.empty(0, int) for _ in stacks]  # of each stack, the slices that fitted badly

    def _pad(self, volume: Tensor) -> Tensor:
        after = self.shape - self.padding - volume.shape
        return F.pad(volume[None], np.stack([self.padding, after], 1)[::-1].ravel().tolist(), "replicate")[0]

    def _estimate_volume(self, index: int, slices: Tensor) -> Tensor:
        """The thin slices of one stack, resampled to the volume."""
        stack = self.stacks[index]
        factor = min(math.ceil(stack.profile.spacing / self.voxel_sizes.min() - 1e-3), _MAX_UPSAMPLING)
        thin = self.upsample(
            slices, stack.profile, subdivide_indices(len(slices), factor), slices is not stack.slices
        )
        thin = smooth_planes(thin, stack.antialiasing_stds).contiguous()
        affine = np.diag([factor, 1, 1, 1]) @ np.linalg.inv(stack.affine)
        volume = resample_volume(sharpen_for_resampling(thin, affine, self.shape), affine, self.shape)
        volume /= stack.gain
        if (response := compute_pixel_response(stack, volume)).ndim:  # the first stack supplies finer detail
            first = self._pad(self.first_estimate)
            volume = filter_volume(volume.sub_(first), response).add_(first)
        return volume

    def _compute_coverage(self, stack: Stack, excluded: np.ndarray | None = None) -> Tensor:
        """1 in the stack's field of view, falling to 0 at its outermost pixels and past its end slices."""
        flags = F.pad(stack.is_measured[:, 1:-1, 1:-1].float(), (1, 1, 1, 1, 1, 1))
        if excluded is not None:
            flags[excluded + 1] *= 1e-3
        affine = np.linalg.inv(stack.affine)
        affine[0, 3] += 1
        return resample_volume(flags, affine, self.shape)

    def _simulate_slices(self, stack: Stack, volume: Tensor, indices: np.ndarray) -> Tensor:
        """The stack, with the slices at `indices` as they would have been measured with no motion."""
        blurred = filter_volume(volume, compute_transfer_function(stack, volume))
        slices = stack.slices.clone()
        for index in indices:
            affine = stack.affine.copy()
            affine[:, 3] += index * affine[:, 0]
            slices[index] = stack.gain * resample_volume(blurred, affine, (1, *slices.shape[1:]))[0]
        return slices

    def _is_resolved_by_others(self, index: int) -> bool:
        normals = np.array(
            [self.voxel_axes @ stack.affine[:3, 0] / stack.profile.spacing for stack in self.stacks]
        )
        return bool(abs(normals @ normals[index]).min() < _MAX_COSINE)

    def _create_calibrations(
        self, estimates: list[Tensor], coverages: list[Tensor]
    ) -> list[StackCalibration]:
        """A volume that was fitted to a stack would hide its errors, so each is compared with the others."""
        calibrations = []
        for index, stack in enumerate(self.stacks):
            other_estimates, other_coverages = (x[:index] + x[index + 1 :] for x in (estimates, coverages))
            reference, coverage = _compute_weighted_mean(other_estimates, other_coverages, estimates[0])
            calibrations.append(StackCalibration(stack, reference, coverage.clamp_(max=1), self.voxel_axes))
        return calibrations

    def _fit_slices(self, calibrations: list[StackCalibration], coverages: list[Tensor]) -> None:
        """Displaced slices also spoil the other stacks' references, so the worst are excluded first."""
        worst_misfits = [float(each.measure_misfits().nan_to_num().max()) for each in calibrations]
        for index in np.argsort(worst_misfits)[::-1].tolist():
            self.outliers[index] = outliers = calibrations[index].fit_slices()
            if len(outliers):
                excluded = coverages[index] - self._compute_coverage(self.stacks[index], outliers)
                coverages[index] -= excluded
                for other in calibrations[:index] + calibrations[index + 1 :]:
                    other.coverage -= excluded

    def _repair_estimates(self, indices: list[int], estimates: list[Tensor], coverages: list[Tensor]) -> None:
        """The network's estimate is wrong around a displaced slice, so it runs again with that replaced."""
        draft = self._solve(estimates, coverages, iteration_count=1)
        for index in indices:
            stack = self.stacks[index]
            estimates[index] = self._estimate_volume(
                index, self._simulate_slices(stack, draft, self.outliers[index])
            )
            coverages[index] = self._compute_coverage(stack)

    def _calibrate_stacks(self, estimates: list[Tensor], coverages: list[Tensor]) -> None:
        calibrations = self._create_calibrations(estimates, coverages)
        self._fit_slices(calibrations, coverages)
        self._fit_stacks(calibrations, estimates)
        indices = [
            index
            for index, stack in enumerate(self.stacks)
            if any(0 < outlier < len(stack.slices) - 1 for outlier in self.outliers[index])
        ]
        if indices:
            calibrations.clear()
            self._repair_estimates(indices, estimates, coverages)
            self._fit_stacks(self._create_calibrations(estimates, coverages), estimates)

    def _fit_stacks(self, calibrations: list[StackCalibration], estimates: list[Tensor]) -> None:
        """Refine each stack's pose, gain and profile."""
        for index, (stack, calibration) in enumerate(zip(self.stacks, calibrations, strict=True)):
            if index:
                estimates[index] *= stack.gain
                calibration.fit_pose(_POSE_ITERATION_COUNT)
                estimates[index] /= stack.gain
            if self._is_resolved_by_others(index):
                stack.profile = fit_profile(stack.profile, calibration.estimate_profile_std())

    def _solve(self, estimates: list[Tensor], coverages: list[Tensor], iteration_count: int) -> Tensor:
        prior, count = _compute_weighted_mean(estimates, coverages, estimates[0])
        # The prior's variance is that of the estimates, in the brighter part of their overlap.
        sample = np.s_[::3, ::3, ::3]
        variances = sum(
            c[sample] * (x[sample] - prior[sample]) ** 2 for x, c in zip(estimates, coverages, strict=True)
        )
        is_counted = (count[sample] > 1.5) & (prior[sample] > prior[sample].mean())
        prior_variance = float((variances / (count[sample] - 1))[is_counted].mean().nan_to_num())
        noise_variance = np.mean([_estimate_noise_std(stack) ** 2 for stack in self.stacks])
        weight = np.clip(_PRIOR_WEIGHT * noise_variance / (prior_variance + 1e-30), *_PRIOR_WEIGHT_RANGE)
        return solve_volume(self.stacks, prior, weight, self.voxel_sizes, self.padding - 1, iteration_count)

    def fuse(self) -> Tensor:
        for stack in self.stacks:
            stack.affine = stack.affine.copy()
            stack.affine[:3, 3] += self.padding
        estimates = [self._pad(self.first_estimate)]
        coverages = [self._compute_coverage(self.stacks[0])]
        for index, stack in enumerate(self.stacks[1:], 1):
            StackCalibration(stack, estimates[0], coverages[0], self.voxel_axes).fit_pose(
                _POSE_ITERATION_COUNT
            )
            estimates.append(self._estimate_volume(index, stack.slices))
            coverages.append(self._compute_coverage(stack))
        self._calibrate_stacks(estimates, coverages)
        volume = self._solve(estimates, coverages, _ITERATION_COUNT)
        overlap = torch.stack([coverage[self.interior] for coverage in coverages[1:]]).amax(0)
        return self.first_estimate.lerp(volume[self.interior], overlap)


def _estimate_noise_std(stack: Stack) -> float:
    """From the median of the mixed fourth derivative, which anatomy hardly affects, where it is not 0."""
    values = stack.slices.diff(n=2, dim=1).diff(n=2, dim=2)[:, ::3, ::3].abs()
    return float(values[values > 0].median().nan_to_num()) / (6 * 0.6745 * stack.gain)


def _compute_weighted_mean(
    volumes: Sequence[Tensor], weights: Sequence[Tensor], default: Tensor
) -> tuple[Tensor, Tensor]:
    """The weighted mean, which is `default` where all weights are 0, and the sum of the weights."""
    total, weight_sum = 1e-6 * default, torch.full_like(default, 1e-6)
    for volume, weight in zip(volumes, weights, strict=True):
        total.addcmul_(volume, weight)
        weight_sum += weight
    return total.div_(weight_sum), weight_sum
