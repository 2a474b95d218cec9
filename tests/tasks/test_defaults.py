"""What makes the default models hold up on the next scan."""

import numpy as np
import pytest
import torch

import fastdiff
from fastdiff import Scan, scans
from fastdiff.config.spec import Cleanup
from fastdiff.config.training import Budget
from fastdiff.inference.postprocessing import remove_small_components
from fastdiff.nets import UNet, UNetShape, tiling
from fastdiff.tasks import TASKS
from fastdiff.tasks.parts.examples import RandomDraws
from fastdiff.tasks.parts.positions import compute_positions, has_separated_labels, measure_body
from fastdiff.tasks.parts.slices import SliceBatch
from fastdiff.training import cleanup_selection

CPU = torch.device("cpu")


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("minutes", [1, 60])
def test_every_default_network_is_local(task, device, minutes):
    recipe = TASKS[task].recipes["fast"]
    assert recipe.sizes[
        recipe.choose_size(torch.device(device), Budget(minutes=minutes))
    ].receptive_field_radius


def test_the_size_follows_the_budget():
    def choose_size(task, **budget):
        return TASKS[task].recipes["fast"].choose_size(CPU, Budget(**budget))

    assert [choose_size("denoise", minutes=minutes) for minutes in (None, 5, 60)] == ["tiny", "tiny", "small"]
    assert choose_size("denoise", iterations=10**6) == "small"
    assert choose_size("self-denoise", minutes=60) == "tiny"


@pytest.mark.parametrize(
    "shape", [UNetShape((8,), 1, 0), UNetShape((8, 8), 2, 0), UNetShape((8,) * 3, 1, 0, (), 2)]
)
def test_no_pixel_beyond_its_receptive_field_changes_a_networks_result(shape):
    torch.manual_seed(0)
    net, side = UNet(1, 1, shape), 2 * (shape.receptive_field_radius + shape.stride)
    for column in range(side // 2, side // 2 + shape.stride):
        x = torch.randn(1, 1, 8, side + shape.stride, requires_grad=True)
        with fastdiff.ops.using("torch"):
            net(x, torch.zeros(1))[..., column].sum().backward()
        assert 0 < (x.grad.any(2).flatten().nonzero() - column).abs().max() <= shape.receptive_field_radius


@pytest.mark.parametrize("task", ["denoise", "translate", "segment"])
def test_tiles_give_the_result_of_one_piece(trained, monkeypatch, task):
    # The engine's Winograd rounding depends on a pixel's alignment, and would mask an error of this size.
    model, sides = fastdiff.load(trained(task), "cpu", backend="torch"), []
    condition, noise = torch.rand(2, 1, 1, 21, 901, generator=torch.Generator().manual_seed(0))
    model.net.register_forward_pre_hook(lambda _, args: sides.append(args[0].shape[3]))
    monkeypatch.setattr(tiling, "TILE_SIDE", 1000)
    whole = model.sampler(condition, noise=noise)
    sides.clear()
    monkeypatch.setattr(tiling, "TILE_SIDE", 100)
    torch.testing.assert_close(model.sampler(condition, noise=noise), whole, atol=1e-5, rtol=0)
    assert max(sides) < 700


def test_the_denoiser_is_trained_on_other_doses_of_the_same_noise(trained):
    definition, generator = TASKS["denoise"], torch.Generator().manual_seed(0)
    config = fastdiff.load(trained("denoise"), "cpu").spec.task_config
    examples, augmentation = (
        definition.build(config, definition.options_type()).examples,
        definition.recipes["fast"].hyperparameters.augmentation,
    )
    clean, noise = (1 + torch.rand(2, 200, 1, 1, 6, 6, generator=generator)).expand(-1, -1, 3, -1, -1, -1)
    batch = SliceBatch(None, None, None, clean + noise, None, clean, clean[:, 0] > 0, clean > 0)
    draws = RandomDraws(torch.rand(200, 16, generator=generator))
    example = examples.augment_example(examples.select_example(batch, None), augmentation, draws)
    ratios = (example.condition - example.target) / noise[:, 0] * (clean[:, 0] + 1) / (example.target + 1)
    gains = ratios.mean((1, 2, 3))
    assert ratios.std((1, 2, 3)).max() < 1e-4
    assert gains.min() < 1 / 4 and gains.max() > 4 and gains.median() == pytest.approx(1, abs=1e-4)


def test_the_interval_covers_nine_tenths_of_a_new_scan(trained, phantoms):
    noisy, clean = (fastdiff.read(phantoms / name / "patient3.nii.gz") for name in ("noisy", "clean"))
    noisy = noisy.with_data(clean.data + np.random.default_rng(9).normal(0, 60, clean.shape))
    result, std = fastdiff.load(trained("denoise"), "cpu").predict_with_uncertainty(noisy, samples=4)
    assert 0.85 < np.mean(abs(result.data - clean.data) <= 1.645 * std.data) < 0.95


def compute_body_positions(moments, height, width):
    return compute_positions(torch.tensor([moments]), torch.arange(height), torch.arange(width))[0].numpy()


def test_positions_do_not_depend_on_padding():
    stack = np.zeros((3, 1, 30, 40), np.float32)
    stack[..., 5:25, 12:36] = 100
    padded = np.pad(stack, ((0, 0), (0, 0), (7, 50), (20, 3)))
    np.testing.assert_allclose(
        compute_body_positions(measure_body(padded), 87, 63)[:, 7:37, 20:60],
        compute_body_positions(measure_body(stack), 30, 40),
        atol=1e-5,
    )


def test_only_separated_labels_get_positions():
    positions, masks = compute_body_positions((10, 10, 5, 5), 20, 20), np.zeros((2, 20, 20), np.float32)
    masks[0, 5:15, :8] = masks[1, 5:15, 12:] = 1
    assert has_separated_labels([(positions, masks)] * 2)
    assert not has_separated_labels([(positions, masks), (positions, masks[::-1])])


def test_structures_that_differ_only_in_their_side_get_their_own_labels(tmp_path):
    def create_case(seed):
        rng, mask = np.random.default_rng(seed), np.zeros((400, 16, 1), np.uint8)
        mask[130:150, 4:12], mask[250:270, 4:12] = 1, 2
        return Scan(100 + 100 * (mask > 0) + rng.normal(0, 5, mask.shape)), Scan(mask, is_mask=True)

    images, masks = zip(*map(create_case, range(6)), strict=True)
    model = fastdiff.train(
        "segment", input=[*images[1:]], target=[*masks[1:]], out=tmp_path / "run", iterations=80, device="cpu"
    )
    assert model.spec.positions
    assert fastdiff.evaluate(model.predict(images[0]), masks[0], masks=True)["mean"]["dice"] > 0.9

    # The sampler has no volume to measure, and must still find a body that lies to one side of its frame.
    planes = scans.to_stack(images[0], "axial")[0]
    framed = np.pad(planes / 100 - 1, ((0, 0), (0, 0), (0, 400), (0, 0)), constant_values=-1)
    result = model.sampler(torch.from_numpy(framed)).argmax(1)[:, :400].numpy()
    truth = scans.to_stack(masks[0], "axial")[0, :, 0]
    assert np.mean(result[truth > 0] == truth[truth > 0]) > 0.9


@pytest.mark.parametrize(
    ("cleanup", "left"),
    [
        (Cleanup(min_fraction=0.1), [40, 8]),
        (Cleanup(min_fraction=1.0), [40, 0]),
        (Cleanup(min_fraction=1.0, by_label=True), [40, 8]),
    ],
)
def test_cleanup_drops_small_components_in_three_dimensions(cleanup, left):
    mask = np.zeros((4, 12, 12), np.uint8)
    mask[:, :2, :5], mask[:2, 8:10, 8:10], mask[3, 11, 0] = 1, 4, 1
    remove_small_components(mask, (0, 1, 4), cleanup)
    assert [np.count_nonzero(mask == label) for label in (1, 4)] == left


@pytest.mark.parametrize("has_speck", [False, True])
def test_a_refiner_with_nothing_to_add_says_so_and_at_most_cleans_up(tmp_path, capsys, has_speck):
    mask = np.zeros((24, 24, 4), np.uint8)
    mask[4:12, 4:12] = 1
    coarse = mask.copy()
    coarse[18:21, 18:21, 1] = has_speck
    image = Scan(np.random.default_rng(0).normal(100, 5, mask.shape))
    sets = {"input": [[image] * 5], "target": [Scan(mask)] * 5, "coarse": [Scan(coarse)] * 5}
    model = fastdiff.train("refine", **sets, out=tmp_path / "run", iterations=2, device="cpu")
    assert "no clear gain" in capsys.readouterr().out and bool(model.spec.calibration.cleanup) == has_speck
    model.net.register_forward_pre_hook(lambda *_: pytest.fail("the network was called"))
    np.testing.assert_array_equal(model.predict(image, coarse=Scan(coarse)).data, mask)
    assert not model.spec.calibration.int16  # nothing was checked, and --strength would turn the network on
    # In one slice, a speck may be part of a structure that lies beyond it.
    image, coarse = (Scan(x[..., 1:2]) for x in (image.data, coarse))
    np.testing.assert_array_equal(model.predict(image, coarse=coarse).data, coarse.data)


def test_one_slight_corruption_does_not_turn_a_refiner_off(tmp_path, monkeypatch):
    truth, seen = np.zeros((1, 24, 24), np.uint8), []
    truth[:, 4:16, 4:16] = 1

    def predict_volume(_model, _dataset, _validator, volume, _rng):
        coarse = np.roll(truth, 5 * (volume.offset in seen), 1)  # each case's first is exact
        seen.append(volume.offset)
        return [truth, np.roll(truth, 1, 1), coarse]

    monkeypatch.setattr(cleanup_selection, "_predict_volume", predict_volume)
    image = Scan(np.random.default_rng(0).normal(100, 5, (24, 24)))
    sets = {"input": [[image] * 5], "target": [Scan(truth[0])] * 5}
    assert (
        fastdiff.train(
            "refine", **sets, out=tmp_path / "run", iterations=1, device="cpu"
        ).spec.calibration.strength
        is None
    )
