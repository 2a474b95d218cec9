"""Sampling from a Gaussian diffusion model in a few steps, and the loss that trains it on those steps."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, get_args

import torch
from torch import Tensor

from fastdiff import ops
from fastdiff.diffusion.base import BaseSampler, Net, draw_noise
from fastdiff.diffusion.schedule import Schedule
from fastdiff.diffusion.schedulers import Clip, Variance, read_scheduler
from fastdiff.errors import InputError


class Sampler(BaseSampler):
    """Turns noise into an image, with one call of `net` for each level of the schedule.

    `net(cat([condition, x], 1), t, **keywords)` is any callable that predicts the noise, v or x0, such as a
    network of diffusers or MONAI; `t` is float32 of shape (N,). Gradients are recorded only if a tensor that
    is passed in requires them.

    Args:
        net: The network.
        schedule: The noise levels, which sampling visits in descending order.
        prediction: What `net` predicts: "noise", "v" or "x0".
        channels: The channel count of the noise that is drawn. Default: the network's `out_channels`, or 1.
        ancestral: Take DDPM's stochastic steps instead of DDIM's deterministic ones.
        variance: The variance that an ancestral step adds. "posterior" is that of q(x_next | x, x0). "beta"
            is the official DDPM code's, which is too large unless the levels are close together.
        clip: Clamp each estimate of x0 to [−1, 1], or to [−clip, clip] for a number; or a function that
            transforms the estimate. Default: True for ancestral steps, otherwise False.
        condition_last: Call the network with `cat([x, condition], 1)`.
        graph: On a GPU, replay the loop from a CUDA graph. The network's Python code then stops running, so
            changes of its attributes have no effect. Default: True for fastdiff's own UNet only.

    >>> sampler = Sampler(lambda x, t: x[:, :1], Schedule.uniform(10), prediction="x0")
    >>> sampler(torch.ones(1, 1, 2, 2)).mean()
    tensor(1.)
    """

    def __init__(
        self,
        net: Net,
        schedule: Schedule,
        prediction: ops.Parameterisation = "noise",
        *,
        channels: int | None = None,
        ancestral: bool = False,
        variance: Variance = "posterior",
        clip: Clip | None = None,
        condition_last: bool = False,
        graph: bool | None = None,
    ) -> None:
        super().__init__(net, graph)
        ops.check_prediction(prediction)
        if prediction == "noise" and not schedule.alpha2[schedule.levels[-1]]:
            raise InputError("prediction: expected v or x0, since the top level of these betas is pure noise")
        if variance not in get_args(Variance):
            raise InputError(f"variance: expected posterior or beta, got {variance!r}")
        if isinstance(clip, int | float) and not clip >= 0:
            raise InputError(f"clip: expected a bool, a positive number or a function, got {clip}")
        self.schedule, self.prediction, self.ancestral = schedule, prediction, ancestral
        self.variance = variance
        self._next_alpha2: dict[int, float] = {}  # by level; overrides the α² of the schedule's next level
        self.clip, self.condition_last = ancestral if clip is None else clip, condition_last
        output_channels = _get_network_setting(net, "out_channels")
        self.channels = channels or (output_channels if isinstance(output_channels, int) else 1)
        self._looks_up_levels = _get_network_setting(net, "time_embedding_type") == "learned"

    @classmethod
    def from_scheduler(cls, net: Net, scheduler: Any, steps: int | None = None, **options: Any) -> "Sampler":
        """A sampler that reproduces a loop over a scheduler of diffusers, with the defaults of its `step`.

        Args:
            net: The network, as for `Sampler`.
            scheduler: A `DDIMScheduler` or `DDPMScheduler`. It is not modified.
            steps: The number of steps. Default: the scheduler's current `timesteps`.
            options: `channels`, `condition_last` or `graph`, as for `Sampler`.

        Raises:
            InputError: The scheduler has a setting that cannot be reproduced. The message names it.
        """
        settings = read_scheduler(scheduler, steps)._asdict()
        next_alpha2 = settings.pop("next_alpha2")
        sampler = cls(net, **settings, **options)
        sampler._next_alpha2 = next_alpha2
        return sampler

    def forward(
        self,
        condition: Tensor | None = None,
        noise: Tensor | None = None,
        generator: torch.Generator | None = None,
        **keywords: Any,
    ) -> Tensor:
        """With no condition, `noise` gives the shape. Further keywords go to the network."""
        if noise is None:
            if condition is None:
                raise InputError("noise: with no condition, expected the starting noise, (N, C, H, W)")
            noise = draw_noise(
                (condition.shape[0], self.channels, *condition.shape[2:]), condition, generator
            )
        condition = _validate_condition(condition, "noise", noise)
        # Tensors are the graph's inputs. It would miss a change of anything else, so that rules it out.
        tensors = {name: value for name, value in keywords.items() if isinstance(value, Tensor)}
        other_keywords = {name: value for name, value in keywords.items() if name not in tensors}
        steps = self._list_steps()
        return self.run(
            partial(self._run_loop, generator, other_keywords, tuple(tensors)),
            condition,
            noise,
            *tensors.values(),
            key=(steps, self.prediction, self.clip, self.condition_last, tuple(tensors)),
            graph=not (self.ancestral or other_keywords or callable(self.clip)),
        )

    def loss(
        self,
        target: Tensor,
        condition: Tensor | None = None,
        *,
        generator: torch.Generator | None = None,
        **keywords: Any,
    ) -> Tensor:
        """The network's mean squared error on `target`, noised to random levels of the schedule.

        As in Fast-DDPM, each pair of examples has its levels from opposite ends of the schedule.
        """
        if not target.is_floating_point():
            raise InputError(f"target: expected floats, scaled to about [−1, 1]; got {target.dtype}")
        condition = _validate_condition(condition, "target", target)
        levels, device = self.schedule.levels, generator.device if generator else target.device
        step_indices = torch.randint(
            len(levels), ((len(target) + 1) // 2,), generator=generator, device=device
        )
        steps = torch.cat([step_indices, len(levels) - 1 - step_indices])[: len(target)].to(target.device)
        clean = target.to(torch.promote_types(target.dtype, torch.float32))
        level, alpha2 = clean.new_tensor([levels, [self.schedule.alpha2[t] for t in levels]])[:, steps]
        noise = draw_noise(tuple(clean.shape), clean, generator).to(clean.dtype)
        noisy, expected = ops.add_noise(clean, noise, alpha2, self.prediction)
        output = self.compute_output(keywords, self.join(condition, noisy), level.float())
        if output.shape != expected.shape:
            raise InputError(
                f"the network's output: expected shape {tuple(expected.shape)}, got {tuple(output.shape)}"
            )
        return (output - expected).square().mean()

    def join(self, condition: Tensor, x: Tensor) -> Tensor:
        if self.condition_last:
            return torch.cat([x.to(condition.dtype), condition], 1)
        return super().join(condition, x)

    def compute_output(self, keywords: Mapping[str, Any], x: Tensor, level: Tensor) -> Tensor:
        result: Any = super().compute_output(keywords, x, level.long() if self._looks_up_levels else level)
        # diffusers returns an object with a `sample`, or a tuple of it alone.
        result = result[0] if isinstance(result, tuple) and len(result) == 1 else result
        result = result if isinstance(result, Tensor) else getattr(result, "sample", result)
        if not isinstance(result, Tensor):
            raise InputError(f"the network's output: expected one tensor, got a {type(result).__name__}")
        return result

    def _list_steps(self) -> tuple[tuple[int, float, float], ...]:
        """(level, its α², the α² that its step reaches), in sampling order."""
        levels, alpha2 = self.schedule.levels, self.schedule.alpha2
        targets = [1.0, *(alpha2[level] for level in levels[:-1])]
        steps = [(t, alpha2[t], self._next_alpha2.get(t, targets[i])) for i, t in enumerate(levels)]
        return tuple(steps[::-1])

    def _run_loop(
        self,
        generator: torch.Generator | None,
        other_keywords: Mapping[str, Any],
        names: tuple[str, ...],
        condition: Tensor,
        noise: Tensor,
        *tensors: Tensor,
    ) -> Tensor:
        keywords = {**other_keywords, **dict(zip(names, tensors, strict=True))}
        x = noise.to(torch.promote_types(noise.dtype, torch.float32))
        for level, alpha2, alpha2_next in self._list_steps():
            output = self.call_net(condition, x, level, keywords)
            x = self._compute_step(x, output, alpha2, alpha2_next, generator)
        return x

    def _compute_step(
        self, x: Tensor, output: Tensor, alpha2: float, alpha2_next: float, generator: torch.Generator | None
    ) -> Tensor:
        if not (self.clip or self.ancestral):
            return ops.ddim_step(x, output, alpha2, alpha2_next, self.prediction)
        clean = ops.ddim_step(x, output, alpha2, 1.0, self.prediction)
        if callable(self.clip):
            clean = self.clip(clean)
        elif self.clip:
            clean = clean.clamp(-float(self.clip), float(self.clip))
        if self.ancestral:
            return _compute_ancestral_step(x, clean, alpha2, alpha2_next, self.variance, generator)
        # The noise stays as it was predicted before the clip, as in diffusers and MONAI.
        noise = ops.ddim_step(x, output, alpha2, 0.0, self.prediction)
        return math.sqrt(alpha2_next) * clean + math.sqrt(1 - alpha2_next) * noise


def _get_network_setting(net: object, name: str) -> object:
    """diffusers keeps a network's settings in its `config`, and MONAI in its attributes."""
    config = getattr(net, "config", None)
    return config.get(name) if isinstance(config, Mapping) else getattr(net, name, None)


def _validate_condition(condition: Tensor | None, name: str, image: Tensor) -> Tensor:
    """No condition is one of no channels."""
    if condition is None:
        return image[:, :0].detach()
    if not condition.is_floating_point():  # the noisy image takes its type
        raise InputError(f"condition: expected floats, got {condition.dtype}")
    if image.shape[0] != condition.shape[0] or image.shape[2:] != condition.shape[2:]:
        raise InputError(
            f"{name}: expected the batch and size of the condition, {tuple(condition.shape)}; "
            f"got {tuple(image.shape)}"
        )
    return condition


def _compute_ancestral_step(
    x: Tensor,
    clean: Tensor,
    alpha2: float,
    alpha2_next: float,
    variance: Variance,
    generator: torch.Generator | None,
) -> Tensor:
    """The mean of q(x_next | x, x0), plus noise on all steps but the last (Ho et al., 2020)."""
    beta = 1 - alpha2 / alpha2_next
    mean = (math.sqrt(alpha2_next) * beta * clean + math.sqrt(1 - beta) * (1 - alpha2_next) * x) / (
        1 - alpha2
    )
    if alpha2_next == 1:
        return mean
    std = math.sqrt(beta if variance == "beta" else beta * (1 - alpha2_next) / (1 - alpha2))
    return mean + std * draw_noise(tuple(x.shape), x, generator)
