"""The CPU engine against the reference in float64, on every instruction set that this processor has."""

import random

import numpy as np
import pytest
import torch

from fastdiff import _C, ops
from fastdiff.nets import UNet, UNetShape
from fastdiff.ops import reference


@pytest.fixture(params=_C.instruction_sets(), autouse=True)
def instruction_set(request):
    threads = torch.get_num_threads()
    _C.use_instruction_set(request.param)
    yield
    _C.use_instruction_set(_C.instruction_sets()[0])
    torch.set_num_threads(threads)


def compute_relative_error(actual, expected):
    """The largest error over the typical size, so that one wrong border pixel shows."""
    return float((actual - expected).abs().max() / expected.square().mean().sqrt().clamp(min=1e-3))


def make_random_case(seed):
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    torch.set_num_threads(choose([1, 2, 3]))
    resample = choose(["none", "none", "up", "down"])
    n, h, w = choose([1, 2, 3]), choose([1, 2, 5, 8, 17, 23]), choose([3, 4, 7, 16, 21, 37])
    if resample == "down":
        h, w = 2 * h, 2 * w
    parts = choose([[1], [3], [16], [20, 7], [32, 64], [5, 1], [130, 14]])
    channels, outputs = sum(parts), choose([1, 4, 17, 32, 48, 70, 144])
    groups = choose([None, 0, *(g for g in (1, 3, 8) if channels % g == 0)])
    scale = {"none": 1, "up": 2, "down": 0.5}[resample]
    shape = n, int(h * scale), int(w * scale)
    tensors = {f"x{i}": torch.randn(n, h, w, c) for i, c in enumerate(parts)}
    tensors["weight"] = torch.randn(3, 3, channels, outputs) / (9 * channels) ** 0.5
    tensors["bias"] = torch.randn(choose([1, n]), outputs)
    if groups is not None:
        tensors |= {"gamma": torch.randn(channels), "beta": torch.randn(channels)}
    residual = choose([None, "tensor", "shortcut"])
    if residual == "tensor":
        tensors["residual"] = torch.randn(*shape, outputs)
    if residual == "shortcut":
        tensors |= {
            "s0": torch.randn(*shape, 19),
            "s1": torch.randn(*shape, 8),
            "mix": torch.randn(27, outputs) / 5,
        }
    return tensors, groups, resample, torch.randn(*shape, outputs)


def run_layer(t, groups, resample):
    inputs = [ops.Feature(t[name]) for name in ("x0", "x1") if name in t]
    norm = None if groups is None else ops.Norm(t["gamma"], t["beta"], groups)
    residual = t.get("residual")
    if "mix" in t:
        residual = ops.Shortcut([ops.Feature(t[name]) for name in ("s0", "s1") if name in t], t["mix"])
    return ops.norm_conv(inputs, norm, t["weight"], t["bias"], residual, resample)


def run_inference(precision, tensors, groups=None, resample="none"):
    with ops.using("native", precision):
        return run_layer(tensors, groups, resample).data


def compute_gradients(backend, dtype, tensors, groups, resample, output_gradient):
    t = {name: tensor.to(dtype, copy=True).requires_grad_() for name, tensor in tensors.items()}
    with ops.using(backend):
        output = run_layer(t, groups, resample)
    output.data.backward(output_gradient.to(dtype))
    return {"output": output.data.detach()} | {name: tensor.grad for name, tensor in t.items()}, output.sums


@pytest.mark.parametrize("seed", range(60))
def test_outputs_sums_and_gradients_match_the_reference(seed):
    case = make_random_case(seed)
    actual, sums = compute_gradients("native", torch.float32, *case)
    expected, _ = compute_gradients("torch", torch.float64, *case)
    for name in expected:
        assert compute_relative_error(actual[name], expected[name]) < 1e-4, name
    if case[1] == 0:  # norms of no groups need no sums
        return
    output = actual["output"].double()
    torch.testing.assert_close(sums, torch.stack([output, output**2], -1).sum((1, 2)), rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("seed", range(12))
def test_both_splits_agree(seed):
    tensors, _, resample, _ = make_random_case(seed)
    inputs = [tensors[name].numpy() for name in ("x0", "x1") if name in tensors]
    arguments = inputs, None, tensors["weight"].numpy(), tensors["bias"].numpy(), None, resample, 3
    by_tiles, by_channels = (
        _C.conv(*arguments, split=split) for split in (_C.Split.BY_TILES, _C.Split.BY_CHANNELS)
    )
    np.testing.assert_allclose(by_tiles[0], by_channels[0], atol=1e-4)
    np.testing.assert_allclose(by_tiles[1], by_channels[1], rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize("seed", range(40))
def test_without_gradients_both_precisions_match_the_reference(seed):
    case = make_random_case(seed)
    expected = compute_gradients("torch", torch.float64, *case)[0]["output"]
    assert compute_relative_error(run_inference("fp32", *case[:3]), expected) < 1e-4
    rounded = run_inference("int16", *case[:3])
    assert (rounded - expected).norm() < 4e-3 * expected.norm()
    assert compute_relative_error(rounded, expected) < 0.05
    torch.set_num_threads(torch.get_num_threads() % 3 + 1)
    assert torch.equal(rounded, run_inference("int16", *case[:3]))


@pytest.mark.parametrize("parts", [[8], [16], [16, 16], [32, 32], [32, 16], [48, 32], [64, 64], [12, 12]])
@pytest.mark.parametrize("outputs", [2, 4, 16, 48])
def test_int16_matches_the_reference_at_the_widths_that_have_specialised_code(parts, outputs):
    torch.manual_seed(0)
    channels, size = sum(parts), (2, 27, 37)
    tensors = {f"x{i}": torch.randn(*size, count) for i, count in enumerate(parts)}
    tensors |= {
        "gamma": torch.randn(channels),
        "beta": torch.randn(channels),
        "bias": torch.randn(2, outputs),
    }
    tensors["weight"] = torch.randn(3, 3, channels, outputs) / (9 * channels) ** 0.5
    if outputs >= 16:
        shortcut = {f"s{i}": torch.randn(*size, count) for i, count in enumerate(parts)}
        tensors |= shortcut | {"mix": torch.randn(channels, outputs) / channels**0.5}
    with ops.using("torch"):
        expected = run_layer(tensors, 0, "none").data
    actual = run_inference("int16", tensors, 0)
    assert (actual - expected).norm() < 2e-3 * expected.norm()
    assert compute_relative_error(actual, expected) < 0.03


def make_plain_case(x, outputs=16):
    channels = x.shape[3]
    weight = torch.randn(3, 3, channels, outputs) / (9 * channels) ** 0.5
    return {"x0": x, "weight": weight, "bias": torch.zeros(1, outputs)}


@pytest.mark.parametrize("channels", [1, 9, 32, 2048])
@pytest.mark.parametrize("size", [1e-12, 1.0, 1e12, 1e30])
@pytest.mark.parametrize("pattern", ["constant", "chequered", "one channel"])
def test_int16_sums_cannot_overflow(channels, size, pattern):
    """Each input is parallel to its weights, which makes the largest sum that there is."""
    x = torch.full((1, 8, 8, channels), size)
    if pattern == "chequered":
        x[:, ::2] *= -1
        x[:, :, ::2] *= -1
    tensors = make_plain_case(x) | {"weight": torch.ones(3, 3, channels, 16)}
    if pattern == "one channel":
        x[..., 1:] = tensors["weight"][:, :, 1:] = 0
    assert (
        compute_relative_error(run_inference("int16", tensors) / size, run_inference("fp32", tensors) / size)
        < 0.05
    )


@pytest.mark.parametrize("value", [1e3, -3e4, 1e9, 1e30])
@pytest.mark.parametrize("position", [(0, 0), (21, 18), (23, 32), (39, 69)])
def test_a_hot_pixel_does_not_reduce_the_precision_of_its_neighbours(value, position):
    torch.manual_seed(0)
    tensors = make_plain_case(torch.randn(1, 40, 70, 32))
    tensors["x0"][0, *position] = value
    rounded, exact = run_inference("int16", tensors), run_inference("fp32", tensors)
    assert not torch.equal(rounded, exact)  # the rest of the image is still in 16 bits
    assert (rounded - exact).abs().max() < 0.05


def test_int16_gives_zeros_for_zeros_and_keeps_nan_local():
    tensors = make_plain_case(torch.zeros(1, 40, 70, 32))
    assert not run_inference("int16", tensors).any()
    tensors["x0"][0, 9, 9, 3] = torch.nan
    assert torch.equal(run_inference("int16", tensors).isnan(), run_inference("fp32", tensors).isnan())


@pytest.mark.parametrize("width", [5, 32, 70])
def test_muon_matches_the_reference(width):
    results = []
    for step in (ops.apply_muon_step, reference.apply_muon_step):
        torch.manual_seed(0)
        weights = [torch.randn(3, 3, inputs, width) / 10 for inputs in (16, 37)]
        momenta = [torch.randn_like(weight) for weight in weights]
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        step(weights, momenta, torch.tensor(0.5), 0.1, 0.9)
        results.append(weights + momenta)
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("patch", [1, 2, 3])
@pytest.mark.parametrize("channels", [1, 4, 7])
def test_planes_are_folded_as_the_reference_folds_them(patch, channels):
    planes = torch.randn(2, channels, 5 * patch, 19 * patch)
    feature = ops.to_feature(planes, patch)
    assert torch.equal(feature.data, reference.from_planes(planes, patch, torch.float32))
    assert torch.equal(ops.to_planes(feature, patch), planes)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 2e-6), ("int16", 5e-4)])
def test_silu_is_right_everywhere(precision, tolerance):
    """Each sample is one value all over, and the kernel is the identity."""
    z = torch.cat([torch.linspace(-25, 25, 4001), torch.tensor([-1e20, -90.0, 90.0, 1e9])])
    channels = 16 if precision == "int16" else 1  # a layer with very few inputs stays in float32
    weight = torch.zeros(3, 3, channels, 1)
    weight[1, 1] = 1 / channels
    tensors = {
        "x0": z.reshape(-1, 1, 1, 1).repeat(1, 1, 1, channels),
        "weight": weight,
        "bias": torch.zeros(1, 1),
    }
    result = run_inference(
        precision, tensors | {"gamma": torch.ones(channels), "beta": torch.zeros(channels)}, groups=0
    )
    expected = torch.nn.functional.silu(z.double())
    torch.testing.assert_close(result.flatten().double(), expected, atol=tolerance / 2, rtol=tolerance)


def test_a_large_mean_costs_no_precision():
    torch.manual_seed(0)
    tensors = {
        "x0": torch.randn(2, 40, 33, 24) + 300,
        "weight": torch.randn(3, 3, 24, 24) / 15,
        "bias": torch.full((1, 24), 1000.0),
        "gamma": torch.randn(24),
        "beta": torch.randn(24),
    }
    case = tensors, 4, "none", torch.randn(2, 40, 33, 24)
    actual, sums = compute_gradients("native", torch.float32, *case)
    expected, _ = compute_gradients("torch", torch.float64, *case)
    for name in expected:
        assert compute_relative_error(actual[name], expected[name]) < 1e-4, name
    mean, square = (sums / (40 * 33)).unbind(-1)
    variance = actual["output"].double().var((1, 2), correction=0)
    torch.testing.assert_close(square - mean**2, variance, rtol=1e-4, atol=0)


def test_outputs_large_enough_to_be_streamed():
    torch.manual_seed(0)
    x, weight, mix = ops.Feature(torch.randn(1, 363, 365, 3)), torch.randn(3, 3, 3, 32), torch.randn(3, 32)
    results = []
    for backend in ("native", "torch"):
        with ops.using(backend):
            results.append(ops.norm_conv([x], None, weight, torch.ones(1, 32), ops.Shortcut([x], mix)).data)
    assert compute_relative_error(*results) < 1e-4


def test_the_same_threads_give_the_same_bits():
    case = make_random_case(5)
    torch.set_num_threads(3)
    first, again = (compute_gradients("native", torch.float32, *case)[0] for _ in range(2))
    assert all(torch.equal(first[name], again[name]) for name in first)


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"inputs": [np.zeros((1, 4, 4, 2))]}, TypeError, "expected float32, got float64"),
        ({"inputs": [np.zeros((1, 4, 4, 4), "f")[..., ::2]]}, ValueError, "contiguous"),
        ({"inputs": [np.zeros((1, 0, 4, 2), "f")]}, ValueError, "non-empty"),
        ({"inputs": [np.zeros((1, 4, 4, 1), "f"), np.zeros((1, 5, 4, 1), "f")]}, ValueError, r"inputs\[1\]"),
        ({"inputs": []}, ValueError, "one or two"),
        (
            {"weight": np.zeros((3, 3, 3, 5), "f")},
            ValueError,
            r"weight.*\(3, 3, 2, any\), got \(3, 3, 3, 5\)",
        ),
        ({"bias": np.zeros((2, 5), "f")}, ValueError, "bias"),
        ({"residual": np.zeros((1, 4, 3, 5), "f")}, ValueError, "residual"),
        ({"affine": np.zeros((1, 4, 3), "f")}, ValueError, "affine"),
        ({"inputs": [np.zeros((1, 3, 4, 2), "f")], "resample": "down"}, ValueError, "even"),
        ({"threads": 0}, ValueError, "threads"),
    ],
)
def test_bad_arguments_are_rejected(overrides, error, message):
    valid_arguments = {
        "inputs": [np.zeros((1, 4, 4, 2), "f")],
        "affine": None,
        "weight": np.zeros((3, 3, 2, 5), "f"),
        "bias": np.zeros((1, 5), "f"),
        "residual": None,
        "resample": "none",
        "threads": 1,
    }
    with pytest.raises(error, match=message):
        _C.conv(**valid_arguments | overrides)


@pytest.mark.parametrize("groups", [0, 2])
@pytest.mark.parametrize("frozen", ["none", "stem down", "up head", "embed stem down middle up head"])
def test_a_chain_gives_the_gradients_that_are_required(groups, frozen):
    torch.manual_seed(0)
    net = UNet(2, 1, UNetShape((4, 6), blocks=1, groups=groups, patch=2))
    for name, part in net.named_children():
        part.requires_grad_(name not in frozen)
    x = torch.randn(2, 2, 18, 21, requires_grad=frozen != "stem down")
    leaves, results = [tensor for tensor in (x, *net.parameters()) if tensor.requires_grad], []
    for backend in ("native", "torch"):
        with ops.using(backend):
            loss = net(x, torch.tensor([5.0, 900.0])).square().mean()
        results += [torch.autograd.grad(loss, leaves, retain_graph=True) for _ in range(2)]
    torch.testing.assert_close(results[0], results[1], atol=0, rtol=0)
    torch.testing.assert_close(results[0], results[2], atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("groups", [0, 2])
def test_a_cached_chain_follows_the_input_the_level_and_the_weights(groups):
    torch.manual_seed(0)
    net = UNet(2, 1, UNetShape((4, 6), blocks=1, groups=groups))
    plan = ops.prepare(net, precision="int16")
    for samples, side, level, gain in [(1, 8, 5.0, 1), (2, 13, 900.0, 1), (2, 13, 900.0, 2)]:
        x, levels = torch.randn(samples, 2, side, side), torch.full((samples,), level)
        with torch.no_grad(), ops.using("native", "int16"):
            if gain != 1:
                net.head.weight *= gain
            expected = net(x, levels)
        assert torch.equal(plan(x, levels), expected)
