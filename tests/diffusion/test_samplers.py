import pytest
import torch
from torch import nn

from fastdiff import InputError, Sampler, Schedule, ops
from fastdiff.diffusion import InverseHeatSampler, MaskSampler
from fastdiff.diffusion.heat import blend_with_coarse, compute_blur_sigmas, with_background
from fastdiff.diffusion.schedule import ALPHA2


class SmallNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(5, 3, 3, padding=1)

    def forward(self, x, t):
        return torch.tanh(self.conv(x)) * (1 + t[:, None, None, None] / 1000)


def make_oracle(prediction):
    """The exact network when the clean image is the condition."""

    def call_net(x, t):
        clean, noisy = x.chunk(2, 1)
        alpha2 = torch.tensor(ALPHA2, dtype=x.dtype)[t.long()]
        noise = (noisy - alpha2[0].sqrt() * clean) / (1 - alpha2[0]).sqrt()
        return ops.add_noise(clean, noise, alpha2, prediction)[1]

    return call_net


@pytest.mark.parametrize("prediction", ["noise", "v", "x0"])
def test_an_exact_network_gives_the_clean_image_unclamped(prediction):
    clean = 3 * torch.randn(2, 1, 5, 7, dtype=torch.float64)
    sampler = Sampler(make_oracle(prediction), Schedule.non_uniform(10), prediction)
    torch.testing.assert_close(sampler(clean, noise=torch.randn_like(clean)), clean)


@pytest.mark.parametrize("prediction", ["noise", "v", "x0"])
def test_a_step_lands_on_the_same_noise_at_the_next_level(prediction):
    clean, noise = torch.randn(2, 1, 1, 4, 4, dtype=torch.float64)
    levels = torch.tensor([0.3], dtype=torch.float64), torch.tensor([0.8], dtype=torch.float64)
    (noisy, output), (expected, _) = (ops.add_noise(clean, noise, alpha2, prediction) for alpha2 in levels)
    torch.testing.assert_close(ops.ddim_step(noisy, output, 0.3, 0.8, prediction), expected)


def test_the_network_is_called_once_at_each_level_in_float32():
    recorded_levels = []
    sampler = Sampler(lambda x, t: recorded_levels.append(t) or x[:, 1:], Schedule([999, 0, 199]))
    sampler(torch.zeros(2, 1, 3, 3, dtype=torch.bfloat16))
    assert [(t.dtype, t.tolist()) for t in recorded_levels] == [
        (torch.float32, [level] * 2) for level in (999, 199, 0)
    ]


@pytest.mark.parametrize("step_variance", ["posterior", "beta"])
def test_ancestral_sampling_reproduces_a_gaussian(step_variance):
    variance = 0.2**2

    def predict_noise(x, t):
        alpha2 = ALPHA2[int(t[0])]
        return (1 - alpha2) ** 0.5 * x[:, 1:] / (alpha2 * variance + 1 - alpha2)

    sampler = Sampler(predict_noise, Schedule.uniform(1000), ancestral=True, variance=step_variance)
    samples = sampler(torch.zeros(1, 1, 100, 100), generator=torch.Generator().manual_seed(0))
    assert samples.std().item() == pytest.approx(0.2, rel=0.03)


@pytest.mark.parametrize("steps", [2, 4, 10, 100])
def test_ancestral_steps_keep_the_marginal_variance_of_each_level(steps):
    variances, schedule = {}, Schedule.uniform(steps)

    def predict_zeros(x, t):
        variances[int(t)] = x.var().item()
        return torch.zeros_like(x)

    sampler = Sampler(predict_zeros, schedule, "x0", ancestral=True)
    sampler(torch.zeros(1, 0, 128, 128), generator=torch.Generator().manual_seed(0))
    assert variances == pytest.approx({t: 1 - schedule.alpha2[t] for t in schedule.levels}, rel=0.05)


def test_gradients_are_recorded_only_if_an_input_requires_them():
    sampler, condition = Sampler(SmallNet(), Schedule.uniform(2), "v", channels=3), torch.randn(1, 2, 4, 4)
    assert not sampler(condition).requires_grad
    noise = torch.randn(1, 3, 4, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(sampler.double(), (condition.double(), noise))


def test_it_compiles_to_one_graph_with_any_network():
    sampler = Sampler(SmallNet(), Schedule.uniform(3), "v")
    condition, noise = torch.randn(2, 2, 9, 6), torch.randn(2, 3, 9, 6)
    compiled = torch.compile(sampler, fullgraph=True)(condition, noise=noise)
    torch.testing.assert_close(compiled, sampler(condition, noise=noise))
    assert not compiled.requires_grad


def test_a_wrong_output_shape_is_rejected_instead_of_broadcast():
    with pytest.raises(ValueError, match="output"):
        Sampler(SmallNet(), Schedule.uniform(2))(torch.zeros(1, 4, 4, 4))


def test_it_compiles_to_one_graph_with_keywords_and_no_condition():
    sampler = Sampler(lambda x, t, shift, gain: gain * x + shift, Schedule.uniform(2, [0.1] * 9), clip=True)
    arguments = {"noise": torch.randn(2, 3, 4, 4), "shift": torch.randn(4), "gain": 0.5}
    torch.testing.assert_close(
        torch.compile(sampler, fullgraph=True, backend="eager")(**arguments), sampler(**arguments)
    )


@pytest.mark.parametrize("prediction", ["noise", "v", "x0"])
def test_the_loss_is_the_squared_error_at_the_schedules_levels(prediction):
    betas, recorded_levels = torch.linspace(0.01, 0.2, 50), []
    schedule = Schedule([3, 20, 49], betas)

    def call_net(x, t, error):
        recorded_levels.extend(t.tolist())
        clean, noisy = x.chunk(2, 1)
        alpha2 = (1 - betas).cumprod(0)[t.long(), None, None, None]
        noise = (noisy - alpha2.sqrt() * clean) / (1 - alpha2).sqrt()
        assert noise.std().item() == pytest.approx(1, abs=0.1)
        v = alpha2.sqrt() * noise - (1 - alpha2).sqrt() * clean
        return {"noise": noise, "v": v, "x0": clean}[prediction] + error

    sampler, clean = Sampler(call_net, schedule, prediction), torch.randn(41, 1, 8, 8)
    loss = sampler.loss(clean, clean, generator=torch.Generator().manual_seed(0), error=0.5)
    assert loss.item() == pytest.approx(0.25, rel=1e-4)
    assert (
        set(recorded_levels) == {3, 20, 49} and abs(recorded_levels.count(3) - recorded_levels.count(49)) <= 1
    )


def test_invalid_arguments_are_named():
    x, schedule = torch.zeros(2, 1, 4, 4), Schedule.uniform(2)
    sampler = Sampler(lambda x, t: x, schedule)
    invalid_calls = {
        "starting noise": sampler,
        "output: expected shape": lambda: sampler.loss(x, x),
        "target: expected the batch": lambda: sampler.loss(x, x[:1]),
        "target: expected floats": lambda: sampler.loss(x.long()),
        "condition: expected floats": lambda: sampler(x.long()),
        "one tensor, got a dict": lambda: Sampler(lambda x, t: {}, schedule)(x),
        "variance: expected": lambda: Sampler(sampler.net, schedule, variance="large"),
        "clip: expected": lambda: Sampler(sampler.net, schedule, clip=-1),
        "pure noise": lambda: Sampler(sampler.net, Schedule([1], [0.5, 1])),
    }
    for message, invalid_call in invalid_calls.items():
        with pytest.raises(InputError, match=message):
            invalid_call()


def test_the_papers_blur_levels():
    sigmas = compute_blur_sigmas(300, 64)
    assert (len(sigmas), sigmas[0], sigmas[1], sigmas[300]) == (301, 0, 0.5, 64)
    assert sigmas[100] == pytest.approx(2.5, abs=0.01)


def test_inverse_heat_with_an_exact_network_ends_on_the_mask_without_noise():
    sigmas, mask = compute_blur_sigmas(20, 8), (torch.rand(1, 1, 16, 12) > 0.5).float()

    def predict_change(x, level):
        return ops.heat(mask, torch.tensor([sigmas[int(level) - 1]])) - x[:, 1:]

    probabilities = InverseHeatSampler(predict_change, sigmas, list(range(1, 8)), 1)(torch.rand(1, 2, 16, 12))
    torch.testing.assert_close(probabilities[:, 1:], mask)


@pytest.mark.parametrize(("strength", "changed"), [(0, False), (0.5, False), (0.7, True), (1, True)])
def test_strength_sets_the_margin_by_which_a_label_changes(strength, changed):
    def predict_foreground(x, level):
        return torch.tensor([0.3, 0.7]).log()[None, :, None, None].expand(1, 2, 4, 4)

    probabilities = MaskSampler(predict_foreground, compute_blur_sigmas(4, 4), [2, 4], 1)(
        torch.zeros(1, 2, 4, 4)
    )
    assert (
        blend_with_coarse(probabilities, with_background(torch.zeros(1, 1, 4, 4)), strength).argmax(1)
        == changed
    ).all()


@pytest.mark.parametrize(
    ("probability", "strength", "adds_region"), [(0.8, 0.9, False), (0.97, 0.9, True), (0.8, 1, True)]
)
def test_a_whole_region_needs_more_confidence_than_a_border(probability, strength, adds_region):
    coarse, target = torch.zeros(2, 1, 1, 8, 48)
    coarse[..., 2:6] = coarse[..., 40:44] = 1  # the second region is false
    target[..., 3:8] = target[..., 20:24] = 1  # the first moves, and a new one appears

    def call_net(x, level):
        return torch.lerp(
            torch.tensor(1 - probability), torch.tensor(probability), with_background(target)
        ).log()

    probabilities = MaskSampler(call_net, compute_blur_sigmas(4, 4), [4], 1)(torch.cat([coarse, coarse], 1))
    result = (
        blend_with_coarse(probabilities, with_background(coarse), strength, region_exponent=20)
        .argmax(1, keepdim=True)
        .float()
    )
    assert torch.equal(result[..., :16], target[..., :16])
    assert torch.equal(result[..., 16:], (target if adds_region else coarse)[..., 16:])
