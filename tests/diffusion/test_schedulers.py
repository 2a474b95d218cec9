"""`Sampler.from_scheduler` against a loop over the scheduler's own `step`."""

import random

import pytest
import torch

from fastdiff import InputError, Sampler

diffusers = pytest.importorskip("diffusers")


def call_net(x, t):
    return 2 * torch.sin(x.roll(1, -1) + t.view(-1, 1, 1, 1) / 300)


def make_random_scheduler(seed):
    choose = random.Random(seed).choice
    config = {
        "num_train_timesteps": choose([1000, 200, 37]),
        "beta_schedule": choose(["linear", "scaled_linear", "squaredcos_cap_v2"]),
        "prediction_type": choose(["epsilon", "v_prediction", "sample"]),
        "timestep_spacing": choose(["leading", "trailing", "linspace"]),
        "steps_offset": choose([0, 1]),
        "clip_sample": choose([False, True]),
        "clip_sample_range": choose([1.0, 0.4, 2.5]),
        "thresholding": choose([False, False, True]),
        "dynamic_thresholding_ratio": choose([0.995, 0.6]),
        "sample_max_value": choose([1.0, 1.5, 10.0]),
    }
    config["rescale_betas_zero_snr"] = config["prediction_type"] != "epsilon" and choose([False, True])
    if seed % 2:
        return diffusers.DDIMScheduler(**config, set_alpha_to_one=choose([False, True]))
    ends_at_zero = config["timestep_spacing"] == "leading" and not config["steps_offset"]
    variance_type = "fixed_large" if ends_at_zero else choose(["fixed_small", "fixed_small_log"])
    return diffusers.DDPMScheduler(**config, variance_type=variance_type)


@pytest.mark.parametrize("seed", range(80))
def test_the_result_matches_the_scheduler(seed):
    scheduler, steps = make_random_scheduler(seed), [1, 3, 4, 7, 10][seed % 5]
    sampler = Sampler.from_scheduler(call_net, scheduler, steps)
    assert scheduler.num_inference_steps is None
    scheduler.set_timesteps(steps)
    generator = torch.Generator().manual_seed(seed)
    expected = noise = torch.randn(2, 3, 4, 5, generator=generator)
    actual = sampler(noise=noise, generator=generator.clone_state())
    for level in scheduler.timesteps:
        expected = scheduler.step(call_net(expected, level), level, expected, generator=generator).prev_sample
    assert (actual - expected).abs().max() < 2e-4 * expected.abs().max()


def test_the_current_timesteps_are_the_default():
    scheduler = diffusers.DDPMScheduler()
    assert len(Sampler.from_scheduler(call_net, scheduler).schedule) == 1000
    scheduler.set_timesteps(timesteps=[700, 90, 3])
    sampler = Sampler.from_scheduler(call_net, scheduler, channels=2)
    assert (sampler.schedule.levels, sampler.channels) == ([3, 90, 700], 2)


@pytest.mark.parametrize(
    ("class_name", "config", "steps", "message"),
    [
        ("EulerDiscreteScheduler", {}, 4, "got EulerDiscreteScheduler"),
        ("DDIMScheduler", {}, None, "set_timesteps"),
        ("DDIMScheduler", {}, 0, "steps: expected 1 to 1000"),
        ("DDIMScheduler", {"prediction_type": "flow"}, 4, "prediction_type='flow'"),
        ("DDIMScheduler", {"clip_sample_range": 0}, 4, "clip_sample_range"),
        ("DDPMScheduler", {"variance_type": "learned_range"}, 4, "variance_type='learned_range'"),
        ("DDPMScheduler", {"variance_type": "fixed_large", "steps_offset": 1}, 4, "last timestep of 1"),
    ],
)
def test_an_unsupported_setting_is_named(class_name, config, steps, message):
    with pytest.raises(InputError, match=message):
        Sampler.from_scheduler(call_net, getattr(diffusers, class_name)(**config), steps)


@pytest.mark.parametrize("attribute", ["timesteps", "alphas_cumprod"])
def test_an_inconsistent_scheduler_is_rejected(attribute):
    scheduler = diffusers.DDPMScheduler()
    setattr(scheduler, attribute, getattr(scheduler, attribute).flip(0))
    with pytest.raises(InputError, match=attribute):
        Sampler.from_scheduler(call_net, scheduler)
