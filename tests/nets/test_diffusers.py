"""Networks of diffusers and MONAI, small and seeded, against those libraries' own results."""

import copy

import pytest
import torch

import fastdiff
from fastdiff import InputError, Sampler, Schedule, ops

diffusers = pytest.importorskip("diffusers")

SMALL = {
    "block_out_channels": (8, 16, 16),
    "down_block_types": ("DownBlock2D", "AttnDownBlock2D", "DownBlock2D"),
    "up_block_types": ("UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
    "layers_per_block": 1,
    "norm_num_groups": 4,
}
LIKE_DDPM = {
    "attention_head_dim": None,
    "downsample_padding": 0,
    "flip_sin_to_cos": False,
    "freq_shift": 1,
    "norm_eps": 1e-6,
}
NO_ATTENTION = {"down_block_types": ("DownBlock2D",) * 3, "up_block_types": ("UpBlock2D",) * 3}


def perturb_weights(net):
    """No weight keeps its first value, which for some is 0 or 1."""
    for weight in net.parameters():
        weight.detach().add_(0.05 * torch.randn_like(weight))
    return net.eval()


def make_unet(**config):
    torch.manual_seed(0)
    return perturb_weights(diffusers.UNet2DModel(**SMALL | config))


def assert_matches(actual, expected):
    assert (actual - expected).abs().max() < 1e-4 * expected.std()


@pytest.mark.parametrize(
    "config",
    [
        LIKE_DDPM,
        {},
        {"norm_eps": 0.1, "center_input_sample": True, "in_channels": 2, "out_channels": 1},
        {"add_attention": False, "layers_per_block": 2, "dropout": 0.1},
        NO_ATTENTION,
        NO_ATTENTION | {"add_attention": False},
    ],
)
@torch.no_grad()
def test_a_converted_network_is_the_same_function_and_a_copy(config):
    unet = make_unet(**config)
    x, level = torch.randn(2, unet.config.in_channels, 8, 12), torch.tensor([999.0, 3.0])
    expected, net = unet(x, level).sample, fastdiff.from_diffusers(unet)
    for backend in ("native", "torch"):
        with ops.using(backend):
            assert_matches(net(x, level), expected)

    network_spec = ops.get_network_spec(net)
    rebuilt = network_spec.network_class(*network_spec.arguments)
    rebuilt.load_state_dict(net.state_dict())
    assert torch.equal(rebuilt(x, level), net(x, level))
    for weight in net.parameters():
        weight.zero_()
    assert torch.equal(unet(x, level).sample, expected)


def test_what_cannot_be_converted_is_named():
    settings = {"act_fn": "mish", "num_class_embeds": 3, "resnet_time_scale_shift": "scale_shift"}
    settings |= {"up_block_types": ("UpBlock2D",) * 3, "time_embedding_type": "fourier"}
    with pytest.raises(InputError) as error:
        fastdiff.from_diffusers(make_unet(**settings))
    assert all(f"{name}=" in str(error.value) for name in settings)
    with pytest.raises(InputError, match="got Linear"):
        fastdiff.from_diffusers(torch.nn.Linear(1, 1))
    unet = make_unet()
    unet.adapter = torch.nn.Linear(1, 1)
    with pytest.raises(InputError, match="adapter"):
        fastdiff.from_diffusers(unet)


@torch.no_grad()
def test_a_converted_network_accepts_the_timesteps_that_diffusers_does():
    unet, x = make_unet(), torch.randn(2, 3, 8, 8)
    net, expected = fastdiff.from_diffusers(unet), unet(x, 500).sample
    for timestep in (500, 500.0, torch.tensor(500), torch.tensor([500]), torch.tensor([500, 500])):
        assert_matches(net(x, timestep), expected)
    with pytest.raises(InputError, match=r"level: .*\(2,\), got \(3,\)"):
        net(x, torch.zeros(3))


@torch.no_grad()
def test_both_networks_follow_the_ddim_of_diffusers():
    unet, scheduler = make_unet(), diffusers.DDIMScheduler()
    scheduler.set_timesteps(4)
    x = noise = torch.randn(2, 3, 8, 8)
    for level in scheduler.timesteps:
        x = scheduler.step(unet(x, level).sample, level, x).prev_sample
    assert_matches(Sampler(unet, Schedule(scheduler.timesteps, scheduler.betas), clip=True)(noise=noise), x)
    assert_matches(Sampler.from_scheduler(fastdiff.from_diffusers(unet), scheduler)(noise=noise), x)


def test_an_unconverted_network_provides_its_channel_count_and_accepts_keywords():
    unet = make_unet(in_channels=4, num_class_embeds=2, time_embedding_type="learned", num_train_timesteps=9)
    sampler = Sampler(unet, Schedule([8], [0.1] * 9), "x0")
    condition, noise, labels = torch.randn(2, 1, 4, 4), torch.randn(2, 3, 4, 4), torch.tensor([1, 0])
    expected = unet(torch.cat([condition, noise], 1), 8, labels).sample
    torch.testing.assert_close(sampler(condition, noise, class_labels=labels, return_dict=False), expected)
    assert sampler(condition, class_labels=labels).shape == noise.shape


def test_a_converted_network_has_the_same_loss_and_can_be_trained():
    unet, target = make_unet(), torch.randn(2, 3, 8, 8)
    net = copy.deepcopy(fastdiff.from_diffusers(unet))
    expected, actual = (
        Sampler(one, Schedule.uniform(10)).loss(target, generator=torch.Generator().manual_seed(0))
        for one in (unet, net)
    )
    (expected + actual).backward()
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(net.head.bias.grad, unet.conv_out.bias.grad)


@torch.no_grad()
def test_the_sampler_follows_the_inferer_of_monai_on_a_volume():
    monai = pytest.importorskip("monai")
    torch.manual_seed(0)
    net = perturb_weights(
        monai.networks.nets.DiffusionModelUNet(
            3, 3, 2, 1, (8, 8), (False, False), norm_num_groups=4, num_head_channels=8
        )
    )
    scheduler = monai.networks.schedulers.DDIMScheduler(schedule="scaled_linear_beta")
    scheduler.set_timesteps(4)
    scheduler.timesteps = torch.tensor([999, 749, 499, 249])  # its steps go down 250, whatever its next level
    condition, noise = torch.randn(1, 1, 4, 4, 4), torch.randn(1, 2, 4, 4, 4)
    inferer = monai.inferers.DiffusionInferer(scheduler)
    expected = inferer.sample(noise, net, conditioning=condition, mode="concat", verbose=False)
    sampler = Sampler(net, Schedule(scheduler.timesteps, scheduler.betas), clip=True, condition_last=True)
    assert_matches(sampler(condition, noise), expected)
    assert sampler(condition).shape == noise.shape
