import pytest
import torch
from diffusers import UNet2DModel
from monai.networks.nets import DiffusionModelUNet, UNet
from torch import nn

import fastdiff
from benchmarks.quality.recipes import load_manual_networks
from fastdiff.nets.custom import CustomNetwork
from tests.phantoms import read_contents


def make_layers(in_channels, out_channels, width=8):
    """With a batch norm, dropout and tied weights."""
    shared = nn.Conv2d(width, width, 1)
    return nn.Sequential(
        nn.Conv2d(in_channels, width, 3, padding=1),
        nn.BatchNorm2d(width),
        nn.ReLU(),
        shared,
        nn.Dropout(0.01),
        shared,
        nn.Conv2d(width, out_channels, 3, padding=1),
    )


def train_denoiser(phantoms, out, **options):
    options = {"network": make_layers, "iterations": 3, "crop": 16} | options
    return fastdiff.train("denoise", input=phantoms / "noisy", target=phantoms / "clean", out=out, **options)


@pytest.fixture(scope="module")
def run(phantoms, tmp_path_factory):
    out = tmp_path_factory.mktemp("custom") / "run"
    return out, train_denoiser(phantoms, out, iterations=100)


@pytest.mark.parametrize(
    ("make_module", "stride", "accepts_level"),
    [
        (lambda: make_layers(3, 2), 1, False),
        (lambda: UNet(2, 3, 2, (4, 4, 4, 4), (2, 2, 2)), 8, False),
        (lambda: DiffusionModelUNet(2, 3, 2, 1, (8, 8), (False, False), norm_num_groups=2), 2, True),
        (
            lambda: UNet2DModel(
                in_channels=3,
                out_channels=2,
                down_block_types=["DownBlock2D"] * 3,
                up_block_types=["UpBlock2D"] * 3,
                block_out_channels=[8] * 3,
                layers_per_block=1,
                norm_num_groups=2,
            ),
            4,
            True,
        ),
    ],
)
def test_library_networks_accept_any_size(make_module, stride, accepts_level):
    net = CustomNetwork(make_module(), 3, 2, 999)
    assert (net.stride, net.accepts_level) == (stride, accepts_level)
    for size in ((1, 1), (5, 19), (33, 16)):
        assert net(torch.randn(2, 2, *size), torch.tensor([99.0, 999.0])).shape == (2, 2, *size)


def test_trained_network_beats_its_input_and_reloads(run, phantoms, cli):
    out, model = run
    noisy, clean = phantoms / "noisy/patient1.nii.gz", phantoms / "clean/patient1.nii.gz"
    result = fastdiff.load(out, network=make_layers).predict(noisy)
    assert (result.data == model.predict(noisy).data).all()
    scores = fastdiff.evaluate(result, clean, baseline=noisy)["mean"]
    assert scores["psnr"] > scores["baseline"]["psnr"] + 1
    status, output, _ = cli("info", out)
    assert status == 0 and "custom" in output
    assert "network=make_network" in (out / "README.md").read_text()


def test_resume_and_init_need_the_same_network(run, phantoms, tmp_path):
    out, model = run
    before = read_contents(out)
    for network, message in [
        (None, "needs the function that builds it"),
        ("unet", "size custom, not tiny"),
        (lambda *counts: make_layers(*counts, width=4), "other weight shapes"),
    ]:
        with pytest.raises(fastdiff.InputError, match=message):
            train_denoiser(phantoms, out, iterations=100, resume=True, network=network)
    assert read_contents(out) == before
    weight = model.net.module[0].weight
    assert train_denoiser(phantoms, out, iterations=100, resume=True).net.module[0].weight.equal(weight)
    tuned = train_denoiser(phantoms, tmp_path / "tuned", init=out).net.module[0].weight
    assert 0 < (tuned - weight).abs().max() < 0.01
    with pytest.raises(fastdiff.InputError, match="needs the function that builds it"):
        fastdiff.load(out)
    with pytest.raises(fastdiff.InputError, match="does not fit the network"):
        fastdiff.load(out, network=lambda *counts: make_layers(*counts, width=4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"network": make_layers(5, 2)}, "expected a function .* got a Sequential"),
        ({"network": lambda inputs, outputs: None}, "trainable parameters, got a NoneType"),
        ({"network": lambda inputs, outputs: nn.Conv2d(inputs, 7, 1)}, r"shape \(1, 2, .* got \(1, 7, "),
        ({"network": lambda inputs, outputs: nn.Conv2d(inputs, outputs, 3)}, r"got \(1, 2, 254, 382\)"),
        ({"network": lambda inputs, outputs: nn.Conv2d(1, outputs, 1)}, "it raised RuntimeError"),
        ({"size": "small"}, "size: expected none"),
    ],
)
def test_unusable_network_is_rejected(phantoms, tmp_path, options, message):
    with pytest.raises(fastdiff.InputError, match=message):
        train_denoiser(phantoms, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("task", "target"), [("translate", "contrast"), ("segment", "masks"), ("denoise", None)]
)
def test_other_tasks_accept_a_network(phantoms, tmp_path, task, target):
    scan, target = phantoms / "noisy/patient0.nii.gz", target and phantoms / target / "patient0.nii.gz"
    model = fastdiff.train(
        task, input=scan, target=target, out=tmp_path / "run", network=make_layers, iterations=2
    )
    assert model.predict(scan).shape == fastdiff.read(scan).shape


@pytest.mark.parametrize("name", ["make_unet", "make_three_layers"])
def test_networks_of_the_manual_beat_their_input_on_a_ct(shared, tmp_path, name):
    data = shared / "data/ct/train"
    model = fastdiff.train(
        "denoise",
        input=data / "low",
        target=data / "full",
        out=tmp_path / "run",
        network=load_manual_networks()[name],
        iterations=150,
        crop=64,
    )
    low = min((data / "low").iterdir())
    scores = fastdiff.evaluate(model.predict(low), data / "full" / low.name, baseline=low)["mean"]
    assert scores["psnr"] > scores["baseline"]["psnr"] + 0.3, scores
