import pytest
import torch

from fastdiff import ops
from fastdiff.errors import InputError
from fastdiff.kernels import device, tiling
from fastdiff.ops import reference
from fastdiff.ops.backends import triton_ops
from tests.kernels.compare import (
    DTYPES,
    TOLERANCE,
    assert_matches_reference,
    assert_near,
    assert_sums_describe,
    make_features,
    make_layer,
    make_norm,
    make_weight,
)


@pytest.fixture
def launches(monkeypatch):
    """The grid and settings of each launch of the convolution."""
    recorded, launch = [], device.launch_kernel

    def record_launch(kernel, grid, *arguments, **settings):
        recorded.append({"grid": grid, **settings})
        launch(kernel, grid, *arguments, **settings)

    monkeypatch.setattr(device, "launch_kernel", record_launch)
    return recorded


def emulate_device(monkeypatch, capability, sm_count):
    """Take the settings of another GPU. One multiprocessor gives small test images the large tiles."""
    if capability == 90 and device.get_properties(torch.empty(0).device).capability < 90:
        pytest.skip("needs a GPU with tensor descriptors")
    monkeypatch.setattr(device, "get_properties", lambda _: device.DeviceProperties(capability, sm_count))


def assert_layer_matches(arguments):
    dtype = arguments[0][0].data.dtype
    result = assert_matches_reference(ops.norm_conv, *arguments, tolerance=TOLERANCE[dtype])
    assert result.data.dtype == dtype
    assert_sums_describe(result.sums, result.data)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("resample", ["none", "down", "up"])
@pytest.mark.parametrize("added", ["residual", (3, 2)])
def test_odd_sizes_and_channels(added, resample, dtype):
    assert_layer_matches(make_layer((2, 5, 9), (4, 3), 5, dtype, 1, added, resample))


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(("resample", "added"), [("none", (72, 8)), ("up", "residual"), ("down", None)])
def test_large_ragged_tiles(resample, added, capability, monkeypatch, launches):
    emulate_device(monkeypatch, capability, 1)
    pixels = {"none": (1, 9, 17), "up": (1, 3, 9), "down": (1, 18, 20)}[resample]
    assert_layer_matches(make_layer(pixels, (72,), 136, torch.float16, None, added, resample))
    (settings,) = launches
    assert (settings["COLUMNS"], settings["OUTPUTS"]) == (16, 128)
    assert not settings["DESCRIPTORS"]


@pytest.mark.parametrize(
    ("pixels", "resample", "added", "sm_count", "columns"),
    [
        ((1, 2, 250), "none", (72, 8), 1, 128),
        ((1, 1, 110), "up", "residual", 1, 128),
        ((2, 2, 60), "none", None, 100, 64),
    ],
)
def test_wide_layers_load_single_rows_through_descriptors(
    pixels, resample, added, sm_count, columns, monkeypatch, launches
):
    emulate_device(monkeypatch, 90, sm_count)
    assert_layer_matches(make_layer(pixels, (72,), 72, torch.float16, None, added, resample))
    assert {(x["DESCRIPTORS"], x["ROWS"], x["COLUMNS"]) for x in launches} == {(True, 1, columns)}


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(("resample", "added"), [("none", (136, 8)), ("up", "residual")])
def test_a_deep_layer_is_split_and_repeats_exactly(resample, added, capability, monkeypatch, launches):
    emulate_device(monkeypatch, capability, 100)
    arguments = make_layer((1, 3, 5), (256,), 24, torch.float16, None, added, resample)
    assert_layer_matches(arguments)
    assert [launch["grid"][2] for launch in launches] == [4 if resample == "none" else 2, 1]
    if torch.cuda.is_available():
        assert all(map(torch.equal, ops.norm_conv(*arguments)[:2], ops.norm_conv(*arguments)[:2]))


def test_one_bias_serves_every_sample_of_one_pixel():
    inputs, norm, weight, bias, *_ = make_layer((3, 1, 1), (1,), 1, torch.float32, groups=0)
    assert (
        assert_matches_reference(ops.norm_conv, inputs, norm, weight, bias[:1], tolerance=2e-6).sums is None
    )


def test_the_sums_survive_a_large_bias():
    inputs, norm, weight, bias, *_ = make_layer((1, 9, 9), (3,), 4, torch.float32)
    assert_layer_matches((inputs, norm, weight, bias + 1000))


def test_a_changed_weight_is_packed_again():
    arguments = make_layer((1, 3, 3), (2,), 3, torch.float16, residual=(2,))
    assert_layer_matches(arguments)
    arguments[2].neg_()
    arguments[4].weight.mul_(2)
    assert_layer_matches(arguments)


def test_layers_that_fill_the_gpu_are_not_split():
    assert tiling.choose_conv_tile(device.H100, (16, 16, 16, 512), 512, 9, 2)[1] == 1
    assert tiling.choose_conv_tile(device.H100, (1, 16, 16, 512), 512, 9, 2)[1] == 4


@pytest.mark.parametrize(
    ("argument_index", "make_invalid", "expected_name"),
    [
        (0, lambda: make_features((2, 4, 4), [2]) + make_features((2, 4, 5), [2]), "input"),
        (1, lambda: make_norm(5, 1), "norm's weight"),
        (1, lambda: make_norm(4, 3), "groups"),
        (2, lambda: make_weight(3, 3, 5, 3), "weight"),
        (3, lambda: torch.zeros(3, 3), "bias"),
        (4, lambda: torch.zeros(2, 4, 4, 2), "residual"),
        (4, lambda: ops.Shortcut(make_features((2, 4, 4), [2]), make_weight(3, 3)), "shortcut's weight"),
    ],
)
def test_a_wrong_shape_never_reaches_a_kernel(argument_index, make_invalid, expected_name):
    arguments = list(make_layer((2, 4, 4), (4,), 3, torch.float32, groups=2))
    arguments[argument_index] = make_invalid()
    with pytest.raises(ValueError, match=f"{expected_name}: expected"):
        ops.norm_conv(*arguments)


@pytest.mark.usefixtures("fp8")
@pytest.mark.parametrize(("capability", "sm_count"), [(89, 1), (90, 1), (90, 100)])
def test_fp8_is_the_convolution_of_the_rounded_operands(capability, sm_count, monkeypatch):
    pixels = (1, 1, 120) if (capability, sm_count) == (90, 1) else (1, 3, 9)  # one has descriptors
    emulate_device(monkeypatch, capability, sm_count)
    inputs, norm, weight, bias, shortcut, _ = make_layer(pixels, (128, 16), 128, torch.float16, 2, (24,))
    weight[..., 0] = 0  # its scale must not be zero
    with ops.using("triton", "fp8"):
        result = ops.norm_conv(inputs, norm, weight, bias, shortcut)

    activated = triton_ops.activate_inputs(inputs, norm, device.FP8).double()
    exact = triton_ops.activate_inputs(inputs, norm, torch.float32).double()
    assert ((activated - exact).abs() <= (exact.abs() / 16).clamp(min=2**-10)).all()  # rounded to nearest
    scale = weight.abs().amax((0, 1, 2)).clamp(min=1e-30) / 448
    rounded = (weight / scale).to(device.FP8).double() * scale
    expected = reference.norm_conv([ops.Feature(activated)], None, rounded, bias, shortcut, "none")
    # A GPU's fp8 tensor cores accumulate in about 14 bits. The rounding of the operands is 2e-2.
    assert_near(result.data, expected.data, 5e-3 if torch.cuda.is_available() else TOLERANCE[torch.float16])


@pytest.mark.usefixtures("fp8")
@pytest.mark.parametrize(("outputs", "groups"), [(4, 1), (128, None), (128, 0)])
def test_fp8_leaves_sensitive_layers_in_fp16(outputs, groups):
    arguments = make_layer((1, 2, 2), (128,), outputs, torch.float16, groups)
    with ops.using("triton", "fp8"):
        assert_matches_reference(ops.norm_conv, *arguments, tolerance=TOLERANCE[torch.float16])


def test_fp8_is_rejected_where_it_cannot_run(monkeypatch):
    with pytest.raises(InputError, match="expected backend triton"), ops.using("auto", "fp8"):
        pass
    emulate_device(monkeypatch, 80, 1)
    with pytest.raises(InputError, match="sm_89 or later, got sm_80"), ops.using("triton", "fp8"):
        ops.norm_conv(*make_layer((1, 2, 2), (4,), 4, torch.float16))
