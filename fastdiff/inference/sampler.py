"""A trained model's sampler: a normalised condition in, a normalised image or label scores out."""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastdiff import ops
from fastdiff.config.spec import ModelSpec
from fastdiff.diffusion import Schedule
from fastdiff.errors import InputError
from fastdiff.inference import custom_op
from fastdiff.methods import create_method
from fastdiff.tasks.parts.positions import estimate_positions
from fastdiff.tasks.parts.slices import Samples


def _resolve_strength(requested: float | None, calibrated: float | None, default: float | None) -> float:
    if requested is None:
        return (default or 0.0) if calibrated is None else calibrated
    if default is None:
        raise InputError("strength: only a refine model takes it")
    if not 0 <= requested <= 1:
        raise InputError(f"strength: expected 0 to 1, got {requested}")
    return requested


class ModelSampler(nn.Module):
    """`sampler(condition, noise=z)` on the model's plan. The result is on the condition's device.

    The condition is in [−1, 1]: for each of `spec.offsets`, all the inputs' channels. Without the outer
    neighbours, the nearest slice is repeated. Any positions follow, or are estimated from these slices.
    A single-scan denoiser's ends with the noise's standard deviation, by default that of its training scans.
    A refiner's condition ends with the coarse mask.
    """

    def __init__(
        self, spec: ModelSpec, plan: ops.Plan, steps: int | None = None, strength: float | None = None
    ) -> None:
        super().__init__()
        self.plan, self.layout, self.error_gain = plan, spec.layout, spec.calibration.error_gain
        self.method = method = create_method(spec.method, spec.layout)
        calibrated = spec.calibration.slice_correlation
        self.slice_correlation = method.slice_correlation if calibrated is None else calibrated
        self.strength = _resolve_strength(strength, spec.calibration.strength, method.default_strength)
        steps = method.resolve_steps(steps, spec.steps, self.strength)
        self.loop, self.call_count = method.create_sampler(
            method.precondition(plan.net), steps, self.strength
        )
        self.loop.plan, self.loop.graph = plan, True
        self.loop.min_fp8_level = spec.calibration.min_fp8_level or 0
        self._handle = custom_op.register_sampler(self)
        self._result_channels = len(spec.layout.labels) or spec.layout.state_channels

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._handle = custom_op.register_sampler(self)  # a copy has its own weights

    @property
    def schedule(self) -> Schedule:
        return self.loop.schedule  # type: ignore[return-value]

    @property
    def device(self) -> torch.device:
        return next(self.plan.net.parameters()).device

    @property
    def can_overflow(self) -> bool:
        return self.plan.choice.precision in ("fp16", "fp8")

    def forward(
        self, condition: Tensor, noise: Tensor | None = None, generator: torch.Generator | None = None
    ) -> Tensor:
        device = self.device
        if torch.compiler.is_compiling() and self._should_use_custom_op(device, condition, noise):
            if generator is not None:  # which no graph can hold
                return torch.compiler.disable(self.forward)(condition, noise, generator)
            return custom_op.run_sampler(self._handle, condition, noise, self._result_channels)
        complete = self._complete_condition(condition.to(device).float())
        noise = None if noise is None else noise.to(device)
        estimate = self._estimate(complete, noise, generator)
        if not torch.compiler.is_compiling() and self.can_overflow and not estimate.isfinite().all():
            estimate = self.to_float32()._estimate(complete, noise, generator)
        return self.method.to_decision(complete, estimate, self.strength).to(condition.device)

    def to_float32(self) -> "ModelSampler":
        """The same sampler on a float32 plan, for inputs that overflow a reduced precision."""
        result = copy.copy(self)
        result._modules = {"loop": copy.copy(self.loop)}
        result.plan = result.loop.plan = ops.prepare(self.plan.net, precision="fp32")
        return result

    def draw_samples(
        self, condition: Tensor, noises: Sequence[Tensor | None], generator: torch.Generator
    ) -> Samples:
        """One sample from each initial noise, for a complete condition. It does not wait for the device."""
        for count, noise in enumerate(noises, 1):  # Welford's algorithm, as many labels make a sample large
            estimate = self._estimate(condition, noise, generator)
            current = self.method.to_decision(condition, estimate, self.strength)
            if count == 1:
                decision, mean, squares = current, estimate, estimate.new_zeros(())
                continue
            decision = decision.lerp(current, 1 / count)
            squares = squares + (estimate - mean).square() * (1 - 1 / count)
            mean = mean.lerp(estimate, 1 / count)
        if count == 1:
            return Samples(decision, mean, None)
        variance = squares / (count - 1)
        if self.method.predicts_error:  # the network's own error, and that of a mean of few draws
            variance = self.predict_error(condition).square() + variance / count
        return Samples(decision, mean, variance.sqrt())

    def predict_error(self, condition: Tensor) -> Tensor:
        """The standard deviation of a one-call result's error, as the network predicts it."""
        assert isinstance(self.loop.net, nn.Module)
        predict = functools.partial(self.method.predict_error, self.loop.net)
        return self.error_gain * self.loop.run(predict, condition, key="error")

    def _estimate(self, condition: Tensor, noise: Tensor | None, generator: torch.Generator | None) -> Tensor:
        if noise is None and self.method.is_deterministic(self.call_count):
            noise = condition.new_zeros(()).expand(
                len(condition), self.layout.state_channels, *condition.shape[2:]
            )
        return self.method.to_estimate(condition, self.loop(condition, noise, generator))

    def _should_use_custom_op(self, device: torch.device, condition: Tensor, noise: Tensor | None) -> bool:
        """An exported graph must be self-contained, and the op has no gradient."""
        needs_gradient = condition.requires_grad or (noise is not None and noise.requires_grad)
        is_engine = device.type == "cpu" and self.plan.choice.backend != "torch"
        return is_engine and condition.ndim == 4 and not (needs_gradient or torch.compiler.is_exporting())

    def _complete_condition(self, condition: Tensor) -> Tensor:
        layout = self.layout
        width, core = layout.slice_channels, layout.core_slice_count * layout.slice_channels
        count = condition.shape[1] - layout.coarse_channels if condition.ndim == 4 else None
        if count == layout.context_channels:
            return condition
        if count not in (core, layout.image_channels):
            counts = sorted({core, layout.image_channels, layout.context_channels})
            expected = " or ".join(str(n + layout.coarse_channels) for n in counts)
            raise InputError(f"condition: expected shape (N, {expected}, H, W), got {tuple(condition.shape)}")
        images, repeats = condition[:, :count], layout.core.start * (count == core)
        parts = [*[images[:, :width]] * repeats, images, *[images[:, -width:]] * repeats]
        if layout.context.positions:
            parts.append(
                estimate_positions(images.unflatten(1, (-1, width))[:, :, : layout.inputs[0].channel_count])
            )
        if layout.context.noise_level:
            parts.append(torch.full_like(images[:, :1], layout.target_std))
        return torch.cat([*parts, condition[:, count:]], 1)
