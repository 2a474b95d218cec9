"""The CUDA C++ convolution: on the GPU if there is one, and otherwise its own source, emulated."""

import importlib.util
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
import pytest
import torch
from torch.utils._pytree import tree_map_only

from fastdiff import ops
from fastdiff.kernels.tiling import HopperTile
from fastdiff.ops.backends import cuda_ops, fp8_reference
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
from tests.kernels.sass import dump_cubin

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    library = tmp_path_factory.mktemp("emulated") / "emulated_gpu.so"
    includes = (
        f"-I{directory}" for directory in (CSRC, pybind11.get_include(), sysconfig.get_path("include"))
    )
    flags = "-std=c++17 -O2 -fno-strict-aliasing -shared -fPIC -fvisibility=hidden -march=native"
    subprocess.run(["c++", *flags.split(), *includes, HERE / "emulated/gpu.cpp", "-o", library], check=True)
    return importlib.util.module_from_spec(importlib.util.spec_from_file_location(library.stem, library))


@pytest.fixture
def launches(request, monkeypatch):
    if torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU, or none")
    if not torch.cuda.is_available():
        module = request.getfixturevalue("emulator")
        module.__spec__.loader.exec_module(module)
        monkeypatch.setattr(cuda_ops, "_C", module)
        monkeypatch.setattr(cuda_ops, "_get_stream", lambda _: 0)
    recorded, launch = [], cuda_ops._C.cuda_conv
    monkeypatch.setattr(
        cuda_ops._C,
        "cuda_conv",
        lambda fields, **options: recorded.append((fields, launch(fields, **options))),
    )
    with ops.using("cuda"):
        yield recorded


@pytest.fixture
def tile(request, monkeypatch):
    """Rows and consumers, in as few programs as can be, so that each takes several tiles."""
    rows, consumers = request.param

    def choose_tile(_properties, shape, phases):
        tile_count = phases * -(-shape[1] // rows) * -(-shape[2] // 8)
        return HopperTile(rows, consumers, tile_count, phases * shape[3] // 64 // consumers)

    monkeypatch.setattr(cuda_ops, "choose_hopper_tile", choose_tile)


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize(
    ("tile", "pixels", "channels", "outputs", "groups", "added", "resample"),
    [
        ((32, 2), (1, 35, 9), [64], 128, 32, "residual", "none"),
        ((16, 2), (2, 16, 8), [128, 64], 128, 32, (64, 192), "none"),  # a group straddles the two inputs
        ((8, 1), (1, 9, 5), [192], 128, 0, (64,), "none"),
        ((8, 2), (1, 1, 17), [64], 256, None, None, "none"),
        ((16, 1), (2, 3, 9), [64], 64, None, "residual", "up"),
    ],
    indirect=["tile"],
)
def test_it_matches_the_reference(launches, tile, pixels, channels, outputs, groups, added, resample, dtype):
    inputs, norm, weight, bias, added, _ = make_layer(
        pixels, channels, outputs, dtype, groups, added, resample
    )
    with torch.no_grad():
        result = assert_matches_reference(
            ops.norm_conv, inputs, norm, weight, bias + 3, added, resample, tolerance=TOLERANCE[dtype]
        )
    assert len(launches) == 1
    if groups != 0:
        assert_sums_describe(result.sums, result.data)


@pytest.mark.usefixtures("fp8")
@pytest.mark.parametrize("tile", [(32, 2), (8, 1)], indirect=True)
def test_fp8_is_the_convolution_of_the_rounded_operands(launches, tile):
    arguments = make_layer((1, 9, 9), (128,), 128, torch.float16, 2, (64, 128))
    arguments[2][..., 0] = 0  # the shortcut, divided by this channel's scale, must not overflow
    with ops.using("cuda", "fp8"):
        result = ops.norm_conv(*arguments).data
    assert len(launches) == 1
    float64_arguments = tree_map_only(torch.Tensor, torch.Tensor.double, arguments)
    # A value within the SiLU's error of a tie is rounded the other way. All rounding together costs 2e-2.
    assert_near(result, fp8_reference.norm_conv(*float64_arguments).data, 5e-3)


@pytest.mark.parametrize("tile", [(8, 1)], indirect=True)
def test_gradients(launches, tile):
    inputs = make_features((2, 9, 9), [64, 64], torch.float16, gradients=True)
    norm, weight = make_norm(128, 4, gradients=True), make_weight(3, 3, 128, 128, gradients=True)
    shortcut = ops.Shortcut(
        make_features((2, 9, 9), [64], torch.float16, gradients=True), make_weight(64, 128, gradients=True)
    )
    bias = torch.randn(1, 128, requires_grad=True)
    assert_matches_reference(
        ops.norm_conv, inputs, norm, weight, bias, shortcut, tolerance=TOLERANCE[torch.float16]
    )
    assert launches


def test_other_layers_go_to_triton_and_wrong_shapes_nowhere(launches):
    layer = make_norm(16, 4), make_weight(3, 3, 16, 16), torch.randn(1, 16)
    narrow = make_features((1, 4, 4), [16], torch.float16)
    assert_matches_reference(ops.norm_conv, narrow, *layer, tolerance=TOLERANCE[torch.float16])
    layer = make_norm(64, 4), make_weight(3, 3, 64, 128), torch.randn(1, 128)
    with pytest.raises(ValueError, match="residual"):
        ops.norm_conv(make_features((1, 4, 4), [64], torch.float16), *layer, torch.zeros(1, 4, 3, 128).half())
    assert not launches


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("output_channels", 48, "output_channels to be a multiple of 64, got 48"),
        ("tile_rows", 7, "tile_rows to be 8, 16 or 32, got 7"),
    ],
)
def test_an_invalid_launch_names_its_field(launches, field, value, message):
    ops.norm_conv(*make_layer((1, 1, 1), (64,), 64, torch.float16))
    with pytest.raises(ValueError, match=f"cuda_conv: expected {message}"):
        cuda_ops._launch_conv(launches[0][0]._replace(**{field: value}))


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_it_compiles_without_spills_stalls_or_narrow_accesses(tmp_path):
    command = ["nvcc", "-std=c++17", "-cubin", "-Xptxas=-v", "-gencode=arch=compute_90a,code=sm_90a"]
    command += ["-o", tmp_path / "cubin", CSRC / "cuda/fused_conv.cu"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", process.stderr)) == {"0"}, process.stderr
    assert "Performance Loss" not in process.stderr
    accesses = set(re.findall(r"\b(?:LDG|STG)\.\S+", dump_cubin("sass", tmp_path / "cubin")))
    assert "STG.E.128" in accesses
    assert [name for name in accesses if "16" in name] == []


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_an_nvcc_that_knows_no_hopper_does_not_stop_the_build(tmp_path):
    old = tmp_path / "nvcc"
    rejection = "echo 'nvcc fatal: Unsupported gpu architecture' >&2; exit 1"
    old.write_text(f'#!/bin/sh\ncase "$*" in *_90*) {rejection};; esac\nexec {shutil.which("nvcc")} "$@"\n')
    old.chmod(0o755)
    settings = {"CMAKE_CUDA_COMPILER": old, "Python_EXECUTABLE": sys.executable}
    settings["pybind11_DIR"] = pybind11.get_cmake_dir()
    command = [sys.executable, "-m", "cmake", "-S", CSRC.parent, "-B", tmp_path / "build"]
    command += [f"-D{name}={value}" for name, value in settings.items()]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "Building without the CUDA convolution" in process.stderr
