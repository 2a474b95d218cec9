"""Fitting a stack's pose, gain, profile and slice weights to a reference volume."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from scipy.linalg import expm
from torch import Tensor

from fastdiff.physics.stack_model import (
    Stack,
    compute_transfer_function,
    filter_volume,
    interpolate_volume,
    project_frequencies,
    smooth_planes,
)

# The reference lacks the fine detail that only this stack measured, so both are compared after a blur.
_SMOOTHING_STD = 0.4  # in slice spacings
_TOLERANCE_MM = 0.01
_MIN_SIGNAL = 0.15  # of a typical tissue's, for a point to count in the gain
_DAMPING = 1e-3
_CAUCHY_SCALE = 3.0  # in mean absolute residuals
# A slice fits badly if its misfit exceeds both limits.
_MAX_MISFIT_RATIO = 1.8  # to the stack's median
_MAX_MISFIT = 0.06  # an equivalent displacement, in slice spacings
_MIN_SENSITIVITY = 0.12  # of a typical edge's, so that the noise in a blank region is no misfit
_SLICE_ITERATION_COUNT = 60
# A moved slice keeps its new pose if few of its points have a misfit far above the limit for slices.
_MAX_POINT_MISFIT_RATIO, _MAX_INCONSISTENT_FRACTION = 2.5, 0.25


class StackCalibration:
    """Compares a stack's slices with those that it would measure of `reference`, and updates the stack.

    `coverage` is 1 where the reference is known. `voxel_axes` maps the volume's indices to mm.
    """

    def __init__(
        self,
        stack: Stack,
        reference: Tensor,
        coverage: Tensor,
        voxel_axes: np.ndarray,
        max_point_count: int = 150_000,
    ) -> None:
        self.stack, self.coverage, self.voxel_axes = stack, coverage, voxel_axes
        pixel_sizes = np.linalg.norm(voxel_axes @ stack.affine[:3, 1:3], axis=0)
        stds = _SMOOTHING_STD * stack.profile.spacing / pixel_sizes
        transfer = compute_transfer_function(stack, reference)
        for step in (stack.affine[:3, 1:3] * stds).T:
            transfer *= (
                project_frequencies(reference, step).square_().mul_(-2 * math.pi**2).clamp_(-30).exp_()
            )
        self.blurred = filter_volume(reference, transfer)

        stride = math.ceil(math.sqrt(stack.slices.numel() / max_point_count))
        indices = [torch.arange(n).to(reference) for n in stack.slices.shape]
        grid = torch.meshgrid(indices[0], indices[1][::stride], indices[2][::stride], indexing="ij")
        self.point_shape = grid[0].shape[1:]
        self.indices = torch.stack([*grid, torch.ones_like(grid[0])], -1).flatten(1, 2)
        # The blur reaches past the field of view, where the stack has no values.
        is_measured = F.pad(stack.is_measured[:, 1:-1, 1:-1].float(), (1, 1, 1, 1))
        self.measured, inside = (
            smooth_planes(planes, stds)[:, ::stride, ::stride].flatten(1)
            for planes in (stack.slices, is_measured)
        )
        self.is_inside = inside > 0.95

    def _simulate(self, selection: np.ndarray | slice = slice(None)) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For the selected slices: their points in the volume's indices, the simulated values there, the
        gradients of those per mm, and whether each point can be compared."""
        affines = (self.stack.slice_motions[selection] @ self.stack.affine)[:, :3]
        points = self.indices[selection] @ self.indices.new_tensor(affines).mT
        with torch.enable_grad():
            values = interpolate_volume(self.blurred, points.requires_grad_())
            (gradients,) = torch.autograd.grad(values.sum(), points)
        points, gradients = points.detach(), gradients @ points.new_tensor(np.linalg.inv(self.voxel_axes))
        is_valid = self.is_inside[selection] & (interpolate_volume(self.coverage, points) > 0.95)
        return points, values.detach(), gradients, is_valid

    def _get_axis_steps(self) -> Tensor:
        """(3, 3): in the volume's indices, a step of one slice spacing along each of the stack's axes."""
        axes = self.stack.affine[:3, :3]
        lengths = np.linalg.norm(self.voxel_axes @ axes, axis=0)
        return self.indices.new_tensor((axes * self.stack.profile.spacing / lengths).T)

    def _compute_robust_weights(self, residuals: Tensor, is_valid: Tensor, per_slice: bool = False) -> Tensor:
        """Cauchy weights, so that displaced slices on either side do not bias a fit."""
        axes = (1,) if per_slice else (0, 1)
        mean = (residuals.abs() * is_valid).sum(axes, True) / is_valid.sum(axes, True).clamp(1)
        scale = _CAUCHY_SCALE * mean + 1e-12
        return torch.where(is_valid, 1 / (1 + (residuals / scale) ** 2), 0)

    def fit_pose(self, iteration_count: int, slice_indices: np.ndarray | None = None) -> None:
        """Gauss-Newton steps on the stack's pose and gain, or on the poses of single slices."""
        stack, to_mm = self.stack, np.eye(4)
        to_mm[:3, :3] = self.voxel_axes
        to_mm[:3, 3] = -self.voxel_axes @ np.array(self.blurred.shape) / 2
        radius = float(np.linalg.norm(to_mm[:3, 3])) / 2  # scales a rotation to a typical displacement

        def build_motion(update: np.ndarray) -> np.ndarray:
            twist = np.zeros((4, 4))
            twist[:3, :3], twist[:3, 3] = np.cross(np.eye(3), update[:3] / radius), update[3:]
            return np.linalg.solve(to_mm, expm(twist) @ to_mm)

        selection = slice(None) if slice_indices is None else slice_indices
        measured = self.measured[selection]
        for _ in range(iteration_count):
            points, values, gradients, is_valid = self._simulate(selection)
            if not is_valid.any():
                return
            weights = self._compute_robust_weights(
                measured / stack.gain - values, is_valid, slice_indices is not None
            )
            if slice_indices is None:
                stack.gain = _estimate_gain(measured, values, weights) or stack.gain
            residuals = measured / stack.gain - values
            offsets = points @ points.new_tensor(to_mm[:3, :3].T) + points.new_tensor(to_mm[:3, 3])
            jacobian = torch.cat([torch.linalg.cross(offsets / radius, gradients), gradients], -1)
            weighted = (weights[..., None] * jacobian).mT
            hessians, slopes = (
                x.cpu().double().numpy() for x in (weighted @ jacobian, weighted @ residuals[..., None])
            )
            if slice_indices is None:
                updates = _solve_damped(hessians.sum(0), slopes.sum(0))[None]
                stack.affine = build_motion(updates[0]) @ stack.affine
            else:
                updates = np.array([*map(_solve_damped, hessians, slopes)])
                for index, update in zip(slice_indices, updates, strict=True):
                    stack.slice_motions[index] = build_motion(update) @ stack.slice_motions[index]
            if abs(updates).max() < _TOLERANCE_MM:
                return

    def estimate_profile_std(self) -> float:
        """In mm. A change of its variance adds a multiple of the second derivative across the slices.

        The in-plane derivatives are fitted too, as they absorb the reference's lack of resolution.
        """
        points, values, _, is_valid = self._simulate()
        residuals, spacing = self.measured / self.stack.gain - values, self.stack.profile.spacing
        axes = self.stack.affine[:3, :3]
        curvatures = [
            interpolate_volume(self.blurred, points + step)
            + interpolate_volume(self.blurred, points - step)
            - 2 * values
            for step in self._get_axis_steps() / 3
        ]
        design = torch.stack([*curvatures, values / 10], -1)
        is_valid &= (self.stack.weights.amin((1, 2)) == 1)[:, None]  # no slice that fitted badly
        if not is_valid.any():
            return self.stack.profile.std
        weighted = (self._compute_robust_weights(residuals, is_valid)[..., None] * design).mT
        hessian, slope = (
            x.sum(0).cpu().double().numpy() for x in (weighted @ design, weighted @ residuals[..., None])
        )
        # Trilinear interpolation at a fraction f of a voxel has added a blur of variance f (1 - f).
        fractions = points[is_valid] % 1
        normal = np.linalg.inv(self.voxel_axes @ axes)[0] * spacing @ self.voxel_axes
        interpolation = float((fractions * (1 - fractions)).mean(0).cpu().numpy() @ normal**2)
        change = 2 * _solve_damped(hessian, slope)[0] * (spacing / 3) ** 2 + interpolation
        return math.sqrt(max(self.stack.profile.std**2 + change, 0))

    def measure_agreement(self) -> tuple[float, float]:
        """The correlation of measured with simulated values in a typical slice, and the fraction compared.

        It leaves out the background, which any two scans of a head share.
        """
        _, values, _, is_valid = self._simulate()
        pair = torch.stack([self.measured, values])
        means = (pair * is_valid).sum((1, 2), True) / is_valid.sum().clamp(1)
        is_tissue = is_valid & (pair > means).any(0)
        counts = is_tissue.sum(1)
        pair = (pair - (pair * is_tissue).sum(2, True) / counts.clamp(1)[:, None]) * is_tissue
        correlations, order = F.cosine_similarity(pair[0], pair[1], eps=1e-20).sort()
        median = correlations[torch.searchsorted(counts[order].cumsum(0), counts.sum() // 2)]
        return float(median), float(is_valid.float().mean())

    def _measure_errors(self) -> tuple[Tensor, Tensor]:
        """For each point, its absolute residual, and the residual that a shift of one spacing would cause."""
        points, values, gradients, is_valid = self._simulate()
        # A simulated value also depends on the reference around its point.
        for step in torch.cat([steps := 0.75 * self._get_axis_steps(), -steps]):
            is_valid &= interpolate_volume(self.coverage, points + step) > 0.5
        errors = (self.measured / self.stack.gain - values).abs() * is_valid
        sensitivities = gradients.norm(dim=-1) * is_valid * self.stack.profile.spacing
        typical = sensitivities.square().sum() / sensitivities.sum()  # however much air there is
        return errors, sensitivities + _MIN_SENSITIVITY * typical * is_valid

    def measure_misfits(self) -> Tensor:
        """For each slice, the shift in spacings that would cause its residual; NaN if it is not covered."""
        errors, sensitivities = self._measure_errors()
        return errors.sum(1) / sensitivities.sum(1)

    def fit_slices(self) -> np.ndarray:
        """Move the slices that fit badly, and lower the weight of what still does. Returns their indices."""
        stack, misfits = self.stack, self.measure_misfits()
        limit = max(_MAX_MISFIT, _MAX_MISFIT_RATIO * float(misfits.nanmedian().nan_to_num()))
        if not len(indices := np.flatnonzero((misfits > limit).cpu().numpy())):
            return indices
        self.fit_pose(_SLICE_ITERATION_COUNT, indices)
        errors, sensitivities = self._measure_errors()
        is_inconsistent = errors > _MAX_POINT_MISFIT_RATIO * limit * sensitivities
        fractions = (sensitivities * is_inconsistent).sum(1) / sensitivities.sum(1)
        masks = F.max_pool2d(is_inconsistent.float().view(-1, 1, *self.point_shape), 3, 1, 1)
        for index in indices:
            if fractions[index] < _MAX_INCONSISTENT_FRACTION:
                stack.weights[index] = 1 - F.interpolate(masks[index, None], stack.slices.shape[1:])[0, 0]
            else:
                stack.slice_motions[index] = np.eye(4)
                stack.weights[index] = (limit / misfits[index]) ** 6
        return indices


def _estimate_gain(measured: Tensor, simulated: Tensor, weights: Tensor) -> float:
    """A ratio of sums, which unlike a slope does not depend on sharpness. It is 0 if there is no signal."""
    magnitudes = simulated.abs()
    # The noise floor in air does not scale with the gain.
    weights = weights * (magnitudes > _MIN_SIGNAL * magnitudes.square().sum() / magnitudes.sum())
    return float((weights * measured.abs()).sum() / (weights * magnitudes).sum().clamp(1e-30))


def _solve_damped(hessian: np.ndarray, slope: np.ndarray) -> np.ndarray:
    damping = _DAMPING * np.trace(hessian) / len(hessian) + 1e-20
    return np.linalg.solve(hessian + damping * np.eye(len(hessian)), slope)[:, 0]
