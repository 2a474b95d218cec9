"""Reading a scheduler of diffusers into the settings of `Sampler`. diffusers itself is not imported."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from torch import Tensor

from fastdiff import ops
from fastdiff.diffusion.schedule import Schedule
from fastdiff.errors import InputError

Variance = Literal["posterior", "beta"]
Clip = bool | float | Callable[[Tensor], Tensor]

_PREDICTIONS: dict[str, ops.Parameterisation] = {"epsilon": "noise", "v_prediction": "v", "sample": "x0"}
_VARIANCES: dict[str, Variance] = {
    "fixed_small": "posterior",
    "fixed_small_log": "posterior",
    "fixed_large": "beta",
}


class SchedulerSettings(NamedTuple):
    schedule: Schedule
    prediction: ops.Parameterisation
    ancestral: bool
    variance: Variance
    clip: Clip
    next_alpha2: dict[int, float]  # by level: the α² that its step reaches, if not the next level's


def apply_dynamic_threshold(x0: Tensor, quantile: float, max_threshold: float) -> Tensor:
    """Clamp each sample to ±s and divide it by s, where s is a quantile of |x0| (Saharia et al., 2022)."""
    threshold = x0.flatten(1).abs().quantile(quantile, 1).clamp(1, max_threshold)
    threshold = threshold.view(-1, *[1] * (x0.ndim - 1))
    return x0.clamp(-threshold, threshold) / threshold


def _read_clip(config: Any) -> Clip:
    if config.thresholding:
        quantile, max_threshold = config.dynamic_thresholding_ratio, config.sample_max_value
        return partial(apply_dynamic_threshold, quantile=quantile, max_threshold=max_threshold)
    if config.clip_sample and config.clip_sample_range <= 0:
        raise InputError(f"scheduler: expected a positive clip_sample_range, got {config.clip_sample_range}")
    return config.clip_sample and float(config.clip_sample_range)


def _read_schedule(scheduler: Any) -> Schedule:
    timesteps = scheduler.timesteps.tolist()
    if timesteps != sorted(set(timesteps), reverse=True):
        raise InputError(f"scheduler: expected strictly descending timesteps, got {timesteps}")
    schedule = Schedule(timesteps, scheduler.betas)
    if not np.allclose(schedule.alpha2, scheduler.alphas_cumprod.tolist(), rtol=1e-4, atol=0):
        raise InputError("scheduler: expected alphas_cumprod to be the cumulative product of 1 − betas")
    return schedule


def _read_variance(variance_type: str, last_level: int) -> Variance:
    if variance_type not in _VARIANCES:
        raise InputError(
            f"scheduler: cannot match variance_type={variance_type!r} (expected {' or '.join(_VARIANCES)})"
        )
    if variance_type == "fixed_large" and last_level:
        raise InputError(
            f"scheduler: cannot match variance_type='fixed_large' with a last timestep of {last_level} "
            "(expected 0), since diffusers then adds noise to the final image"
        )
    return _VARIANCES[variance_type]


def read_scheduler(scheduler: Any, steps: int | None) -> SchedulerSettings:
    """Raises an InputError that names any setting of `scheduler` that `Sampler` cannot reproduce."""
    library, name = type(scheduler).__module__.partition(".")[0], type(scheduler).__name__
    if library != "diffusers" or name not in ("DDIMScheduler", "DDPMScheduler"):
        raise InputError(
            f"scheduler: expected diffusers' DDIMScheduler or DDPMScheduler, got {name} from {library}"
        )
    config, ancestral = scheduler.config, name == "DDPMScheduler"
    if config.prediction_type not in _PREDICTIONS:
        raise InputError(
            f"scheduler: cannot match prediction_type={config.prediction_type!r} "
            f"(expected {' or '.join(_PREDICTIONS)})"
        )
    if steps is not None:
        if not 1 <= steps <= config.num_train_timesteps:
            raise InputError(f"steps: expected 1 to {config.num_train_timesteps}, got {steps}")
        scheduler = copy.deepcopy(scheduler)
        scheduler.set_timesteps(steps)
    elif not ancestral and scheduler.num_inference_steps is None:
        raise InputError("steps: expected a number, since set_timesteps has not been called on the scheduler")

    schedule = _read_schedule(scheduler)
    settings = partial(SchedulerSettings, schedule, _PREDICTIONS[config.prediction_type], ancestral)
    if ancestral:
        return settings(_read_variance(config.variance_type, schedule.levels[0]), _read_clip(config), {})
    # DDIMScheduler steps down by a fixed stride, wherever its next timestep lies.
    stride = config.num_train_timesteps // scheduler.num_inference_steps
    next_alpha2 = {
        level: schedule.alpha2[level - stride] if level >= stride else float(scheduler.final_alpha_cumprod)
        for level in schedule.levels
    }
    return settings("posterior", _read_clip(config), next_alpha2)
