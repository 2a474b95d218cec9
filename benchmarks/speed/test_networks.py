"""The ten-step sampler, a training step and the predict command, against the baselines."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from benchmarks.speed import models, workloads
from fastdiff import scans
from fastdiff.tasks import TASKS

SAMPLING = {
    "cpu": [("paper", 1, 256, 256), ("base", 1, 256, 256), ("tiny", 1, 256, 256)],
    "cuda": [
        *[("paper", batch, 256, 256) for batch in (16, 1, 3)],
        *[("paper", 4, *sides) for sides in ((512, 512), (240, 240), (181, 217))],
        *[(size, 16, 256, 256) for size in ("base", "tiny")],
    ],
}
TRAINING = {
    "cpu": [("paper", 2, 128, 128), ("base", 2, 128, 128), ("tiny", 8, 64, 64)],
    "cuda": [("paper", 16, 256, 256)],
}
SAMPLERS = {
    device: [*workloads.FASTDIFF_CONFIGS[device], *workloads.BASELINES[device]] for device in SAMPLING
}


def is_affordable(device, case, name):
    """`make gpu` has ten minutes, and compiling is slow. `benchmarks.speed.compare` runs the rest."""
    if device == "cpu" or name in ("fastdiff", "eager-fp16"):
        return True
    return case in SAMPLING["cuda"][:2] and "autotune" not in name


def parametrize_cases(cases, names):
    rows = [(device, case, name) for device in cases for case in cases[device] for name in names[device]]
    rows = [row for row in rows if is_affordable(*row)]
    return pytest.mark.parametrize(("device", "case", "name"), rows, indirect=["device"], ids=str)


def get_tolerance(device, name):
    """Against float32 on a CPU, and against the default plan on a GPU."""
    if "int8" in name:
        return 1.0
    if name.endswith(("bf16", "fp8")) or (device, name) == ("cpu", "fastdiff"):
        return 0.05
    return 1e-4 if device == "cpu" else 5e-3


@pytest.mark.parametrize("name", SAMPLERS["cpu"])
@pytest.mark.parametrize("task", TASKS)
def test_default_network(benchmark, task, name):
    benchmark.group = f"default network of {task}, cpu"
    model = models.make_default_model(task, "cpu")
    x = models.make_network_input(model, (1, 256, 256), None)
    try:
        call = workloads.build_network_call(name, model, x)
    except NotImplementedError as error:
        pytest.skip(str(error))
    result = benchmark.pedantic(call, rounds=10, warmup_rounds=2)
    expected = workloads.build_network_call("fastdiff-fp32", model, x)()
    assert (result - expected).norm() / expected.norm() < get_tolerance("cpu", name)


@pytest.mark.parametrize("name", workloads.TRAINERS["cpu"])
@pytest.mark.parametrize("task", TASKS)
def test_default_training_step(benchmark, task, name):
    benchmark.group = f"default training step of {task}, cpu"
    model = models.make_default_model(task, "cpu")
    call = workloads.build_training_call(name, model, models.get_training_shape(model))
    assert torch.isfinite(benchmark.pedantic(call, rounds=10, warmup_rounds=3))


@parametrize_cases(SAMPLING, SAMPLERS)
def test_sampler(benchmark, device, case, name):
    benchmark.group = f"sampler {case}, {device}"
    model = models.make_random_model(case[0], device)
    try:
        if name.endswith("fp8") and torch.cuda.get_device_capability() < (8, 9):
            raise NotImplementedError("this GPU has no fp8")
        call = workloads.build_sampling_call(name, model, case[1:])
    except NotImplementedError as error:
        pytest.skip(str(error))
    result = benchmark.pedantic(call, rounds=3 if device == "cpu" else 10, warmup_rounds=2)
    expected = workloads.build_sampling_call(
        "fastdiff-fp32" if device == "cpu" else "fastdiff", model, case[1:]
    )()
    benchmark.extra_info["relative error"] = relative_error = float(
        (result - expected).norm() / expected.norm()
    )
    assert relative_error < get_tolerance(device, name)


@parametrize_cases(TRAINING, workloads.TRAINERS)
def test_training_step(benchmark, device, case, name):
    benchmark.group = f"training step {case}, {device}"
    call = workloads.build_training_call(name, models.make_random_model(case[0], device), case[1:])
    assert torch.isfinite(benchmark.pedantic(call, rounds=5, warmup_rounds=3))


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_predict_command(benchmark, device, backend, tmp_path):
    slices = 2 if device == "cpu" else 360
    benchmark.group = f"predict, {slices} slices, {device}"
    models.make_random_model("paper", "cpu").save(tmp_path / "model")
    volume = np.random.default_rng(0).integers(-1000, 1000, (256, 256, slices), np.int16)
    source, out = scans.write(scans.Scan(volume, np.eye(4)), tmp_path / "in.nii.gz"), tmp_path / "out.nii.gz"
    options = "--out", out, "--overwrite", "--device", device, "--backend", backend
    command = [sys.executable, "-m", "fastdiff", "predict", tmp_path / "model", source, *options]
    benchmark.pedantic(subprocess.check_call, (command,), rounds=1)
    assert scans.read(out).data.shape == volume.shape
